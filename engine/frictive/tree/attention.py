"""Attention on the token tree: each segment attends to its own path from the root.

Sequences are sorted lexicographically. Each adds the suffix that it does not share as one segment of consecutive nodes.
"""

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
# they are gathered chunk by chunk, and again for the backward pass, so memory does not grow with branches × prefix.
KEPT_GATHER = {"flash": 3, "by_segment": 6}  # flash attention costs little to repeat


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
    _chunks: dict[int, list["TreeAttentionMetadata"]] = field(default_factory=dict)

    @cached_property
    def along_paths(self) -> RowGather:
        return RowGather(self.paths, self.num_nodes)

    def chunks(self, max_keys: int) -> list["TreeAttentionMetadata"]:
        """Groups of consecutive segments, whose paths have up to `max_keys` nodes in all."""
        if max_keys not in self._chunks:
            self._chunks[max_keys] = list(self._split(max_keys))
        return self._chunks[max_keys]

    def _split(self, max_keys: int) -> Iterator["TreeAttentionMetadata"]:
        key_offsets = [0, *accumulate(self.key_lengths)]
        start = 0
        while start < len(self.query_lengths):
            stop = max(start + 1, bisect_right(key_offsets, key_offsets[start] + max_keys) - 1)
            yield TreeAttentionMetadata(
                paths=self.paths[key_offsets[start] : key_offsets[stop]],
                cu_seqlens_q=self.cu_seqlens_q[start : stop + 1] - self.cu_seqlens_q[start],
                cu_seqlens_k=self.cu_seqlens_k[start : stop + 1] - self.cu_seqlens_k[start],
                query_lengths=self.query_lengths[start:stop],
                key_lengths=self.key_lengths[start:stop],
                num_nodes=self.num_nodes,
                masks=self.masks,
            )
            start = stop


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
    if suits(query, key, value, metadata.num_nodes) and not (attention.softcap or attention.dropout):
        tree = (metadata.paths, metadata.cu_seqlens_k, metadata.cu_seqlens_q)
        return cpu_attention(query, key, value, *tree, attention.window or len(query), attention.scale)[0]
    backend = flash if _suits_flash(query, value, attention) else by_segment

    def along_paths(metadata: TreeAttentionMetadata, query: Tensor, *pair: Tensor) -> Tensor:
        key, value = (metadata.along_paths(x.flatten(1)).unflatten(1, x.shape[1:]) for x in pair)
        return backend(query, key, value, metadata, attention)

    elements_per_key = (key.numel() + value.numel()) // len(key)
    max_keys = KEPT_GATHER[backend.__name__] * query.numel() // elements_per_key
    if len(metadata.paths) <= max_keys:
        return along_paths(metadata, query, key, value)
    chunks = metadata.chunks(max_keys)
    chunk_queries = query.split([sum(chunk.query_lengths) for chunk in chunks])
    checkpointed = partial(checkpoint, along_paths, use_reentrant=False, preserve_rng_state=attention.dropout > 0)
    return torch.cat(
        [checkpointed(chunk, queries, key, value) for chunk, queries in zip(chunks, chunk_queries, strict=True)]
    )


def flash(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> Tensor:
    """One variable-length call. Flash attention aligns its causal mask to the bottom right, as segments need."""
    arguments = (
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
            *arguments,
            attention.dropout,
            softmax_scale=attention.scale,
            causal=True,
            window_size=window,
            softcap=attention.softcap or 0.0,
        )
    return torch_varlen(*arguments, scale=attention.scale, window_size=window)  # type: ignore[return-value]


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
    """Dense attention, one segment at a time: for whatever neither kernel takes."""
    segments = zip(
        query.split(metadata.query_lengths),
        key.split(metadata.key_lengths),
        value.split(metadata.key_lengths),
        strict=True,
    )
    outputs = []
    for queries, keys, values in segments:
        queries, keys, values = (x.transpose(0, 1)[None] for x in (queries, keys, values))  # [1, heads, n, D]
        end = keys.shape[2] - queries.shape[2]
        for block in queries.split(QUERY_BLOCK, dim=2):
            end += block.shape[2]
            seen_keys, seen_values = (x if end == x.shape[2] else x[:, :, :end] for x in (keys, values))
            outputs.append(_dense(block, seen_keys, seen_values, metadata, attention)[0].transpose(0, 1))
    return torch.cat(outputs)


def _dense(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> Tensor:
    """The queries are at the positions of the last keys."""
    num_queries = query.shape[2]
    _, kv_heads, num_keys, _ = key.shape
    kind = (attention.window, query.dtype)
    if kind not in metadata.masks or metadata.masks[kind].shape[1] < num_keys:
        # Every block's mask is a corner of this one.
        width = 2 ** num_keys.bit_length()
        key_positions = torch.arange(width, device=key.device)
        distance = torch.arange(width - QUERY_BLOCK, width, device=key.device)[:, None] - key_positions
        masked = (distance < 0) | (distance >= (attention.window or width))
        metadata.masks[kind] = query.new_zeros(masked.shape).masked_fill_(masked, -torch.inf)
    mask = metadata.masks[kind][-num_queries:, -num_keys:]
    mask = mask.clone() if mask.is_cuda else mask  # CUDA's kernels need it aligned
    # A group's heads become the batch, since CUDA's memory-efficient kernel takes a mask or grouped heads, not both.
    query = query[0].unflatten(0, (kv_heads, -1)).transpose(0, 1)
    key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
    if attention.softcap:  # computed again for the backward pass, or every score would be kept
        has_dropout = attention.dropout > 0
        output = checkpoint(
            _capped, query, key, value, mask, attention, use_reentrant=False, preserve_rng_state=has_dropout
        )
    else:
        output = scaled_dot_product_attention(query, key, value, mask, attention.dropout, scale=attention.scale)
    return output.transpose(0, 1).flatten(0, 1)[None]


def _capped(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, attention: Attention) -> Tensor:
    assert attention.softcap
    scores = torch.tanh(query @ key.mT * attention.scale / attention.softcap) * attention.softcap + mask
    return dropout(scores.softmax(-1, dtype=torch.float32).to(value.dtype), attention.dropout) @ value
