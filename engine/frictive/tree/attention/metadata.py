"""What attention is given besides queries, keys and values: the layer's options, and the tree's segments and paths."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from frictive_kernels.gather import RowGather


@dataclass(frozen=True)
class Attention:
    """What one layer asks of its attention."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    dropout: float = 0.0
    chunk: int | None = None  # a query sees only the keys whose position // chunk equals its own
    sinks: Tensor | None = None  # fp32 [heads]: one more score in each softmax, which has no value


@dataclass(frozen=True)
class TreeAttentionMetadata:
    """The tree as attention sees it. A segment's queries are its nodes, and its keys are the path that ends in them."""

    paths: Tensor  # the nodes of every path, end to end
    cu_seqlens_q: Tensor  # int32 [segments + 1]
    cu_seqlens_k: Tensor  # int32 [segments + 1]
    query_lengths: list[int]
    key_lengths: list[int]
    num_nodes: int  # in the whole tree
    # These are made by one layer and used by all.
    masks: dict[tuple, Tensor] = field(default_factory=dict)
    _visible: dict[tuple, "TreeAttentionMetadata"] = field(default_factory=dict)
    _parts: dict[tuple, list["TreeAttentionMetadata"]] = field(default_factory=dict)

    @cached_property
    def along_paths(self) -> RowGather:
        return RowGather(self.paths, self.num_nodes)

    @property
    def varlen_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        """The offsets and the longest lengths, in the order that variable-length kernels take them."""
        return self.cu_seqlens_q, self.cu_seqlens_k, max(self.query_lengths), max(self.key_lengths)

    def visible_to(self, attention: Attention) -> "TreeAttentionMetadata":
        """The same queries, with each path cut down to the keys that its segment can see.

        A segment that crosses into a new chunk is cut there too, so no kernel needs to know of chunks.
        """
        longest = max(self.key_lengths)
        reach = (min(attention.window or longest, longest), min(attention.chunk or longest, longest))
        if reach == (longest, longest):
            return self
        if reach not in self._visible:
            self._visible[reach] = self._cut(*reach)
        return self._visible[reach]

    def parts(self, max_keys: int, pad_queries: bool) -> list["TreeAttentionMetadata"]:
        """Groups of consecutive segments, whose paths have up to `max_keys` nodes in all.

        With `pad_queries`, the limit also holds for a group's queries when each segment is padded to the longest.
        """
        limit = (max_keys, pad_queries)
        if limit not in self._parts:
            starts = list(self._part_starts(*limit))
            if len(starts) == 1:
                return [self]
            key_offsets = [0, *accumulate(self.key_lengths)]
            self._parts[limit] = [
                TreeAttentionMetadata(
                    paths=self.paths[key_offsets[start] : key_offsets[stop]],
                    cu_seqlens_q=self.cu_seqlens_q[start : stop + 1] - self.cu_seqlens_q[start],
                    cu_seqlens_k=self.cu_seqlens_k[start : stop + 1] - self.cu_seqlens_k[start],
                    query_lengths=self.query_lengths[start:stop],
                    key_lengths=self.key_lengths[start:stop],
                    num_nodes=self.num_nodes,
                    masks=self.masks,
                )
                for start, stop in pairwise([*starts, len(self.key_lengths)])
            ]
        return self._parts[limit]

    def _part_starts(self, max_keys: int, pad_queries: bool) -> Iterator[int]:
        yield 0
        start = total_keys = longest = 0
        for index, (num_queries, num_keys) in enumerate(zip(self.query_lengths, self.key_lengths, strict=True)):
            total_keys += num_keys
            longest = max(longest, num_queries)
            padded_queries = longest * (index + 1 - start) if pad_queries else 0
            if index > start and max(total_keys, padded_queries) > max_keys:
                yield index
                start, total_keys, longest = index, num_keys, num_queries

    def _cut(self, window: int, chunk: int) -> "TreeAttentionMetadata":
        paths = []
        query_lengths = []
        for path, num_queries in zip(self.paths.split(self.key_lengths), self.query_lengths, strict=True):
            first_query = len(path) - num_queries
            for chunk_start in range(first_query - first_query % chunk, len(path), chunk):
                start = max(first_query, chunk_start)
                stop = min(len(path), chunk_start + chunk)
                paths.append(path[max(chunk_start, start + 1 - window) : stop])
                query_lengths.append(stop - start)
        key_lengths = [len(path) for path in paths]
        return TreeAttentionMetadata(
            paths=torch.cat(paths),
            cu_seqlens_q=self._offsets(query_lengths),
            cu_seqlens_k=self._offsets(key_lengths),
            query_lengths=query_lengths,
            key_lengths=key_lengths,
            num_nodes=self.num_nodes,
            masks=self.masks,
        )

    def _offsets(self, lengths: list[int]) -> Tensor:
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return offsets.pin_memory().to(self.paths.device, non_blocking=True) if self.paths.is_cuda else offsets
