"""Odds Ratio Preference Optimisation (Hong et al., 2024), as TRL computes it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import frictive_kernels as kernels
from frictive.data import forms
from frictive.data.encoder import Encoder
from frictive.data.example import TokenSequence
from frictive.data.row import Row
from frictive.methods.method import Method
from frictive.options import PositiveFloat, check_bounds

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class ORPO(Method):
    """Odds Ratio Preference Optimisation: trains a model to write the chosen reply, and to raise that reply's odds
    against the rejected one. It needs no reference model."""

    beta: PositiveFloat = 0.1
    """The weight of the odds-ratio term, which the paper calls λ."""

    columns = forms.COLUMNS
    learning_rates = (1e-6, 1e-5)
    uses_reference = False

    def __post_init__(self) -> None:
        check_bounds(self)

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        sequences = encoder.replies(forms.pair(row))
        return sequences | {"chosen": _with_prompt_as_preamble(sequences["chosen"])}

    def objective(self, scores: Scores) -> Loss:
        return kernels.objectives.orpo(
            scores.pair_after_preamble(), scores.logprob("chosen"), scores.mean_lengths["chosen"], beta=self.beta
        )


def _with_prompt_as_preamble(sequence: TokenSequence) -> TokenSequence:
    """In TRL, as in the authors' code, the SFT term covers the prompt too."""
    reply_start = int(sequence.scored.argmax())
    scored = sequence.scored.copy()
    scored[1:reply_start] = True
    return replace(sequence, scored=scored, preamble_length=reply_start - 1)
