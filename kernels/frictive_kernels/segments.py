"""From tokens to sequences, and back."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from frictive_kernels.backend import operator, uses_triton
from frictive_kernels.gather import gather_rows

BLOCK = 256


@triton.jit
def segment_sums_kernel(
    values: tl.tensor, reference: tl.tensor, offsets: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """One program a segment."""
    segment = tl.program_id(0)
    end = tl.load(offsets + segment + 1)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(tl.load(offsets + segment), end, BLOCK):
        indices = first + tl.arange(0, BLOCK)
        value = tl.load(values + indices, mask=indices < end, other=0.0)
        if reference is not None:
            value -= tl.load(reference + indices, mask=indices < end, other=0.0)
        total += value
    tl.store(out + segment, tl.sum(total))


def segment_sums(values: Tensor, offsets: Tensor, reference: Tensor | None = None) -> Tensor:
    """Σ (values - reference) over each offsets[s] up to offsets[s + 1]. fp32 [M], [S + 1], [M] -> [S]

    Subtracting token by token keeps the digits that the difference of two long sums would lose.
    The reference is a constant. The offsets run from 0 to M.
    """
    return _segment_sums(values, offsets, None if reference is None else reference.detach())


def to_tokens(values: Tensor, offsets: Tensor, size: int) -> Tensor:
    """Each segment's value at each of its tokens. [S], [S + 1] -> [size]"""
    segments = torch.bucketize(torch.arange(size, device=values.device), offsets[1:], right=True)
    return gather_rows(values[:, None], segments)[:, 0]


@operator("segment_sums")
def _segment_sums(values: Tensor, offsets: Tensor, reference: Tensor | None) -> Tensor:
    out = values.new_zeros(len(offsets) - 1)
    if not len(values):
        return out
    if uses_triton(values):
        reference = None if reference is None else reference.contiguous()
        segment_sums_kernel[(len(out),)](values.contiguous(), reference, offsets.contiguous(), out, BLOCK)
        return out
    terms = values if reference is None else values - reference
    return torch.segment_reduce(terms.double(), "sum", offsets=offsets).float()


def _setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.size = inputs[0].shape[0]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    (offsets,) = ctx.saved_tensors
    return to_tokens(grad, offsets, ctx.size), None, None


_segment_sums.register_fake(lambda values, offsets, reference: values.new_empty(offsets.shape[0] - 1))
_segment_sums.register_autograd(_gradients, setup_context=_setup_context)
