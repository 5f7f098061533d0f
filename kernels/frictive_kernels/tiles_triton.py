"""`tiles` as Triton kernels. Each reads its tile once."""

import triton
import triton.language as tl
from torch import Tensor

from frictive_kernels import tiles
from frictive_kernels.tiles import Softmax, Targets, Transform, Upstream

BLOCK = 1024
FLOOR = tl.constexpr(tiles.FLOOR)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where a Padé approximant is exact to fp32.
    square = x * x
    near = x * (945 + square * (105 + square)) / (945 + square * (420 + 15 * square))
    decay = tl.exp(-2 * tl.abs(x))
    far = (1 - decay) / (1 + decay)
    return tl.where(square < 0.36, near, tl.where(x < 0, -far, far))


@triton.jit
def _logits(
    row: tl.tensor, bias: tl.tensor, columns: tl.tensor, valid: tl.tensor, outer: float, inner: float | None
) -> tl.tensor:
    x = tl.load(row + columns, mask=valid, other=0.0)
    if bias is not None:
        x += tl.load(bias + columns, mask=valid, other=0.0)
    if inner is not None:
        x = tanh(x * inner)
    return x * outer


@triton.jit
def absorb_kernel(
    tile: tl.tensor,
    bias: tl.tensor,
    target_ids: tl.tensor,
    offsets: tl.tensor,
    row_maxes: tl.tensor,
    sum_exps: tl.tensor,
    moments: tl.tensor,
    picked: tl.tensor,
    start: int,
    width: int,
    outer: float,
    inner: float | None,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row."""
    r = tl.program_id(0).to(tl.int64)
    row = tile + r * width
    row_max = tl.load(row_maxes + r)
    sum_exp = tl.load(sum_exps + r)
    if moments is not None:
        moment = tl.load(moments + r)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        logits = tl.where(columns < width, _logits(row, bias, columns, columns < width, outer, inner), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(logits))
        drop = row_max - new_max
        weights = tl.exp(logits - new_max)
        if moments is not None:
            moment = (moment + drop * sum_exp) * tl.exp(drop) + tl.sum(weights * tl.maximum(logits - new_max, FLOOR))
        sum_exp = sum_exp * tl.exp(drop) + tl.sum(weights)
        row_max = new_max
    tl.store(row_maxes + r, row_max)
    tl.store(sum_exps + r, sum_exp)
    if moments is not None:
        tl.store(moments + r, moment)
    for target in range(tl.load(offsets + r), tl.load(offsets + r + 1)):
        column = tl.load(target_ids + target) - start
        inside = (column >= 0) & (column < width)
        tl.store(picked + target, _logits(row, bias, column, inside, outer, inner), mask=inside)


@triton.jit
def differentiate_kernel(
    tile: tl.tensor,
    bias: tl.tensor,
    target_ids: tl.tensor,
    offsets: tl.tensor,
    row_maxes: tl.tensor,
    bases: tl.tensor,
    tilts: tl.tensor,
    picked: tl.tensor,
    out: tl.tensor,
    start: int,
    width: int,
    outer: float,
    inner: float | None,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each block of a row."""
    r = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = _logits(tile + r * width, bias, columns, columns < width, outer, inner)
    shifted = tl.where(columns < width, logits - tl.load(row_maxes + r), FLOOR)
    factor = tl.load(bases + r)
    if tilts is not None:
        factor += tl.load(tilts + r) * tl.maximum(shifted, FLOOR)
    gradient = tl.exp(shifted) * factor
    if picked is not None:
        for target in range(tl.load(offsets + r), tl.load(offsets + r + 1)):
            gradient += tl.where(columns == tl.load(target_ids + target) - start, tl.load(picked + target), 0.0)
    if inner is not None:
        squashed = logits / outer
        gradient *= (1 - squashed * squashed) * inner
    tl.store(out + r * width + columns, (gradient * outer).to(out.dtype.element_ty), mask=columns < width)


def absorb(
    tile: Tensor, start: int, bias: Tensor | None, transform: Transform, targets: Targets, state: Softmax
) -> None:
    num_rows, width = tile.shape
    pointers = (
        tile,
        bias,
        targets.target_ids,
        targets.offsets,
        state.row_max,
        state.sum_exp,
        state.moment,
        state.picked,
    )
    absorb_kernel[(num_rows,)](*pointers, start, width, transform.outer, transform.inner, BLOCK)


def differentiate(
    tile: Tensor,
    start: int,
    bias: Tensor | None,
    transform: Transform,
    targets: Targets,
    row_max: Tensor,
    upstream: Upstream,
    out: Tensor,
) -> None:
    num_rows, width = tile.shape
    pointers = (
        tile,
        bias,
        targets.target_ids,
        targets.offsets,
        row_max,
        upstream.base,
        upstream.tilt,
        upstream.picked,
        out,
    )
    differentiate_kernel[(num_rows, triton.cdiv(width, BLOCK))](
        *pointers, start, width, transform.outer, transform.inner, BLOCK
    )
