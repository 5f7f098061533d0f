"""Simple Preference Optimisation (Meng et al., 2024), as TRL's CPO trainer computes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import frictive_kernels as kernels
from frictive.data import forms
from frictive.data.encoder import Encoder
from frictive.data.example import TokenSequence
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.methods.method import Method
from frictive.options import NonNegativeFloat, PositiveFloat, check_bounds

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class SimPO(Method):
    """Simple Preference Optimisation: trains a model to give the chosen reply a higher mean log-probability than the
    rejected one. It needs no reference model."""

    beta: PositiveFloat = 0.1
    """A reply's reward is β times its mean log-probability per token. The paper uses 2 or more."""
    simpo_gamma: NonNegativeFloat = 0.5
    """The margin by which the chosen reply's reward should exceed the rejected reply's."""
    label_smoothing: NonNegativeFloat = 0.0
    """The fraction of preferences that are assumed to be wrong."""
    cpo_alpha: NonNegativeFloat = 0.0
    """Add the supervised fine-tuning (SFT) loss on the chosen reply, with this weight."""

    columns = forms.COLUMNS
    learning_rates = (1e-6, 1e-5)
    uses_reference = False

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.label_smoothing >= 0.5:
            raise UserError(f"--label-smoothing must be below 0.5, not {self.label_smoothing}.")

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        return encoder.replies(forms.pair(row))

    def objective(self, scores: Scores) -> Loss:
        result = kernels.objectives.simpo(
            scores.pair(), beta=self.beta, gamma=self.simpo_gamma, label_smoothing=self.label_smoothing
        )
        if not self.cpo_alpha:
            return result
        return kernels.objectives.with_sft(
            result, scores.logprob("chosen"), scores.mean_lengths["chosen"], weight=self.cpo_alpha
        )
