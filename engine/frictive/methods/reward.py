"""The Bradley-Terry reward model."""

from __future__ import annotations

from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

import frictive_kernels as kernels
from frictive.data import forms
from frictive.data.chat.messages import Chat
from frictive.data.encoder import Encoder
from frictive.data.example import TokenSequence
from frictive.data.row import Row
from frictive.errors import UnusableRow
from frictive.methods.method import Method
from frictive.options import NonNegativeFloat, check_bounds

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class Reward(Method):
    """Trains a reward model to score the chosen reply above the rejected one, by at least the row's `margin` if the
    data has that column."""

    center_rewards: NonNegativeFloat = 0.0
    """The weight of a penalty that keeps the rewards centred on 0."""

    columns = forms.COLUMNS
    numbers = MappingProxyType({"margin": 0.0})
    learning_rates = (1e-4, 1e-3)
    uses_reference = False
    scalar_head = True
    balances_experts = False

    def __post_init__(self) -> None:
        check_bounds(self)

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        sequences = encoder.rated(forms.pair(row))
        if np.array_equal(sequences["chosen"].tokens, sequences["rejected"].tokens):
            raise UnusableRow("the two replies are identical once the chat template has written them")
        return sequences

    def objective(self, scores: Scores) -> Loss:
        rewards = scores.logprob("chosen"), scores.logprob("rejected")
        return kernels.objectives.bradley_terry(
            *rewards, margin=scores.numbers["margin"], centering=self.center_rewards
        )


def reward_model_input(encoder: Encoder, prompt: str | Chat, reply: str) -> TokenSequence:
    """The tokens from which a trained reward model scores a reply, encoded as `Reward` encodes its rows."""
    if isinstance(prompt, str):
        return encoder.rated(forms.TextReplies(prompt, {"": reply}))[""]
    return encoder.rated(forms.ChatReplies(prompt, {"": forms.said(reply)}))[""]
