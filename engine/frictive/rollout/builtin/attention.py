"""Attention over the sampler's cache, in which each token's keys and values have a slot that sequences may share."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from frictive.rollout.builtin.cohorts import Cohorts
from frictive.tree.attention import Attention, TreeAttentionMetadata, attend, dense
from frictive.tree.batch import on_device
from frictive_kernels.paged_attention import block_sizes, paged_attention

KeysValues = dict[int, list[Tensor]]  # by layer: its keys and its values, each [slots, kv heads, D]


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence, which the model is about to read."""

    tokens: np.ndarray
    path: np.ndarray  # int32: the slot of each of the sequence's tokens, up to the last of these

    @property
    def start(self) -> int:
        """The position of the first token."""
        return len(self.path) - len(self.tokens)

    def split(self, count: int) -> tuple["Segment", "Segment"]:
        """The first `count` tokens, and the rest."""
        return Segment(self.tokens[:count], self.path[: self.start + count]), Segment(self.tokens[count:], self.path)


class PagedAttention:
    """Attention on a GPU for one forward pass, whose input is the segments' tokens, concatenated."""

    def __init__(self, cache: KeysValues, segments: list[Segment], device: torch.device) -> None:
        self._cache = cache
        self._segments = segments
        self._device = device
        self._new_slots = on_device(_new_slots(segments), device)
        self._paths = on_device(np.concatenate([segment.path for segment in segments]), device)
        self._tiles: dict[int, Tensor] = {}  # by their size. They are made by one layer and used by all like it.

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        _store(self._cache[layer], self._new_slots, key, value)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """[tokens, heads, Dv]. The call's own `key` and `value` are in the cache already."""
        keys, values = self._cache[layer]
        sizes = block_sizes(query, values, is_decoding=len(query) == len(self._segments))
        tokens_per_tile = sizes["ROWS"] // sizes["GROUP"]
        if tokens_per_tile not in self._tiles:
            self._tiles[tokens_per_tile] = on_device(_tiles(self._segments, tokens_per_tile), self._device)
        return paged_attention(
            query,
            keys,
            values,
            self._paths,
            self._tiles[tokens_per_tile],
            sizes,
            scale=attention.scale,
            softcap=attention.softcap,
            window=attention.window,
            chunk=attention.chunk,
            sinks=attention.sinks,
        )


class HostAttention:
    """Attention on a CPU for one forward pass.

    The first `decoding` segments decode in cohorts, and the rest are prefilled as a token tree.
    """

    def __init__(self, cache: KeysValues, segments: list[Segment], cohorts: Cohorts, decoding: int) -> None:
        self._cache = cache
        self._cohorts = cohorts
        self._decoding = decoding
        self._prefills = segments[decoding:]
        self._new_slots = torch.from_numpy(_new_slots(segments))

    def store(self, layer: int, key: Tensor, value: Tensor) -> None:
        _store(self._cache[layer], self._new_slots, key, value)
        if self._decoding:
            self._cohorts.store(layer, key[: self._decoding], value[: self._decoding], self._cache[layer])

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        count = self._decoding
        outputs = self._cohorts.attend(layer, query[:count], attention) if count else []
        if self._prefills and self._is_in_place and not (self._is_all_new or attention.window or attention.chunk):
            keys, values = (stored[: len(self._paths)] for stored in self._cache[layer])
            outputs.append(dense.by_segment(query[count:], keys, values, self._tree, attention))
        elif self._prefills:
            keys, values = (key[count:], value[count:]) if self._is_all_new else self._cache[layer]
            outputs.append(attend(query[count:], keys, values, self._tree, attention))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @cached_property
    def _is_all_new(self) -> bool:
        """Whether the prefills see nothing but each other, which the tree's fastest kernel requires."""
        return bool(np.isin(self._paths, _new_slots(self._prefills)).all())

    @cached_property
    def _is_in_place(self) -> bool:
        """Whether the paths are the cache's first slots in order, so that nothing needs to be gathered."""
        return np.array_equal(self._paths, np.arange(len(self._paths)))

    @cached_property
    def _paths(self) -> np.ndarray:
        return np.concatenate([segment.path for segment in self._prefills], dtype=np.int64)

    @cached_property
    def _tree(self) -> TreeAttentionMetadata:
        """The prefills' token tree.

        Its nodes are their own tokens if they attend to no others, and otherwise cache slots.
        """
        paths = self._paths
        num_nodes = len(next(iter(self._cache.values()))[0])
        if self._is_all_new:
            slots = _new_slots(self._prefills)
            order = slots.argsort()
            paths = order[np.searchsorted(slots, paths, sorter=order)]
            num_nodes = len(slots)
        query_lengths = [len(segment.tokens) for segment in self._prefills]
        key_lengths = [len(segment.path) for segment in self._prefills]
        return TreeAttentionMetadata(
            paths=torch.from_numpy(paths),
            cu_seqlens_q=torch.tensor([0, *accumulate(query_lengths)], dtype=torch.int32),
            cu_seqlens_k=torch.tensor([0, *accumulate(key_lengths)], dtype=torch.int32),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            num_nodes=num_nodes,
        )


def _new_slots(segments: list[Segment]) -> np.ndarray:
    return np.concatenate([segment.path[segment.start :] for segment in segments], dtype=np.int64)


def _store(cache: list[Tensor], slots: Tensor, *new: Tensor) -> None:
    for stored, tensor in zip(cache, new, strict=True):
        stored.index_copy_(0, slots, tensor)


def _tiles(segments: list[Segment], size: int) -> np.ndarray:
    """Cuts the segments into tiles of queries, in the form that `paged_attention` takes."""
    query_starts = accumulate((len(segment.tokens) for segment in segments), initial=0)
    path_starts = accumulate((len(segment.path) for segment in segments), initial=0)
    tiles = [
        (query_start + offset, min(size, len(segment.tokens) - offset), path_start, segment.start + offset)
        for segment, query_start, path_start in zip(segments, query_starts, path_starts, strict=False)
        for offset in range(0, len(segment.tokens), size)
    ]
    return np.array(tiles, np.int32)
