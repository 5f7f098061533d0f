"""Picks the kernel for a layer's attention, and gathers keys and values along the paths for those that need it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from frictive.tree.attention import cpu, cuda, dense
from frictive.tree.attention.metadata import Attention, TreeAttentionMetadata

# Gathered keys and values may be this many times the queries' size, a fraction of what a layer keeps anyway. Past it
# they are gathered part by part, and again for the backward pass, so memory does not grow with branches × prefix.
KEPT_GATHER = {"flash": 3, "memory_efficient": 3, "by_segment": 6}  # a fused kernel costs little to repeat


def attend(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> Tensor:
    """[nodes, heads, D], [nodes, kv heads, D], [nodes, kv heads, Dv] -> [nodes, heads, Dv]"""
    if torch.is_autocast_enabled(query.device.type):  # norms and RoPE leave queries and keys in fp32
        query, key, value = (x.to(torch.get_autocast_dtype(query.device.type)) for x in (query, key, value))
    if (missing := key.shape[-1] - value.shape[-1]) > 0:  # the fastest kernels take one size for keys and values
        return attend(query, key, pad(value, (0, missing)), metadata, attention)[..., :-missing]
    metadata = metadata.visible_to(attention)
    if cpu.suits(query, key, value, metadata, attention):
        return cpu.without_gather(query, key, value, metadata, attention)
    if cuda.suits_flash(query, value, attention):
        return _along_paths(cuda.flash, query, key, value, metadata, attention)
    if cuda.suits_memory_efficient(query, value, attention):
        return _along_paths(cuda.memory_efficient, query, key, value, metadata, attention)
    return _along_paths(dense.by_segment, query, key, value, metadata, attention)


def _along_paths(
    kernel: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata,
    attention: Attention,
) -> Tensor:  # fmt: skip
    def attend_part(part: TreeAttentionMetadata, queries: Tensor, *pair: Tensor) -> Tensor:
        keys, values = (part.along_paths(x.flatten(1)).unflatten(1, x.shape[1:]) for x in pair)
        return kernel(queries, keys, values, part, attention)

    # That kernel needs keys and values for each query head, and its backward pass pads each segment's queries.
    is_memory_efficient = kernel is cuda.memory_efficient
    heads = query.shape[1] if is_memory_efficient else key.shape[1]
    max_keys = KEPT_GATHER[kernel.__name__] * query.numel() // (heads * (key.shape[-1] + value.shape[-1]))
    parts = metadata.parts(max_keys, pad_queries=is_memory_efficient)
    if len(parts) == 1:
        return attend_part(metadata, query, key, value)
    part_queries = query.split([sum(part.query_lengths) for part in parts])
    checkpointed = partial(checkpoint, attend_part, use_reentrant=False, preserve_rng_state=attention.dropout > 0)
    return torch.cat(
        [checkpointed(part, queries, key, value) for part, queries in zip(parts, part_queries, strict=True)]
    )
