"""Trains a friction agent's decision to speak or to stay silent, alongside any offline method."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

import frictive_kernels as kernels
from frictive.data import friction
from frictive.data.deciding_encoder import DECISIONS, SPEAKS, WAITS, DecidingEncoder
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.data.openings import openings
from frictive.data.row import Row
from frictive.methods.checks import check_objective
from frictive.methods.method import Method, row_weight

if TYPE_CHECKING:
    from torch import Tensor

    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class Deciding:
    """A row's loss is the method's, if it has a reply, plus `weight` times the cross-entropy of its decision.

    The method never sees a silent row, and it treats the decision as unscored context.
    """

    method: Method
    weight: float
    model_example: Example  # any of the method's own: a silent row has its names and shapes, so that they batch

    def encode(self, row: Row, encoder: Encoder) -> Example:
        deciding_encoder = DecidingEncoder(encoder)
        is_silent = friction.is_silent(row)
        if is_silent:
            deciding_encoder.chat(friction.dialogue(row), {})
            example = self._without_reply(row)
        else:
            example = self.method.encode(row, deciding_encoder)
        return replace(
            example,
            sequences=deciding_encoder.with_decisions(example.sequences),
            sequence_names=(*example.branches, *DECISIONS),
            numbers=example.numbers | {friction.INTERVENE: float(not is_silent)},
            openings=openings(deciding_encoder.dialogue),
        )

    def objective(self, scores: Scores) -> Loss:
        losses = scores.token_logprobs.new_zeros(len(scores.examples))
        speaking_rows, replies = scores.only([name for name in scores.names if name not in DECISIONS])
        own = self.method.objective(_over_speaking_rows(replies))
        check_objective(own, len(speaking_rows), learn=scores.token_logprobs.requires_grad)
        deciding_rows, decisions = scores.only(DECISIONS)
        cross_entropy, metrics = _decision_loss(decisions)
        losses = losses.index_add(0, speaking_rows, own.losses.to(losses.dtype))
        return kernels.Loss(losses.index_add(0, deciding_rows, self.weight * cross_entropy), own.metrics | metrics)

    def _without_reply(self, row: Row) -> Example:
        zeros = {name: np.zeros_like(value).tolist() for name, value in self.model_example.numbers.items()}
        names = tuple(self.model_example.branches)
        return Example(0, row.where, {}, zeros | {"weight": row_weight(row)}, sequence_names=names)


def _over_speaking_rows(scores: Scores) -> Scores:
    """Rescales the mean lengths to those that the step would have without its silent rows."""
    share = scores.mean_numbers[friction.INTERVENE]
    lengths = {name: length / share if share else 1.0 for name, length in scores.mean_lengths.items()}
    return replace(scores, mean_lengths=lengths)


def _decision_loss(scores: Scores) -> tuple[Tensor, dict[str, Tensor]]:
    """The cross-entropy and its metrics. Each decision's preamble ends at the first token where the two differ."""
    speaks = scores.numbers[friction.INTERVENE] > 0
    cross_entropy = -scores.logprob(SPEAKS).where(speaks, scores.logprob(WAITS))
    would_speak = scores.preamble_logratio(SPEAKS) >= scores.preamble_logratio(WAITS)
    accuracy = (would_speak == speaks).float()
    return cross_entropy, {"decision_loss": cross_entropy.detach(), "decision_accuracy": accuracy}
