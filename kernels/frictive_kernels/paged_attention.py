"""Causal attention for sampling, as one Triton kernel that reads keys and values where they lie in the cache.

A sequence's path lists the cache slot of each of its tokens. Sequences may share slots, and none is copied.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from frictive_kernels.tiles_triton import tanh

LOWEST = tl.constexpr(-1e30)  # below every score, and finite so that differences of it are 0
UNLIMITED = 2**30  # as a window or a chunk
OUTPUTS_PER_TILE = 8192  # what fits in a program's registers
BYTES_PER_KEY_BLOCK = 16_384


@triton.jit
def paged_attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    paths: tl.tensor,
    tiles: tl.tensor,
    out: tl.tensor,
    scale: float,
    softcap: float | None,
    window: int,
    chunk: int,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """One program for each tile and key/value head. A row is one of the tile's tokens under one head of the group."""
    tile = tiles + 4 * tl.program_id(0)
    first_query = tl.load(tile)
    num_tokens = tl.load(tile + 1)
    path = paths + tl.load(tile + 2)
    first_position = tl.load(tile + 3)
    kv_head = tl.program_id(1)

    token = tl.arange(0, ROWS) // GROUP
    head = kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    is_row = (token < num_tokens)[:, None]
    row = ((first_query + token).to(tl.int64) * (KV_HEADS * GROUP) + head)[:, None]
    dim = tl.arange(0, WIDTH)[None, :]
    query = tl.load(queries + row * KEY_DIM + dim, mask=is_row & (dim < KEY_DIM), other=0.0)
    position = first_position + tl.minimum(token, num_tokens - 1)
    earliest = tl.maximum(position - window + 1, position // chunk * chunk)

    row_max = tl.full([ROWS], LOWEST, tl.float32)
    sum_exp = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # a sink is a key with a given score and no value
        row_max = tl.load(sinks + head).to(tl.float32)
        sum_exp += 1
    total = tl.zeros([ROWS, WIDTH], tl.float32)
    end = first_position + num_tokens
    for start in range(tl.min(earliest), end, BLOCK):
        column = start + tl.arange(0, BLOCK)
        is_key = (column < end)[:, None]
        slot = (tl.load(path + column, mask=column < end, other=0).to(tl.int64) * KV_HEADS + kv_head)[:, None]
        key = tl.load(keys + slot * KEY_DIM + dim, mask=is_key & (dim < KEY_DIM), other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if softcap is not None:
            scores = softcap * tanh(scores / softcap)
        is_seen = (column[None, :] >= earliest[:, None]) & (column[None, :] <= position[:, None])
        scores = tl.where(is_seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        decay = tl.exp(row_max - new_max)
        weights = tl.exp(scores - new_max[:, None])
        value = tl.load(values + slot * VALUE_DIM + dim, mask=is_key & (dim < VALUE_DIM), other=0.0)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
        sum_exp = sum_exp * decay + tl.sum(weights, 1)
        row_max = new_max
    result = (total / sum_exp[:, None]).to(out.dtype.element_ty)
    tl.store(out + row * VALUE_DIM + dim, result, mask=is_row & (dim < VALUE_DIM))


def block_sizes(query: Tensor, values: Tensor, *, is_decoding: bool) -> dict[str, int]:
    """The kernel's compile-time sizes. A tile may have up to ROWS // GROUP tokens."""
    _, heads, key_dim = query.shape
    _, kv_heads, value_dim = values.shape
    group = heads // kv_heads
    width = max(16, triton.next_power_of_2(max(key_dim, value_dim)))  # a matrix product needs sides of 16
    rows = 16 if is_decoding or query.dtype == torch.float32 else min(64, OUTPUTS_PER_TILE // width)
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "ROWS": max(16, rows, triton.next_power_of_2(group)),
        "BLOCK": max(16, min(64, BYTES_PER_KEY_BLOCK // (width * query.itemsize))),
        "WIDTH": width,
    }


def launch_options(sizes: dict[str, int]) -> dict[str, int]:
    """With fewer warps, wide heads would spill registers."""
    return {"num_warps": 8 if sizes["WIDTH"] >= 256 else 4, "num_stages": 2}


def paged_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    paths: Tensor,
    tiles: Tensor,
    sizes: dict[str, int],
    *,
    scale: float,
    softcap: float | None,
    window: int | None,
    chunk: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """[tokens, heads, D], [slots, kv heads, D], [slots, kv heads, Dv] -> [tokens, heads, Dv]

    `paths` holds all paths, end to end. `tiles` is int32 [tiles, 4], and each is a run of one sequence's new tokens:
    the index of its first query, its number of tokens, where its path starts, and its first token's position.
    """
    out = query.new_empty(*query.shape[:2], values.shape[2])
    tensors = (query.contiguous(), keys, values, sinks, paths, tiles, out)
    with torch.cuda.device_of(query):
        paged_attention_kernel[len(tiles), keys.shape[1]](
            *tensors, scale, softcap or None, window or UNLIMITED, chunk or UNLIMITED, **sizes, **launch_options(sizes)
        )
    return out
