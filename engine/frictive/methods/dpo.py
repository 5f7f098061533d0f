"""Direct Preference Optimisation (Rafailov et al., 2023) and its variants, as TRL computes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import frictive_kernels as kernels
from frictive.data import forms
from frictive.data.encoder import Encoder
from frictive.data.example import TokenSequence
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.methods import ranked
from frictive.options import NonNegativeFloat, check_bounds
from frictive_kernels.variants import DPOLoss, check_dpo

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class DPO(ranked.Ranked):
    """Direct Preference Optimisation: trains a model to prefer the chosen reply more strongly than its reference
    does."""

    beta: float = 0.1
    """A higher β keeps the model closer to its reference."""
    loss: DPOLoss = "sigmoid"
    """The variant of the loss, named as in TRL's loss_type."""
    label_smoothing: float = 0.0
    """The fraction of preferences that are assumed to be wrong. Only the losses robust and exo_pair take it."""
    sft_weight: NonNegativeFloat = 0.0
    """Add the supervised fine-tuning (SFT) loss on the chosen reply, with this weight."""

    columns = forms.COLUMNS | ranked.COLUMNS
    learning_rates = (1e-6, 1e-5)

    def __post_init__(self) -> None:
        try:
            check_dpo(self.beta, self.loss, self.label_smoothing)
        except ValueError as mistake:
            raise UserError(f"{mistake}.") from None
        check_bounds(self)

    @property
    def aimed_margin(self) -> float:
        return 1.0  # `margin` includes β

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        row, ratings = ranked.spread(row)
        return encoder.replies(forms.alternatives(row, ratings))

    def objective(self, scores: Scores) -> Loss:
        result = kernels.objectives.dpo(
            scores.comparisons(), beta=self.beta, loss=self.loss, label_smoothing=self.label_smoothing
        )
        result = scores.mean_over_comparisons(result)
        if not self.sft_weight:
            return result
        return kernels.objectives.with_sft(
            result, scores.logprob("chosen"), scores.mean_lengths["chosen"], weight=self.sft_weight
        )


@dataclass(frozen=True)
class IPO(DPO):
    """Identity Preference Optimisation (Azar et al., 2023): pulls the per-token preference margin towards 1/(2β)."""

    loss: DPOLoss = "ipo"
    """The variant of the loss, named as in TRL's loss_type."""
