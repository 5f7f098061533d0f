"""Attention sinks, for any kernel that returns the log-sum-exp of its scores.

A sink adds a term to the softmax's sum, which scales the output down. Kernels ignore the gradient of their log-sum-exp,
so doing that through autograd would give wrong gradients. But a kernel's backward pass rebuilds the softmax from the
output and log-sum-exp that it is handed, and is exact when both include the sink.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# (query, key, value) -> the output [nodes, heads, D] and the log-sum-exp, fp32 [nodes, heads, 1]
Forward = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
# (the output's gradient, query, key, value, output, log-sum-exp) -> the gradients of query, key and value
Backward = Callable[..., tuple[Tensor, Tensor, Tensor]]


class WithSinks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, forward: Forward, backward: Backward
    ) -> Tensor:
        output, logsumexp = forward(query, key, value)
        with_sinks = torch.logaddexp(logsumexp, sinks[:, None])
        output *= (logsumexp - with_sinks).exp()
        ctx.save_for_backward(query, key, value, output, with_sinks, sinks)
        ctx.kernel_backward = backward
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, logsumexp, sinks = ctx.saved_tensors
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            sink_weights = (sinks - logsumexp[..., 0]).exp()
            grad_sinks = -(sink_weights * (grad * output).sum(-1, dtype=torch.float32)).sum(0)
        return *ctx.kernel_backward(grad, query, key, value, output, logsumexp), grad_sinks, None, None
