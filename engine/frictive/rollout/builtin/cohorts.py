"""Attention while decoding on a CPU, where a matrix product needs its keys side by side.

Gathering them from the cache for each token would cost more than the product, so the turns in the batch keep copies.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor

from frictive.tree.attention import Attention

# One more cohort costs about as much as reading this many tokens of padding, so each may have that many.
FREE_PADDING = 512
PADDING_SHARE = 0.25  # and this share of its prompts' tokens


@dataclass(frozen=True)
class PromptGroup:
    """The turns that continue one prompt."""

    prompt_length: int
    size: int = 0
    max_new_tokens: int = 0

    def with_turn(self, max_new_tokens: int) -> "PromptGroup":
        return PromptGroup(self.prompt_length, self.size + 1, max(self.max_new_tokens, max_new_tokens))


class Cohort:
    """Turns that joined the batch together, and so have equally many new tokens. They share their prompts' keys."""

    def __init__(self, groups: list[PromptGroup], paths: list[np.ndarray]) -> None:
        """`paths` has each prompt's slots in the cache."""
        self.tokens = _copied_tokens(groups)
        self._max_new_tokens = max(group.max_new_tokens for group in groups)
        self._group_size = max(group.size for group in groups)
        self._width = max(group.prompt_length for group in groups)
        padded = [np.pad(path, (self._width - len(path), 0), "edge") for path in paths]
        self._slots = torch.from_numpy(np.stack(padded))[:, None]
        self._prompt_index = torch.tensor([index for index, group in enumerate(groups) for _ in range(group.size)])
        self._index_in_group = torch.cat([torch.arange(group.size) for group in groups])
        self._lengths = torch.tensor([group.prompt_length for group in groups])
        self._drawn = 0
        # Each layer's keys and values.
        self._prompts: dict[int, list[Tensor]] = {}  # [prompts, kv heads, L, D], padded on the left
        self._completions: dict[int, list[Tensor]] = {}  # [turns, kv heads, T, D]
        self._masks: dict[tuple, Tensor | None] = {}  # for the present token

    def __len__(self) -> int:
        return len(self._prompt_index)

    def store(self, layer: int, new: list[Tensor], cache: list[Tensor]) -> None:
        """Keeps each turn's `new` key and value. The first call copies the prompts' from the layer's `cache`."""
        if layer not in self._prompts:
            self._prompts[layer] = [x[self._slots, torch.arange(x.shape[1])[:, None]] for x in cache]
            longest = self._max_new_tokens
            self._completions[layer] = [x.new_empty(len(self), x.shape[1], longest, x.shape[2]) for x in cache]
        for stored, tensor in zip(self._completions[layer], new, strict=True):
            stored[:, :, self._drawn - 1] = tensor

    def attend(self, layer: int, query: Tensor, attention: Attention) -> Tensor:
        """[turns, heads, D] -> [turns, heads, Dv]"""
        prompt_keys, prompt_values = self._prompts[layer]
        keys, values = (stored[:, :, : self._drawn] for stored in self._completions[layer])
        query = query.unflatten(1, (keys.shape[1], -1)) * attention.scale  # first, or fp16 could overflow
        scores = torch.cat([self._matmul_with_prompt(query, prompt_keys.mT), query @ keys.mT], -1).float()
        if attention.softcap:
            scores = torch.tanh(scores / attention.softcap) * attention.softcap
        if (is_hidden := self._mask(attention)) is not None:
            scores.masked_fill_(is_hidden, -torch.inf)
        weights = scores.softmax(-1)
        if attention.sinks is not None:
            weights *= (scores.logsumexp(-1, keepdim=True) - attention.sinks.view(keys.shape[1], -1, 1)).sigmoid()
        on_prompt, on_completion = weights.to(values.dtype).split([self._width, self._drawn], -1)
        return (self._matmul_with_prompt(on_prompt, prompt_values) + on_completion @ values).flatten(1, 2)

    def advance(self, is_unfinished: np.ndarray) -> None:
        """Each turn has drawn a token, and the finished ones leave."""
        if not is_unfinished.all():
            kept = torch.from_numpy(np.flatnonzero(is_unfinished))
            self._prompt_index = self._prompt_index[kept]
            self._index_in_group = self._index_in_group[kept]
            for pair in self._completions.values():
                for index, stored in enumerate(pair):  # only the part that is filled
                    stored[: len(kept), :, : self._drawn] = stored[kept, :, : self._drawn]
                    pair[index] = stored[: len(kept)]
        self._drawn += 1
        self._masks = {}

    def _mask(self, attention: Attention) -> Tensor | None:
        """The keys that each turn's query does not see, if there are any. [turns, 1, 1, L + T]"""
        reach = (attention.window, attention.chunk)
        if reach not in self._masks:
            positions = self._lengths[self._prompt_index] + self._drawn - 1
            seen = 1 + (positions % attention.chunk if attention.chunk else positions)
            seen = seen.clamp(max=attention.window) if attention.window else seen
            is_hidden = torch.arange(self._width + self._drawn, 0, -1) > seen[:, None, None, None]
            self._masks[reach] = is_hidden if is_hidden.any() else None
        return self._masks[reach]

    def _matmul_with_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """Each turn's matrix times its prompt's. [turns, kv, r, a], [prompts, kv, a, b] -> [turns, kv, r, b]"""
        is_full = len(self) == len(right) * self._group_size
        if is_full:
            grouped = left.unflatten(0, (len(right), -1)).transpose(1, 2)
        else:
            grouped = left.new_zeros(len(right), left.shape[1], self._group_size, *left.shape[2:])
            grouped[self._prompt_index, :, self._index_in_group] = left
        result = (grouped.flatten(2, 3) @ right).unflatten(2, (self._group_size, -1))
        return result.transpose(1, 2).flatten(0, 1) if is_full else result[self._prompt_index, :, self._index_in_group]


