"""What the head does with one tile of logits, in PyTorch. `tiles_triton` holds the same two functions for CUDA.

A tile is `hidden @ weight[start : start + width].T` in fp32, before the bias and the transform. It has a row for
each of the R hidden states, and a column for each token of that slice of the vocabulary.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

FLOOR = -1e4  # exp() of it is 0; it stands in for -inf where 0 × -inf would be NaN


@dataclass(frozen=True)
class Transform:
    """logit = outer · tanh(inner · x) under a soft cap, else outer · x."""

    outer: float
    inner: float | None

    def slope(self, logits: Tensor) -> Tensor | float:
        """d logit / d x."""
        if self.inner is None:
            return self.outer
        return (logits / self.outer).square_().neg_().add_(1).mul_(self.outer * self.inner)


@dataclass(frozen=True)
class Targets:
    """The M tokens to score, ordered by hidden state. A hidden state at a fork of the tree has several."""

    target_ids: Tensor  # [M]
    hidden_index: Tensor  # [M]
    offsets: Tensor  # [R + 1]: where each hidden state's targets start


@dataclass(frozen=True)
class Softmax:
    """An online softmax over the tiles seen so far. With s = logit - row_max:"""

    row_max: Tensor  # [R]
    sum_exp: Tensor  # [R], Σ exp(s)
    moment: Tensor | None  # [R], Σ s·exp(s), for the entropy
    picked: Tensor  # [M], the targets' logits


@dataclass(frozen=True)
class Upstream:
    """The gradient of a logit is exp(s) · (base + tilt · s), plus `picked` where it is a target."""

    base: Tensor  # [R]
    tilt: Tensor | None = None  # [R]
    picked: Tensor | None = None  # [M]


def absorb(
    tile: Tensor, start: int, bias: Tensor | None, transform: Transform, targets: Targets, state: Softmax
) -> None:
    """Folds a tile into the softmax, and picks out the targets that lie in it."""
    logits = _logits(tile, bias, transform)
    inside, flat_index = _targets_in_tile(targets, start, tile.shape[1])
    state.picked[inside] = logits.view(-1)[flat_index]
    row_max = torch.maximum(state.row_max, logits.amax(1))
    drop = state.row_max - row_max
    shifted = logits - row_max[:, None]
    if state.moment is None:
        weights = shifted.exp_()
    else:
        weights = shifted.exp()
        state.moment.addcmul_(drop, state.sum_exp).mul_(drop.exp()).add_(shifted.clamp_(min=FLOOR).mul_(weights).sum(1))
    state.sum_exp.mul_(drop.exp()).add_(weights.sum(1))
    state.row_max.copy_(row_max)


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
    """Writes the tile's gradient to `out`, which may be the tile."""
    logits = _logits(tile, bias, transform)
    slope = transform.slope(logits)
    shifted = torch.sub(logits, row_max[:, None], out=out)
    factor = upstream.base[:, None]
    if upstream.tilt is not None:
        factor = shifted.clamp(min=FLOOR).mul_(upstream.tilt[:, None]).add_(factor)
    shifted.exp_().mul_(factor)
    if upstream.picked is not None:
        inside, flat_index = _targets_in_tile(targets, start, tile.shape[1])
        out.view(-1).index_add_(0, flat_index, upstream.picked[inside])
    if isinstance(slope, Tensor) or slope != 1:
        out.mul_(slope)


def _logits(tile: Tensor, bias: Tensor | None, transform: Transform) -> Tensor:
    if bias is not None:
        tile = tile + bias
    if transform.inner is not None:
        return (tile * transform.inner).tanh_().mul_(transform.outer)
    return tile if transform.outer == 1 else tile * transform.outer


def _targets_in_tile(targets: Targets, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Which targets lie in the tile, and where in the flattened tile."""
    inside = ((targets.target_ids >= start) & (targets.target_ids < start + width)).nonzero()[:, 0]
    return inside, targets.hidden_index[inside] * width + targets.target_ids[inside] - start
