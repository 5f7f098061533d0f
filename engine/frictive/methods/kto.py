"""Kahneman-Tversky Optimisation (Ethayarajh et al., 2024), as TRL computes it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

import frictive_kernels as kernels
from frictive.data import forms
from frictive.data.encoder import Encoder
from frictive.data.example import Example, TokenSequence
from frictive.data.row import Row
from frictive.methods import read
from frictive.methods.method import Method
from frictive.options import NonNegativeFloat, PositiveFloat, check_bounds

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class KTO(Method):
    """Kahneman-Tversky Optimisation: trains on single replies that are labelled good or bad. A preference pair counts
    as one of each."""

    beta: PositiveFloat = 0.1
    """A higher β keeps the model closer to its reference."""
    loss: Literal["kto", "apo_zero_unpaired"] = "kto"
    """The variant of the loss, named as in TRL's loss_type. apo_zero_unpaired leaves out the KL baseline."""
    desirable_weight: NonNegativeFloat = 1.0
    """The weight of a good reply's loss."""
    undesirable_weight: NonNegativeFloat = 1.0
    """The weight of a bad reply's loss."""

    columns = forms.COLUMNS | {"label"}
    sequence_names = forms.SIDES
    learning_rates = (1e-6, 1e-5)

    def __post_init__(self) -> None:
        check_bounds(self)

    @property
    def uses_baseline(self) -> bool:
        return self.loss == "kto"

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        if forms.is_pair(row):
            return encoder.replies(forms.pair(row))
        return encoder.replies(read.completion(row, "chosen" if read.label(row) else "rejected"))

    def baseline_sequences(self, examples: list[Example], max_length: int) -> list[TokenSequence]:
        """Joins each row's prompt to the previous row's replies, to estimate KL(π ‖ π_ref)."""
        rows = [replies for example in examples if (replies := _replies(example))]  # a silent row has none
        return [
            _mismatched(own[0], reply, max_length)
            for own, previous in zip(rows, rows[-1:] + rows[:-1], strict=True)
            for reply in previous
        ]

    def objective(self, scores: Scores) -> Loss:
        logratios = scores.logratio(forms.SIDES)
        weights = (self.desirable_weight, self.undesirable_weight)
        result = kernels.objectives.kto(
            logratios, scores.has(forms.SIDES), scores.numbers.get("baseline"), beta=self.beta, weights=weights
        )
        rewards = self.beta * logratios.detach()
        return result.with_metrics(
            {f"{side}_reward": rewards[scores.rows_with(side), index] for index, side in enumerate(forms.SIDES)}
        )


def _replies(example: Example) -> list[TokenSequence]:
    return [example.sequences[side] for side in forms.SIDES if side in example.sequences]


def _mismatched(prompt: TokenSequence, reply: TokenSequence, max_length: int) -> TokenSequence:
    """The prompt of one sequence with the reply of another. As in TRL, it is truncated if too long."""
    prompt_length = prompt.scored.argmax()
    reply_start = reply.scored.argmax()
    tokens = np.concatenate([prompt.tokens[:prompt_length], reply.tokens[reply_start:]])
    scored = np.concatenate([prompt.scored[:prompt_length], reply.scored[reply_start:]])
    return TokenSequence(tokens[:max_length], scored[:max_length])
