"""Attention on the token tree: each run of nodes attends to its own path from the root."""

import inspect
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers.utils import is_flash_attn_2_available

from frictive.tree.attention_cpu import cpu_attention, suits
from frictive_kernels.gather import RowGather

FLASH_ATTN = is_flash_attn_2_available()  # version 4 has the same package name, and other functions
QUERY_BLOCK = 256
# Gathered keys and values may be this many times the queries' size, a fraction of what a layer keeps anyway. Past it
# they are gathered part by part, and again for the backward pass, so memory does not grow with branches × prefix.
KEPT_GATHER = {"flash": 3, "by_segment": 6}  # flash attention costs little to repeat


@dataclass(frozen=True)
class TreeAttentionMetadata:
    """The tree as attention sees it. A run's nodes are the end of its path."""

    paths: Tensor  # the nodes of every path, end to end
    cu_seqlens_q: Tensor  # int32 [runs + 1]
    cu_seqlens_k: Tensor  # int32 [runs + 1]
    query_lengths: list[int]
    key_lengths: list[int]
    nodes: int  # in the whole tree
    # These are made by one layer and used by all.
    masks: dict[tuple, Tensor] = field(default_factory=dict)
    _parts: dict[int, list["TreeAttentionMetadata"]] = field(default_factory=dict)

    @cached_property
    def along_paths(self) -> RowGather:
        return RowGather(self.paths, self.nodes)

    def parts(self, keys: int) -> list["TreeAttentionMetadata"]:
        """Consecutive runs, with paths of up to this many nodes in all."""
        if keys not in self._parts:
            self._parts[keys] = list(self._split(keys))
        return self._parts[keys]

    def _split(self, keys: int) -> Iterator["TreeAttentionMetadata"]:
        ends, first = [0, *accumulate(self.key_lengths)], 0
        while first < len(self.query_lengths):
            last = max(first + 1, bisect_right(ends, ends[first] + keys) - 1)
            cu_seqlens_q, cu_seqlens_k = (
                x[first : last + 1] - x[first] for x in (self.cu_seqlens_q, self.cu_seqlens_k)
            )
            lengths = self.query_lengths[first:last], self.key_lengths[first:last]
            yield TreeAttentionMetadata(
                self.paths[ends[first] : ends[last]], cu_seqlens_q, cu_seqlens_k, *lengths, self.nodes, self.masks
            )
            first = last


@dataclass(frozen=True)
class Attention:
    """What one layer asks of its attention."""

    scale: float
    window: int | None = None  # a query sees this many keys, its own included
    softcap: float | None = None
    dropout: float = 0.0


def attend(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> Tensor:
    """[nodes, heads, D], [nodes, kv heads, D], [nodes, kv heads, Dv] -> [nodes, heads, Dv]"""
    if torch.is_autocast_enabled(query.device.type):  # norms and RoPE leave queries and keys in fp32
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if suits(query, key, value, metadata.nodes) and not (attention.softcap or attention.dropout):
        tree = (metadata.paths, metadata.cu_seqlens_k, metadata.cu_seqlens_q)
        return cpu_attention(query, key, value, *tree, attention.window or len(query), attention.scale)[0]
    backend = flash if _suits_flash(query, value, attention) else by_segment

    def along_paths(metadata: TreeAttentionMetadata, query: Tensor, *pair: Tensor) -> Tensor:
        key, value = (metadata.along_paths(x.flatten(1)).unflatten(1, x.shape[1:]) for x in pair)
        return backend(query, key, value, metadata, attention)

    allowed = KEPT_GATHER[backend.__name__] * query.numel() // ((key.numel() + value.numel()) // len(key))
    if len(metadata.paths) <= allowed:
        return along_paths(metadata, query, key, value)
    parts = metadata.parts(allowed)
    pieces = zip(parts, query.split([sum(part.query_lengths) for part in parts]), strict=True)
    again = partial(checkpoint, along_paths, use_reentrant=False, preserve_rng_state=attention.dropout > 0)
    return torch.cat([again(part, queries, key, value) for part, queries in pieces])


def flash(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> Tensor:
    """One variable-length call. Flash attention aligns its causal mask to the bottom right, as runs need."""
    problem = (
        query,
        key,
        value,
        metadata.cu_seqlens_q,
        metadata.cu_seqlens_k,
        max(metadata.query_lengths),
        max(metadata.key_lengths),
    )
    window = (-1 if attention.window is None else attention.window - 1, 0)
    if FLASH_ATTN:
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(
            *problem,
            attention.dropout,
            softmax_scale=attention.scale,
            causal=True,
            window_size=window,
            softcap=attention.softcap or 0.0,
        )
    return torch_varlen(*problem, scale=attention.scale, window_size=window)  # type: ignore[return-value]


# torch 2.11 takes grouped heads without being told.
torch_varlen = (
    partial(varlen_attn, enable_gqa=True) if "enable_gqa" in inspect.signature(varlen_attn).parameters else varlen_attn
)


def _suits_flash(query: Tensor, value: Tensor, attention: Attention) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and size == value.shape[-1] <= 256
        and size % 8 == 0
        and (FLASH_ATTN or not (attention.softcap or attention.dropout))
    )


def by_segment(
    query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention
) -> Tensor:
    """Dense attention, one run at a time: for whatever neither kernel takes."""
    pieces = zip(
        query.split(metadata.query_lengths),
        key.split(metadata.key_lengths),
        value.split(metadata.key_lengths),
        strict=True,
    )
    outputs = []
    for queries, keys, values in pieces:
        queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))  # [1, heads, n, D]
        end = keys.shape[2] - queries.shape[2]
        for block in queries.split(QUERY_BLOCK, dim=2):
            end += block.shape[2]
            seen_keys, seen_values = (x if end == x.shape[2] else x[:, :, :end] for x in (keys, values))
            outputs.append(_dense(block, seen_keys, seen_values, metadata, attention)[0].transpose(0, 1))
    return torch.cat(outputs)


def _dense(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> Tensor:
    """The queries stand at the last of the keys."""
    queries, (_, kv_heads, keys, _) = query.shape[2], key.shape
    kind = (attention.window, query.dtype)
    if kind not in metadata.masks or metadata.masks[kind].shape[1] < keys:  # every block's mask is a corner of this one
        width = 2 ** keys.bit_length()
        places = torch.arange(width, device=key.device)
        distance = torch.arange(width - QUERY_BLOCK, width, device=key.device)[:, None] - places
        hidden = (distance < 0) | (distance >= (attention.window or width))
        metadata.masks[kind] = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
    mask = metadata.masks[kind][-queries:, -keys:]
    mask = mask.clone() if mask.is_cuda else mask  # CUDA's kernels need it aligned
    # A group's heads become the batch, since CUDA's memory-efficient kernel takes a mask or grouped heads, not both.
    query = query[0].unflatten(0, (kv_heads, -1)).transpose(0, 1)
    key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    if attention.softcap:  # computed again for the backward pass, or every score would be kept
        random = attention.dropout > 0
        output = checkpoint(_capped, query, key, value, mask, attention, use_reentrant=False, preserve_rng_state=random)
    else:
        output = scaled_dot_product_attention(query, key, value, mask, attention.dropout, scale=attention.scale)
    return output.transpose(0, 1).flatten(0, 1)[None]


def _capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, attention: Attention) -> Tensor:
    assert attention.softcap
    scores = torch.tanh(query @ key.mT * attention.scale / attention.softcap) * attention.softcap + mask
    return dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), attention.dropout) @ value