class Cohorts:
    """All the turns that are decoding, in the batch's order."""

    def __init__(self) -> None:
        self._cohorts: list[Cohort] = []

    def tokens_with(self, groups: Iterable[PromptGroup]) -> int:
        """How many tokens' keys and values would be held if these groups joined."""
        return sum(cohort.tokens for cohort in self._cohorts) + sum(map(_copied_tokens, _of_like_length(groups)))

    def join(self, groups: Iterable[PromptGroup], paths: list[np.ndarray]) -> None:
        remaining = iter(paths)
        self._cohorts += [Cohort(alike, list(islice(remaining, len(alike)))) for alike in _of_like_length(groups)]

    def advance(self, is_unfinished: np.ndarray) -> None:
        parts = np.split(is_unfinished, np.cumsum(self._sizes[:-1], dtype=int))
        goes_on = [part.any() for part in parts]
        self._cohorts = list(compress(self._cohorts, goes_on))
        for cohort, part in zip(self._cohorts, compress(parts, goes_on), strict=True):
            cohort.advance(part)

    def store(self, layer: int, key: Tensor, value: Tensor, cache: list[Tensor]) -> None:
        for cohort, *new in zip(self._cohorts, key.split(self._sizes), value.split(self._sizes), strict=True):
            cohort.store(layer, new, cache)

    def attend(self, layer: int, query: Tensor, attention: Attention) -> list[Tensor]:
        queries = zip(self._cohorts, query.split(self._sizes), strict=True)
        return [cohort.attend(layer, part, attention) for cohort, part in queries]

    @property
    def _sizes(self) -> list[int]:
        return [len(cohort) for cohort in self._cohorts]


def _of_like_length(groups: Iterable[PromptGroup]) -> list[list[PromptGroup]]:
    """Cuts the groups into cohorts, so that little of any cohort's prompts is padding."""
    cohorts: list[list[PromptGroup]] = []
    total = longest = 0
    for group in groups:
        total += group.prompt_length
        longest = max(longest, group.prompt_length)
        if not cohorts or (len(cohorts[-1]) + 1) * longest - total > FREE_PADDING + PADDING_SHARE * total:
            cohorts.append([])
            total = longest = group.prompt_length
        cohorts[-1].append(group)
    return cohorts


def _copied_tokens(groups: list[PromptGroup]) -> int:
    prompts = len(groups) * max(group.prompt_length for group in groups)
    return prompts + sum(group.size for group in groups) * max(group.max_new_tokens for group in groups)
