"""Which implementation a tensor gets, and matrix products on either."""

import functools
from collections.abc import Callable

import torch
import triton
from torch import Tensor
from torch.library import CustomOpDef

AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# MKL leaves AVX-512 unused on AMD processors, where oneDNN's fp32 matmul is twice as fast.
ONEDNN = AVX512 and torch.backends.mkldnn.is_available()


def operator(name: str) -> Callable[[Callable], CustomOpDef]:
    """Registers a function as a torch operator, which `torch.compile` calls without tracing into it.

    It runs on its first argument's device and picks its own precision, whatever autocast says.
    """

    def register(function: Callable) -> CustomOpDef:
        @functools.wraps(function)
        def guarded(first: Tensor, *rest: object) -> object:
            with torch.cuda.device_of(first), torch.autocast(first.device.type, enabled=False):
                return function(first, *rest)

        return torch.library.custom_op(f"frictive::{name}", guarded, mutates_args=())

    return register


def uses_triton(tensor: Tensor) -> bool:
    """True on CUDA, and on any device under TRITON_INTERPRET=1."""
    return tensor.is_cuda or triton.knobs.runtime.interpret


def matmul_fp32(a: Tensor, b: Tensor) -> Tensor:
    """a @ b in fp32, with no rounding to the operands' type. [M, K], [K, N] -> [M, N]"""
    if a.is_cuda and a.dtype != torch.float32:
        return torch.mm(a, b, out_dtype=torch.float32)
    a, b = a.float(), b.float()
    if ONEDNN and a.is_cpu and a.numel() and b.numel():
        # oneDNN drops to a scalar loop on a matrix that is dense in neither order.
        return torch.ops.mkldnn._linear_pointwise(
            a, b.T if b.is_contiguous() else b.T.contiguous(), None, "none", [], ""
        )
    return a @ b


def add_matmul_fp32(out: Tensor, a: Tensor, b: Tensor) -> None:
    """out += a @ b, where `out` is fp32."""
    if a.is_cuda and a.dtype != torch.float32:
        torch.addmm(out, a, b, out_dtype=torch.float32, out=out)
    else:
        out += matmul_fp32(a, b)


def matmul(a: Tensor, b: Tensor, scale: float = 1.0, bias: Tensor | None = None) -> Tensor:
    """scale · a @ b + bias, in the operands' type and in one kernel. [M, K], [K, N], [N] -> [M, N]"""
    if _suits_onednn(a):
        result = matmul_fp32(a, b) if scale == 1 else matmul_fp32(a, b * scale)
        return result if bias is None else result.add_(bias)
    if bias is not None:
        return torch.addmm(bias, a, b, alpha=scale)
    return a @ b if scale == 1 else torch.addmm(a.new_empty(()), a, b, beta=0, alpha=scale)


def accumulate_matmul(out: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
    """out + a @ b, in the operands' type and in place of `out`, which None leaves out."""
    if out is None:
        return matmul(a, b)
    return out.add_(matmul_fp32(a, b)) if _suits_onednn(a) else out.addmm_(a, b)


def _suits_onednn(matrix: Tensor) -> bool:
    return ONEDNN and matrix.is_cpu and matrix.dtype == torch.float32
