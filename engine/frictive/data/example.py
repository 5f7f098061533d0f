"""A tokenised row: an `Example`, which holds one or more token sequences."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

MIDDLE = "middle_"  # how the name starts of a ranked reply that is neither the best nor the worst


@dataclass(frozen=True)
class TokenSequence:
    tokens: np.ndarray  # int32 [L]
    scored: np.ndarray  # bool [L]; never the first token, which nothing predicts
    preamble_length: int = 0  # how many of the first scored tokens are a preamble, such as FAAF's φ
    shortened: bool = False  # some of it was dropped to fit
    templated: bool = False  # it went through the chat template
    continues: bool = False  # it holds further turns of the sequence before it, and its scored tokens count with that
    is_decision: bool = False  # to speak or to wait. No reference scores it, so its log-ratio is its log-probability

    @property
    def scored_count(self) -> int:
        return int(np.count_nonzero(self.scored))

    def rated(self, pad: int) -> "TokenSequence":
        """The sequence as a reward model's input. `transformers` reads the reward at the last non-padding token."""
        end = len(np.trim_zeros(self.tokens != pad, "b")) or 1
        return replace(self, tokens=np.append(self.tokens[:end], np.int32(pad)), scored=np.arange(end + 1) == end)


@dataclass(frozen=True)
class Example:
    """The sequences of one row, such as a chosen and a rejected reply. They give one term of the loss."""

    row: int  # counted from 0 over the rows read, skipped ones included
    where: str
    sequences: dict[str, TokenSequence]
    numbers: dict[str, Any] = field(default_factory=dict)  # its weight, and other numbers or lists for the objective
    per_token: dict[str, np.ndarray] = field(default_factory=dict)  # a value for each scored token
    fields: dict[str, Any] = field(default_factory=dict)  # the row's columns, where reward functions need them
    sequence_names: tuple[str, ...] = ()  # if rows may lack some sequences: every name that one may have
    ratings: dict[str, float] = field(default_factory=dict)  # of each reply, if more than two are ranked
    agent_brief: str | None = None  # the system prompt of a friction agent's row, which the saved model records
    openings: tuple[int, ...] = ()  # to batch it with its dialogue's other rows: a hash of its prompt up to each line

    @property
    def token_count(self) -> int:
        """The number of tokens in all its sequences, counting a shared prefix each time."""
        return sum(len(sequence.tokens) for sequence in self.sequences.values())

    @property
    def flat_token_count(self) -> int:
        """The tokens that a trainer without a tree would compute. It would need no extra sequence for a decision."""
        replies = sum(len(sequence.tokens) for sequence in self.sequences.values() if not sequence.is_decision)
        return replies or max(len(sequence.tokens) for sequence in self.sequences.values())

    @property
    def is_silent(self) -> bool:
        return all(sequence.is_decision for sequence in self.sequences.values())

    @property
    def branches(self) -> dict[str, list[TokenSequence]]:
        """Each sequence that an objective reads by name, with those that continue it. A name that it lacks has none."""
        branches: dict[str, list[TokenSequence]] = {name: [] for name in self.sequence_names}
        current: list[TokenSequence] = []
        for name, sequence in self.sequences.items():
            if not (sequence.continues and current):
                current = branches[name] = []
            current.append(sequence)
        return branches
