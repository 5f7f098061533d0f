"""Attention under an explicit mask, on any device and with any options."""

import torch
from torch import Tensor
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from frictive.tree.attention.metadata import Attention, TreeAttentionMetadata

QUERY_BLOCK = 256


def by_segment(
    query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention
) -> Tensor:
    """Dense attention, one segment at a time: for whatever no fused kernel takes."""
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
    if attention.softcap or attention.sinks is not None:
        # This is computed again for the backward pass, or every score would be kept.
        has_dropout = attention.dropout > 0
        output = checkpoint(
            _from_scores, query, key, value, mask, attention, use_reentrant=False, preserve_rng_state=has_dropout
        )
    else:
        output = scaled_dot_product_attention(query, key, value, mask, attention.dropout, scale=attention.scale)
    return output.transpose(0, 1).flatten(0, 1)[None]


def _from_scores(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, attention: Attention) -> Tensor:
    """[group, kv heads, queries, D], twice [group, kv heads, keys, D] -> [group, kv heads, queries, D]"""
    scores = query @ key.mT * attention.scale
    if attention.softcap:
        scores = torch.tanh(scores / attention.softcap) * attention.softcap
    scores = (scores + mask).float()
    weights = scores.softmax(-1)
    if attention.sinks is not None:
        sinks = attention.sinks.view(key.shape[1], -1).T[..., None, None]
        weights = weights * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks)
    return dropout(weights.to(value.dtype), attention.dropout) @ value
