"""Linear layers that read one input, each with or without a LoRA adapter, as nothing but matrix products.

    output = input @ weight.T + bias + scale · (input @ A.T) @ B.T

The scale and every sum are folded into a product, forward and backward, so no pass over a wide tensor is spent on
them. The layers' A matrices are stacked, so the adapters read the input once between them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from frictive_kernels.backend import accumulate_matmul, matmul


class Projection(NamedTuple):
    weight: Tensor | Callable[[], Tensor]  # [out, in]. A function gives a frozen one anew for each product
    bias: Tensor | None = None  # [out]
    lora_a: Tensor | None = None  # [rank, in]
    lora_b: Tensor | None = None  # [out, rank]
    scale: float = 1.0


def project(inputs: Tensor, projections: list[Projection]) -> list[Tensor]:
    """[..., in] -> [..., out] for each projection. All the tensors have one dtype."""
    fields = [field for projection in projections for field in projection]
    outputs = _Project.apply(inputs.reshape(-1, inputs.shape[-1]), *fields)
    return [output.unflatten(0, inputs.shape[:-1]) for output in outputs]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *fields: Any) -> tuple[Tensor, ...]:
        projections = _regroup(fields)
        stacked_a = _stack_a(projections)
        low_rank = None if stacked_a is None else matmul(inputs, stacked_a.T)  # [N, all ranks]
        outputs = []
        for projection, own_low_rank in zip(projections, _by_adapter(low_rank, projections, dim=1), strict=True):
            if projection.lora_b is None:
                outputs.append(matmul(inputs, _weight(projection).T, bias=projection.bias))
            else:  # the large product comes second, as it can read what it adds to while it computes
                update = matmul(own_low_rank, projection.lora_b.T, projection.scale, projection.bias)
                outputs.append(accumulate_matmul(update, inputs, _weight(projection).T))

        # Parameters are saved themselves, never views or copies of them, so that ZeRO-3 can free and gather them.
        tensors = [field if isinstance(field, Tensor) else None for field in fields]
        ctx.save_for_backward(inputs if any(ctx.needs_input_grad[1:]) else None, low_rank, *tensors)
        ctx.constants = [None if isinstance(field, Tensor) else field for field in fields]
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low_rank, *tensors = ctx.saved_tensors
        fields = zip(tensors, ctx.constants, strict=True)
        projections = _regroup([constant if tensor is None else tensor for tensor, constant in fields])
        needs = _regroup(ctx.needs_input_grad[1:])
        pairs = list(zip(projections, grad_outputs, strict=True))

        grad_inputs = grad_stacked_a = None
        if low_rank is not None:
            grad_low_rank = _concatenate(
                [matmul(grad, layer.lora_b, layer.scale) for layer, grad in pairs if layer.lora_b is not None], dim=1
            )
            if any(need.lora_a for need in needs):
                grad_stacked_a = matmul(grad_low_rank.T, inputs)
            if ctx.needs_input_grad[0]:
                grad_inputs = matmul(grad_low_rank, _stack_a(projections))
        if ctx.needs_input_grad[0]:
            for projection, grad in pairs:
                grad_inputs = accumulate_matmul(grad_inputs, grad, _weight(projection))

        low_ranks = _by_adapter(low_rank, projections, dim=1)
        grads_a = _by_adapter(grad_stacked_a, projections, dim=0)
        gradients = [grad_inputs]
        for (projection, grad), need, own_low_rank, grad_a in zip(pairs, needs, low_ranks, grads_a, strict=True):
            grad_weight = matmul(grad.T, inputs) if need.weight else None
            grad_bias = grad.sum(0) if need.bias else None
            grad_b = matmul(grad.T, own_low_rank, projection.scale) if need.lora_b else None
            gradients += [grad_weight, grad_bias, grad_a if need.lora_a else None, grad_b, None]
        return tuple(gradients)


def _weight(projection: Projection) -> Tensor:
    return projection.weight if isinstance(projection.weight, Tensor) else projection.weight()


def _regroup(fields: Sequence) -> list[Projection]:
    """An autograd function takes its arguments flat."""
    size = len(Projection._fields)
    return [Projection(*fields[start : start + size]) for start in range(0, len(fields), size)]


def _stack_a(projections: list[Projection]) -> Any:
    """[all ranks, in], or None where there is no adapter."""
    matrices = [projection.lora_a for projection in projections if projection.lora_a is not None]
    return _concatenate(matrices, dim=0) if matrices else None


def _concatenate(tensors: list[Tensor], dim: int) -> Tensor:
    return torch.cat(tensors, dim) if len(tensors) > 1 else tensors[0]


def _by_adapter(stacked: Tensor | None, projections: list[Projection], dim: int) -> Any:
    """Each projection's part of a tensor that has all their ranks along `dim`."""
    if stacked is None:
        return [None] * len(projections)
    return stacked.split([0 if layer.lora_a is None else len(layer.lora_a) for layer in projections], dim)
