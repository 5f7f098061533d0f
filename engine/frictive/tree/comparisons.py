"""The pairs of a better and a worse reply among rows of ranked replies."""

from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import torch
from torch import Tensor

from frictive.data.example import MIDDLE, Example
from frictive.tree.batch import on_device
from frictive_kernels.segments import segment_sums


@dataclass(frozen=True)
class Comparisons:
    """P pairs from B rows, row after row. Replies with equal ratings are not compared."""

    names: list[str]  # of the K replies that a row may have
    better: Tensor  # [P], indices into a flattened [B, K]
    worse: Tensor
    offsets: Tensor  # [B + 1]

    @classmethod
    def of(cls, examples: list[Example], device: torch.device) -> "Comparisons":
        ratings_by_row = [list((example.ratings or {"chosen": 1, "rejected": 0}).items()) for example in examples]
        names = [name for name, _ in max(ratings_by_row, key=len)]  # every row's names are the first few of these
        pairs = []
        offsets = [0]
        for row, ratings in enumerate(ratings_by_row):
            rated = [(index, rating) for index, (_, rating) in enumerate(ratings, row * len(names))]
            pairs += [(first, second) for (first, high), (second, low) in permutations(rated, 2) if high > low]
            offsets.append(len(pairs))
        better, worse = on_device(np.array(pairs), device).unbind(1)
        return cls(names, better, worse, on_device(np.array(offsets), device))

    def sides(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The better and the worse reply's value in each pair. [B, K] -> [P], [P]"""
        return values.flatten()[self.better], values.flatten()[self.worse]

    def row_means(self, values: Tensor) -> Tensor:
        """[P] -> [B]"""
        return segment_sums(values.float(), self.offsets) / self.offsets.diff()


def with_as_many_replies(examples: list[Example]) -> list[Example]:
    """Gives each row the names of the row with the most ranked replies, so that their scores line up."""

    def other_names(example: Example) -> list[str]:
        return [name for name in example.branches if not name.startswith(MIDDLE)]

    widest = max(examples, key=lambda example: len(example.branches))
    others = other_names(widest)
    names = tuple(widest.branches)
    if len(others) == len(names):
        return examples
    return [
        replace(example, sequence_names=names) if other_names(example) == others else example for example in examples
    ]
