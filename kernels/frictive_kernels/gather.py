"""Copying keys and values along the tree's paths. The way back adds in fp32 and in a fixed order, without atomics."""

from dataclasses import dataclass
from functools import cached_property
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
    for position in range(tl.load(offsets + row), tl.load(offsets + row + 1)):
        total += tl.load(source + tl.load(order + position) * width + columns, mask=columns < width).to(tl.float32)
    tl.store(out + row * width + columns, total.to(out.dtype.element_ty), mask=columns < width)


@dataclass(frozen=True)
class RowGather:
    """source -> source[index], with a gradient. [num_rows, D] -> [P, D]

    Every layer gathers by the same index, so what the backward pass needs of it is worked out once.
    """

    index: Tensor  # int64 [P]
    num_rows: int

    def __call__(self, source: Tensor) -> Tensor:
        return _Gather.apply(source, self)

    def gather(self, source: Tensor) -> Tensor:
        if not uses_triton(source):
            return source.index_select(0, self.index)
        out = source.new_empty(len(self.index), source.shape[1])
        with torch.cuda.device_of(source):
            gather_rows_kernel[_grid(out)](source.contiguous(), self.index.contiguous(), out, out.shape[1], BLOCK)
        return out

    def sum(self, rows: Tensor) -> Tensor:
        """The transpose: row n is the sum of the rows whose index is n. [P, D] -> [num_rows, D]"""
        if not uses_triton(rows):
            total = rows.new_zeros(self.num_rows, rows.shape[1], dtype=torch.float32)
            return total.index_add_(0, self.index, rows.float()).to(rows.dtype)
        out = rows.new_empty(self.num_rows, rows.shape[1])
        with torch.cuda.device_of(rows):
            sum_rows_kernel[_grid(out)](rows.contiguous(), *self._inverse, out, out.shape[1], BLOCK)
        return out

    @cached_property
    def _inverse(self) -> tuple[Tensor, Tensor]:
        """The positions in `index`, sorted by the row that they name, and where each row's begin."""
        ascending, order = self.index.sort(stable=True)
        return order, torch.searchsorted(ascending, torch.arange(self.num_rows + 1, device=self.index.device))


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, row_gather: RowGather) -> Tensor:
        ctx.row_gather = row_gather
        return row_gather.gather(source)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.row_gather.sum(grad), None


@operator("gather_rows")
def gather_rows(source: Tensor, index: Tensor) -> Tensor:
    """`RowGather` as an operator, for code that may be compiled."""
    return RowGather(index, len(source)).gather(source)


@operator("sum_rows")
def sum_rows(source: Tensor, index: Tensor, num_rows: int) -> Tensor:
    """`RowGather.sum` as an operator."""
    return RowGather(index, num_rows).sum(source)


def _grid(out: Tensor) -> tuple[int, int]:
    return len(out), triton.cdiv(out.shape[1], BLOCK)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.num_rows = inputs[0].shape[0]


gather_rows.register_fake(lambda source, index: source.new_empty(index.shape[0], source.shape[1]))
sum_rows.register_fake(lambda source, index, num_rows: source.new_empty(num_rows, source.shape[1]))
gather_rows.register_autograd(
    lambda ctx, grad: (sum_rows(grad, *ctx.saved_tensors, ctx.num_rows), None), setup_context=_setup_context
)
