"""The fused head: log-probabilities of target tokens, and their gradients, one tile of the vocabulary at a time.

Tiling the vocabulary lets each slice of the weight's gradient come from a single matmul, so it accumulates in fp32
with no fp32 copy of the weight. What the forward pass saves sets the number of matmuls in all:

    2   frozen head: each row's softmax · weight, which the backward pass only scales
    3   the logits, when they fit in `max_memory`
    4   nothing; the backward pass computes the logits again
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from frictive_kernels import tiles, tiles_triton
from frictive_kernels.backend import add_matmul_fp32, matmul_fp32, operator, uses_triton
from frictive_kernels.gather import sum_rows
from frictive_kernels.segments import segment_sums
from frictive_kernels.tiles import Softmax, Targets, Transform, Upstream

MAX_MEMORY = 512 * 2**20
TILE_BYTES = {"cpu": 8 * 2**20, "cuda": 128 * 2**20}  # fits the last cache; fills the device


def head_logprobs(
    hidden: Tensor,
    weight: Tensor,
    target_ids: Tensor,
    hidden_index: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    max_memory: int = MAX_MEMORY,
) -> tuple[Tensor, Tensor]:
    """log p(target_ids[m] | hidden[hidden_index[m]]) [M], and each row's entropy [R] (zeros unless asked for), in fp32.

    logits = cap(scale · (hidden @ weight.T + bias)) / temperature. `hidden_index` ascends and may repeat.
    The matmuls take hidden's type. The arguments are trusted, and the host never waits for the device.
    """
    if torch.is_autocast_enabled(hidden.device.type):  # the weight is cast tile by tile, never as a whole
        hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
    outer, inner = (softcap / temperature, scale / softcap) if softcap else (scale / temperature, None)
    if not torch.is_grad_enabled():
        save = "nothing"
    elif weight.requires_grad or (bias is not None and bias.requires_grad):
        save = "logits"
    else:
        save = "direction" if hidden.requires_grad else "nothing"
    logprobs, entropies, *_ = _forward(
        hidden, weight, bias, target_ids, hidden_index, outer, inner, entropy, save, max_memory
    )
    return logprobs, entropies


class _Sweep:
    """One walk over the vocabulary."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target_ids: Tensor,
        hidden_index: Tensor,
        transform: Transform,
    ) -> None:
        self.kernels = tiles_triton if uses_triton(hidden) else tiles
        # A CPU has no matmul from 16 bits into 32, so it works in fp32 throughout.
        self.hidden = hidden.contiguous() if uses_triton(hidden) else hidden.float().contiguous()
        self.dtype = hidden.dtype
        self.weight = weight
        self.transform = transform
        self.bias = None if bias is None else bias.float().contiguous()
        offsets = torch.searchsorted(hidden_index, torch.arange(len(hidden) + 1, device=hidden_index.device))
        self.targets = Targets(target_ids.contiguous(), hidden_index, offsets)

    def __iter__(self) -> Iterator[tuple[slice, Tensor]]:
        """Each tile's slice of the vocabulary, and that slice of the weight."""
        num_rows, hidden_size = self.hidden.shape
        budget = TILE_BYTES["cuda" if self.hidden.is_cuda else "cpu"] // 4
        width = max(1024, budget // max(num_rows, hidden_size) // 256 * 256)
        for start in range(0, len(self.weight) if num_rows else 0, width):
            span = slice(start, min(start + width, len(self.weight)))
            yield span, self.weight[span].to(self.dtype).to(self.hidden.dtype)

    def stored(self, saved: Tensor, span: slice) -> Tensor:
        """The tile's part of the saved logits."""
        num_rows = len(self.hidden)
        return saved[num_rows * span.start : num_rows * span.stop].view(num_rows, -1)

    def absorb(self, tile: Tensor, span: slice, state: Softmax) -> None:
        self.kernels.absorb(tile, span.start, self._bias(span), self.transform, self.targets, state)

    def gradient(self, tile: Tensor, span: slice, row_max: Tensor, upstream: Upstream, *, in_place: bool) -> Tensor:
        """The tile's gradient, in the type that the next matmul takes."""
        out = tile if in_place and tile.dtype == self.hidden.dtype else torch.empty_like(tile, dtype=self.hidden.dtype)
        self.kernels.differentiate(
            tile, span.start, self._bias(span), self.transform, self.targets, row_max, upstream, out
        )
        return out

    def without_targets(self, tile: Tensor, span: slice) -> Tensor:
        """Their terms nearly cancel in the gradient where the model is sure, so they are added later, in fp32."""
        target_ids = self.targets.target_ids
        width = tile.shape[1]
        flat_index = self.targets.hidden_index * width + (target_ids - span.start).clamp(0, width - 1)
        outside = (target_ids < span.start) | (target_ids >= span.stop)
        return tile.view(-1).scatter_reduce_(0, flat_index, outside.to(tile.dtype), "prod").view_as(tile)

    def _bias(self, span: slice) -> Tensor | None:
        return None if self.bias is None else self.bias[span]


@operator("head")
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target_ids: Tensor,
    hidden_index: Tensor,
    outer: float,
    inner: float | None,
    entropy: bool,
    save: str,
    max_memory: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Log-probabilities, entropies, the softmax's row max and sum of exponentials, and what is saved (flat)."""
    sweep = _Sweep(hidden, weight, bias, target_ids, hidden_index, Transform(outer, inner))
    zeros = torch.zeros(len(hidden), dtype=torch.float32, device=hidden.device)
    state = Softmax(
        row_max=zeros - 1e30,
        sum_exp=zeros.clone(),
        moment=zeros.clone() if entropy else None,
        picked=zeros.new_zeros(len(target_ids)),
    )
    if save == "direction":
        saved = zeros.new_zeros(hidden.numel() + 2 * len(target_ids))
        expected, slopes, target_probs = _direction(saved, hidden)
    else:
        saved = zeros.new_empty(_logits_kept(len(hidden) * len(weight), save, max_memory))

    for span, weights in sweep:
        tile = matmul_fp32(sweep.hidden, weights.T)
        previous_max = state.row_max.clone()
        sweep.absorb(tile, span, state)
        if save == "direction":
            expected *= (previous_max - state.row_max).exp_()[:, None]
            terms = sweep.gradient(tile, span, state.row_max, Upstream(zeros + 1), in_place=True)
            add_matmul_fp32(expected, sweep.without_targets(terms, span), weights)
        elif len(saved):
            sweep.stored(saved, span).copy_(tile)

    if save == "direction":
        pairs = hidden_index * len(weight) + target_ids
        ascending = pairs.sort().values
        copies = torch.searchsorted(ascending, pairs, right=True) - torch.searchsorted(ascending, pairs)
        expected /= state.sum_exp[:, None]
        slopes += sweep.transform.slope(state.picked)
        target_probs += (state.picked - state.row_max[hidden_index]).exp() / state.sum_exp[hidden_index] / copies
    logprobs = (state.picked - state.row_max[hidden_index]) - state.sum_exp.log()[hidden_index]
    entropies = zeros if state.moment is None else state.sum_exp.log() - state.moment / state.sum_exp
    return logprobs, entropies, state.row_max, state.sum_exp, saved


def _direction(saved: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Σ p · slope · weight over the tokens that are not a row's targets [R, H]; the targets' slopes, and their p [M].

    A token that is a row's target several times has its p split among them.
    """
    slopes, target_probs = saved[hidden.numel() :].view(2, (len(saved) - hidden.numel()) // 2)
    return saved[: hidden.numel()].view(hidden.shape), slopes, target_probs


def _logits_kept(num_logits: int, save: str, max_memory: int) -> int:
    return num_logits if save == "logits" and 4 * num_logits <= max_memory else 0


@operator("head_backward")
def _backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target_ids: Tensor,
    hidden_index: Tensor,
    outer: float,
    inner: float | None,
    entropies: Tensor,
    row_max: Tensor,
    sum_exp: Tensor,
    logits: Tensor | None,
    grad_logprobs: Tensor,
    grad_entropies: Tensor | None,
    needs: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Gradients of hidden, weight and bias; empty where `needs` says no."""
    sweep = _Sweep(hidden, weight, bias, target_ids, hidden_index, Transform(outer, inner))
    grad_logprobs = grad_logprobs.contiguous()
    base = -segment_sums(grad_logprobs, sweep.targets.offsets) / sum_exp
    tilt = None
    if grad_entropies is not None:  # d entropy / d logit = -p · (log p + entropy)
        tilt = -grad_entropies / sum_exp
        base += tilt * (entropies - sum_exp.log())
    upstream = Upstream(base, tilt, grad_logprobs)

    needs_hidden, needs_weight, needs_bias = needs
    grad_hidden = row_max.new_zeros(hidden.shape if needs_hidden else 0)
    # Every tile of it is written below, unless there is no row.
    grad_weight = (weight.new_empty if len(hidden) else weight.new_zeros)(weight.shape if needs_weight else 0)
    grad_bias = row_max.new_zeros(len(weight) if needs_bias else 0)
    for span, weights in sweep:
        if logits is not None and len(logits):  # left intact, for a second backward pass
            gradient = sweep.gradient(sweep.stored(logits, span), span, row_max, upstream, in_place=False)
        else:
            gradient = sweep.gradient(matmul_fp32(sweep.hidden, weights.T), span, row_max, upstream, in_place=True)
        if needs_hidden:
            add_matmul_fp32(grad_hidden, gradient, weights)
        if needs_weight:
            grad_weight[span] = matmul_fp32(gradient.T, sweep.hidden)
        if needs_bias:
            grad_bias[span] = gradient.sum(0, dtype=torch.float32)
    return grad_hidden.to(hidden.dtype), grad_weight, grad_bias


@_forward.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, target_ids: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, save, max_memory = rest
    num_rows = hidden.shape[0]
    num_logits = num_rows * weight.shape[0]
    if save == "direction":
        saved = num_rows * hidden.shape[1] + 2 * target_ids.shape[0]
    elif isinstance(num_logits, int):
        saved = _logits_kept(num_logits, save, max_memory)
    else:
        saved = torch.library.get_ctx().new_dynamic_size()
    return tuple(
        hidden.new_empty(size, dtype=torch.float32)
        for size in (target_ids.shape[0], num_rows, num_rows, num_rows, saved)
    )


@_backward.register_fake
def _(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    needs_hidden, needs_weight, needs_bias = rest[-1]
    return (
        hidden.new_empty(hidden.shape if needs_hidden else 0),
        weight.new_empty(weight.shape if needs_weight else 0),
        weight.new_empty(weight.shape[0] if needs_bias else 0, dtype=torch.float32),
    )


def _setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
    *tensors, ctx.outer, ctx.inner, ctx.entropy, ctx.save, _ = inputs
    ctx.save_for_backward(*tensors, *output[1:])
    ctx.mark_non_differentiable(*output[2 if ctx.entropy else 1 :])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, grad_logprobs: Tensor | None, grad_entropies: Tensor | None, *_: None) -> tuple:
    hidden, weight, bias, target_ids, hidden_index, entropies, row_max, sum_exp, saved = ctx.saved_tensors
    grad_entropies = grad_entropies if ctx.entropy else None
    if grad_logprobs is None:
        grad_logprobs = row_max.new_zeros(target_ids.shape)
    if ctx.save == "direction" and grad_entropies is None:
        return _scale_directions(hidden, weight, target_ids, hidden_index, saved, grad_logprobs), *[None] * 9
    needs = list(ctx.needs_input_grad[:3])
    arguments = (hidden, weight, bias, target_ids, hidden_index, ctx.outer, ctx.inner)
    logits = saved if ctx.save == "logits" else None
    grads = _backward(*arguments, entropies, row_max, sum_exp, logits, grad_logprobs, grad_entropies, needs)
    return *(grad if needed else None for grad, needed in zip(grads, needs, strict=True)), *[None] * 7


@operator("head_scale_directions")
def _scale_directions(
    hidden: Tensor, weight: Tensor, target_ids: Tensor, hidden_index: Tensor, saved: Tensor, grad: Tensor
) -> Tensor:
    expected, slopes, target_probs = _direction(saved, hidden)
    grad_per_row = sum_rows(grad[:, None], hidden_index, len(hidden))
    factors = (grad - grad_per_row[hidden_index, 0] * target_probs) * slopes
    from_targets = sum_rows(
        weight[target_ids].to(hidden.dtype).float().mul_(factors[:, None]), hidden_index, len(hidden)
    )
    return from_targets.addcmul_(expected, grad_per_row, value=-1).to(hidden.dtype)


_scale_directions.register_fake(lambda hidden, *rest: hidden.new_empty(hidden.shape))
_forward.register_autograd(_gradients, setup_context=_setup_context)
