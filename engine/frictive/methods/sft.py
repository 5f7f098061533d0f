"""Supervised fine-tuning."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import frictive_kernels as kernels
from frictive.data import forms
from frictive.data.chat.messages import Chat
from frictive.data.encoder import Encoder
from frictive.data.example import TokenSequence
from frictive.data.row import Row
from frictive.methods.method import Method

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class SFT(Method):
    """Supervised fine-tuning: trains a model to write a completion, the assistant's turns of a conversation, or a FAAF
    row's frictive state and chosen intervention."""

    assistant_only_loss: bool = field(default=True, kw_only=True)
    """In a conversation, train only on the assistant's turns. If this is off, every token counts, as in TRL."""

    columns = forms.COLUMNS | {"label"}
    uses_reference = False

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        match forms.demonstration(row):
            case Chat() as conversation if self.assistant_only_loss:
                return encoder.conversation(conversation)
            case Chat() as conversation:
                return {"chosen": encoder.chat_document(conversation)}
            case str() as text:
                return {"chosen": encoder.document(text)}
            case reply:
                return encoder.replies(reply)

    def objective(self, scores: Scores) -> Loss:
        return kernels.objectives.sft(scores.logprob("chosen"), scores.mean_lengths["chosen"])
