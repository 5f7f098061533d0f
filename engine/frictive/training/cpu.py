"""Two things that make training on a CPU faster and change no result beyond rounding."""

import ctypes
import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from frictive_kernels.backend import ONEDNN, product

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune(model: nn.Module) -> None:
    if not torch.cuda.is_available():
        keep_freed_memory()
        use_onednn(model)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which must then zero it page by page for the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def use_onednn(model: nn.Module) -> None:
    """Gives fp32 linear layers the fused head's matrix product."""
    for module in model.modules():
        if ONEDNN and type(module) is nn.Linear and module.weight.dtype == torch.float32:
            module.forward = partial(_forward, module)  # type: ignore[method-assign]


def _forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs = _Product.apply(inputs.reshape(-1, inputs.shape[-1]), layer.weight).unflatten(0, inputs.shape[:-1])
    return outputs if layer.bias is None else outputs + layer.bias


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        inputs, weight = ctx.saved_tensors
        grad_inputs = product(grad, weight) if ctx.needs_input_grad[0] else None
        return grad_inputs, product(grad.T, inputs) if ctx.needs_input_grad[1] else None
