"""What a row becomes: token sequences."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sequence:
    tokens: np.ndarray  # int32 [L]
    scored: np.ndarray  # bool [L]; never the first token, which nothing predicts
    lead: int = 0  # how many of the scored tokens, from the first, are a preamble such as FAAF's φ
    shortened: bool = False  # the start of its prompt was dropped to fit

    @property
    def scored_count(self) -> int:
        return int(np.count_nonzero(self.scored))


@dataclass(frozen=True)
class Example:
    """The sequences that one loss term ties together."""

    row: int  # counted from 0 over the rows read, skipped ones included
    where: str
    sequences: dict[str, Sequence]
    weight: float = 1.0
