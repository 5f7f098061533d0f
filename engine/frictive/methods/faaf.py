"""The Frictional Agent Alignment Framework (Nath et al., ACL 2025)."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal

import frictive_kernels as kernels
from frictive.data import forms, friction, samples
from frictive.data.chat.dialects import Message
from frictive.data.encoder import Encoder
from frictive.data.example import TokenSequence
from frictive.data.row import Row
from frictive.methods import ranked
from frictive.options import PositiveFloat, check_bounds
from frictive_kernels.variants import Reduction

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class FAAF(ranked.Ranked):
    """Frictional Agent Alignment Framework: trains a model to prefer the intervention that better makes a group
    re-examine its beliefs, both with and without first describing their conflict (the frictive state)."""

    beta: PositiveFloat = 1.0
    """The loss pulls the sum of the two preference margins towards 1/β, so a higher β asks for a smaller change."""
    terms: Literal["both", "conditioned", "unconditioned"] = "both"
    """Which margins the loss uses: the one with the frictive state (conditioned), the one without it (unconditioned),
    or both. Using only one gives the paper's ablations."""
    reduction: Reduction = "mean"
    """How a reply's per-token log-ratios are combined. The authors' code takes the mean, and their paper the sum."""
    score_state: bool = True
    """Include the frictive state's tokens in the loss. If this is off, the state is only context."""

    columns = friction.COLUMNS | ranked.COLUMNS
    demonstration = MappingProxyType(
        {"data": (samples.TRAIN, samples.SILENT), "eval_data": (samples.HELD_OUT, samples.SILENT_HELD_OUT)}
    )

    def __post_init__(self) -> None:
        check_bounds(self)

    @property
    def aimed_margin(self) -> float:
        return 1 / self.beta

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        prompt = friction.dialogue(row)
        row, ratings = ranked.spread(row)
        sides = {side: friction.intervention(row, side) for side in ratings}
        replies: dict[str, list[Message]] = {}
        states: dict[str, str] = {}
        if self.terms != "unconditioned":
            replies |= {f"{side}_conditioned": [reply.conditioned_turn] for side, reply in sides.items()}
            states |= {f"{side}_conditioned": reply.state for side, reply in sides.items()}
        if self.terms != "conditioned":
            replies |= {side: [reply.turn] for side, reply in sides.items()}
        forms.check_different(*([*replies.values()][index :: len(sides)] for index in range(len(sides))))
        sequences = encoder.chat(prompt, replies, preambles=states)
        return (
            sequences
            if self.score_state
            else {name: _without_preamble(sequence) for name, sequence in sequences.items()}
        )

    def objective(self, scores: Scores) -> Loss:
        conditioned = scores.comparisons("_conditioned") if self.terms != "unconditioned" else None
        unconditioned = scores.comparisons() if self.terms != "conditioned" else None
        losses, metrics = kernels.objectives.faaf(conditioned, unconditioned, beta=self.beta, reduction=self.reduction)
        if pair := unconditioned or conditioned:  # what always picking by length would score; a tie is half right
            metrics["accuracy_longer"] = ((pair.chosen_length - pair.rejected_length).sign() + 1) / 2
            metrics["accuracy_shorter"] = 1 - metrics["accuracy_longer"]
        result = scores.mean_over_comparisons(kernels.Loss(losses, metrics))
        if conditioned and self.score_state:
            return result.with_metrics({"state_logratio": scores.preamble_logratio("chosen_conditioned")})
        return result


def _without_preamble(sequence: TokenSequence) -> TokenSequence:
    return replace(
        sequence, scored=sequence.scored & (sequence.scored.cumsum() > sequence.preamble_length), preamble_length=0
    )
