"""One linear layer for each of E experts, on tokens that are sorted by expert, with or without a LoRA adapter.

    output = input @ W[e] + scale · (input @ A[e]) @ B[e], where e is the token's expert

PEFT forms W + scale · A @ B instead. That is a second copy of every expert to keep for the backward pass, and a
gradient as large as the experts themselves.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

ALIGNMENT = 16  # bytes, of each row of a matrix that `grouped_mm` is given


class ExpertAdapter(NamedTuple):
    lora_a: Tensor  # [E, rank, in]
    lora_b: Tensor  # [E, rank, out]
    scale: float


def project_by_expert(
    inputs: Tensor, weight: Tensor, ends: Tensor, adapter: ExpertAdapter | None = None, *, is_transposed: bool
) -> Tensor:
    """[N, in] -> [N, out]. `ends` is int32 [E]: where each expert's tokens end.

    The weight is [E, in, out] if it `is_transposed`, and otherwise [E, out, in].
    """
    outputs = _ProjectByExpert.apply(inputs, weight, ends, is_transposed)
    if adapter is None:
        return outputs
    lora_a, lora_b, scale = adapter
    if extra_ranks := -lora_a.shape[1] % (ALIGNMENT // lora_a.element_size()):
        lora_a = pad(lora_a, (0, 0, 0, extra_ranks))
        lora_b = pad(lora_b, (0, 0, 0, extra_ranks))
    low_rank = grouped_mm(inputs, lora_a.contiguous().mT, offs=ends)
    return outputs.add_(grouped_mm(scale * low_rank, lora_b.contiguous(), offs=ends))


class _ProjectByExpert(torch.autograd.Function):
    """Saves the weight itself. Autograd would save a transposed view, which ZeRO-3 cannot free."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, ends: Tensor, is_transposed: bool) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight, ends)
        ctx.is_transposed = is_transposed
        return grouped_mm(inputs, weight if is_transposed else weight.mT, offs=ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, ends = ctx.saved_tensors
        grad = grad.contiguous()
        grad_inputs = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grouped_mm(grad, weight.mT if ctx.is_transposed else weight, offs=ends)
        if ctx.needs_input_grad[1]:
            left, right = (inputs, grad) if ctx.is_transposed else (grad, inputs)
            grad_weight = grouped_mm(left.T, right, offs=ends)
        return grad_inputs, grad_weight, None, None
