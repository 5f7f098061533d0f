"""A micro-batch's log-probabilities, as a method reads them."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from frictive.data.example import Example, TokenSequence
from frictive.errors import UserError
from frictive.tree.batch import on_device
from frictive.tree.comparisons import Comparisons
from frictive_kernels.objectives import Loss, Pair
from frictive_kernels.segments import segment_sums, to_tokens

Names = str | tuple[str, ...] | list[str]


@dataclass(frozen=True)
class Scores:
    """Sums over scored tokens for B examples, by the names of their sequences.

    One name gives [B], and K names give [B, K]. A sequence that a row lacks gives 0.
    """

    names: list[str]
    token_logprobs: Tensor  # [M], example after example, and name after name within one
    token_reference: Tensor | None  # [M]
    offsets: Tensor  # two segments a sequence: its preamble, and the rest
    mean_lengths: dict[str, float]  # over the whole step, for losses that weigh every token of a step alike
    numbers: dict[str, Tensor]  # the examples' numeric columns
    per_token: dict[str, Tensor]  # constants, each [M], which stay with the micro-batch from one update to the next
    token_values: Tensor | None = None
    token_entropy: Tensor | None = None  # [M], with no gradient
    token_kept_logprobs: Tensor | None = None  # [M], among the tokens that top-p and top-k keep, with no gradient
    examples: list[Example] = field(default_factory=list)
    mean_numbers: dict[str, float] = field(default_factory=dict)  # over the whole step

    def has(self, name: Names) -> Tensor:
        """Whether the row has this sequence."""
        return self.length(name) > 0

    def rows_with(self, name: str) -> Tensor:
        """The indices of the rows that have this sequence, found without waiting for the device."""
        return on_device(np.flatnonzero([name in example.sequences for example in self.examples]), self.offsets.device)

    def length(self, name: Names) -> Tensor:
        return self._of(name, self.offsets.diff()).sum(-1)

    def logprob(self, name: Names) -> Tensor:
        return self._of(name, segment_sums(self.token_logprobs, self.offsets)).sum(-1)

    def logratio(self, name: Names) -> Tensor:
        """log π - log π_ref, or log π alone for a method that uses no reference."""
        return self._of(name, self._logratios).sum(-1)

    def preamble_logratio(self, name: Names) -> Tensor:
        return self._of(name, self._logratios)[..., 0]

    def pair(self, chosen: str = "chosen", rejected: str = "rejected") -> Pair:
        return Pair(self.logratio(chosen), self.logratio(rejected), self.length(chosen), self.length(rejected))

    def comparisons(self, suffix: str = "") -> Pair:
        """Every pair of a better and a worse reply in each row, [P]. `suffix` ends the names of their sequences."""
        if not (ranked := self._ranked):
            return self.pair(f"chosen{suffix}", f"rejected{suffix}")
        names = [name + suffix for name in ranked.names]
        return Pair(*ranked.sides(self.logratio(names)), *ranked.sides(self.length(names)))

    def mean_over_comparisons(self, result: Loss) -> Loss:
        """From losses and metrics for each of the `comparisons` to their means in each row. [P] -> [B]"""
        if not (ranked := self._ranked):
            return result
        metrics = {name: ranked.row_means(values) for name, values in result.metrics.items()}
        return Loss(ranked.row_means(result.losses), metrics)

    def pair_after_preamble(self) -> Pair:
        """As `pair`, without the sequences' preambles."""
        logratios = self._of(("chosen", "rejected"), self._logratios)[..., 1]
        lengths = self._of(("chosen", "rejected"), self.offsets.diff())[..., 1]
        return Pair(*logratios.unbind(1), *lengths.unbind(1))

    def for_each_token(self, values: Tensor) -> Tensor:
        """[B] -> [M]"""
        return to_tokens(values, self.offsets[:: 2 * len(self.names)].contiguous(), len(self.token_logprobs))

    def only(self, names: Collection[str]) -> tuple[Tensor, "Scores"]:
        """The indices of the rows that have any of these sequences, and the scores of just those rows and sequences."""
        lengths = _segment_lengths(self.examples).reshape(len(self.examples), -1, 2)
        is_named = np.array([name in names for name in self.names])
        kept_rows = np.flatnonzero(lengths[:, is_named].any((1, 2)))
        is_kept = np.broadcast_to(is_named[:, None], lengths.shape).ravel().repeat(lengths.ravel())
        device = self.offsets.device
        rows = on_device(kept_rows, device)
        tokens = on_device(np.flatnonzero(is_kept), device)
        return rows, replace(
            self,
            names=[name for name in self.names if name in names],
            offsets=on_device(np.append(0, lengths[kept_rows][:, is_named]).cumsum(), device),
            numbers={name: values[rows] for name, values in self.numbers.items()},
            per_token={name: values[tokens] for name, values in self.per_token.items()},
            examples=[self.examples[row] for row in kept_rows],
            **{
                name: values.index_select(0, tokens)
                for name, values in vars(self).items()
                if name.startswith("token_") and values is not None
            },
        )

    @cached_property
    def sequence_offsets(self) -> Tensor:
        return self.offsets[::2].contiguous()

    @cached_property
    def _ranked(self) -> Comparisons | None:
        """None if every row is one pair."""
        is_ranked = any(example.ratings for example in self.examples)
        return Comparisons.of(self.examples, self.offsets.device) if is_ranked else None

    @cached_property
    def _logratios(self) -> Tensor:
        return segment_sums(self.token_logprobs, self.offsets, self.token_reference)

    def _of(self, name: Names, segments: Tensor) -> Tensor:
        """The values of the preamble and of the rest: [B, 2], or [B, K, 2] for K names."""
        if not isinstance(name, str):
            return torch.stack([self._of(each, segments) for each in name], 1)
        if name not in self.names:
            raise UserError(f"The objective reads the sequence {name!r}, but the rows have {', '.join(self.names)}.")
        return segments.view(-1, len(self.names), 2)[:, self.names.index(name)]


def sequences_of(examples: list[Example]) -> list[TokenSequence]:
    return [sequence for example in examples for sequence in example.sequences.values()]


def check_same_names(examples: list[Example]) -> None:
    """Scores are found by position, so rows that name their sequences differently would be mixed up."""
    expected = list(examples[0].branches)
    for example in examples[1:]:
        if (names := list(example.branches)) != expected:
            raise UserError(
                f"{example.where} has the sequences {names}, but {examples[0].where} has {expected}. "
                "If rows may differ, list every name in the method's `sequence_names`."
            )


def segment_offsets(examples: list[Example], device: torch.device) -> Tensor:
    return on_device(np.append(0, _segment_lengths(examples)).cumsum(), device)


def _segment_lengths(examples: list[Example]) -> np.ndarray:
    """A sequence and those that continue it count as one, so every example has the same number of segments."""
    lengths = []
    for example in examples:
        for branches in example.branches.values():
            preamble = branches[0].preamble_length if branches else 0
            lengths += [preamble, sum(sequence.scored_count for sequence in branches) - preamble]
    return np.array(lengths, np.int64)
