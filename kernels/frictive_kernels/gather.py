"""Copying keys and values along the tree's paths. The way back adds in fp32 and in a fixed order, without atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from frictive_kernels.backend import operator, uses_triton

BLOCK = 512


@triton.jit
def gather_rows_kernel(source: tl.tensor, index: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr) -> None:
    """One program for each block of an output row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + tl.load(index + row) * width + columns, mask=columns < width)
    tl.store(out + row * width + columns, values, mask=columns < width)


@triton.jit
def sum_rows_kernel(
    source: tl.tensor, order: tl.tensor, offsets: tl.tensor, out: tl.tensor, width: int, BLOCK: tl.constexpr
) -> None:
    """One program for each block of an output row, which adds up the rows order[offsets[row] : offsets[row + 1]]."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for place in range(tl.load(offsets + row), tl.load(offsets + row + 1)):
        total += tl.load(source + tl.load(order + place) * width + columns, mask=columns < width).to(tl.float32)
    tl.store(out + row * width + columns, total.to(out.dtype.element_ty), mask=columns < width)


@operator("gather_rows")
def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    """source[index]. [N, D], int64 [P] -> [P, D]"""
    if not uses_triton(source):
        return source.index_select(0, index)
    out = source.new_empty(len(index), source.shape[1])
    gather_rows_kernel[_grid(out)](source.contiguous(), index.contiguous(), out, out.shape[1], BLOCK)
    return out


@operator("sum_rows")
def sum_rows(source: Tensor, index: Tensor, count: int) -> Tensor:
    """The transpose of `gather_rows`: row n is the sum of the rows whose index is n. [P, D], [P] -> [count, D]"""
    if not uses_triton(source):
        total = source.new_zeros(count, source.shape[1], dtype=torch.float32)
        return total.index_add_(0, index, source.float()).to(source.dtype)
    ascending, order = index.sort(stable=True)
    offsets = torch.searchsorted(ascending, torch.arange(count + 1, device=index.device))
    out = source.new_empty(count, source.shape[1])
    sum_rows_kernel[_grid(out)](source.contiguous(), order, offsets, out, out.shape[1], BLOCK)
    return out


def _grid(out: Tensor) -> tuple[int, int]:
    return len(out), triton.cdiv(out.shape[1], BLOCK)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.count = inputs[0].shape[0]


gather_rows.register_fake(lambda source, index: source.new_empty(index.shape[0], source.shape[1]))
sum_rows.register_fake(lambda source, index, count: source.new_empty(count, source.shape[1]))
gather_rows.register_autograd(
    lambda ctx, grad: (sum_rows(grad, *ctx.saved_tensors, ctx.count), None), setup_context=_remember
)
