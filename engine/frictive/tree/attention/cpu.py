"""Tree attention in fp32 on a CPU, by the kernel in csrc/attention.cpp. It keeps no copy of keys or values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frictive.tree import _native
from frictive.tree.attention.metadata import Attention, TreeAttentionMetadata
from frictive.tree.attention.sinks import WithSinks
from frictive_kernels.backend import AVX512, operator

USABLE = AVX512 and _native.BUILT_FOR_AVX512
MAX_GRADIENT_COPIES = 8  # of the keys' and values' gradients, which let more threads work than there are heads


def suits(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> bool:
    """The kernel trusts these shapes."""
    num_queries, heads, head_dim = query.shape
    kv_heads = key.shape[1]
    one_per_node = num_queries == metadata.num_nodes and key.shape == value.shape == (num_queries, kv_heads, head_dim)
    fits = one_per_node and heads % kv_heads == 0 and not (attention.softcap or attention.dropout)
    return USABLE and fits and all(x.is_cpu and x.dtype == torch.float32 for x in (query, key, value))


def without_gather(
    query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention
) -> Tensor:
    tree = [metadata.paths, metadata.cu_seqlens_k, metadata.cu_seqlens_q]
    window = attention.window or len(query)

    def forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        return cpu_attention(*inputs, *tree, window, attention.scale)

    def backward(grad: Tensor, *heads: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return _backward(grad, list(heads), tree, window, attention.scale)

    if attention.sinks is None:
        return forward(query, key, value)[0]
    return WithSinks.apply(query, key, value, attention.sinks, forward, backward)


@operator("cpu_attention")
def cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, paths: Tensor, cu_seqlens_k: Tensor, cu_seqlens_q: Tensor,
    window: int, scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """[nodes, heads, D], twice [nodes, kv heads, D] -> [nodes, heads, D] and the log-sum-exp [nodes, heads, 1]"""
    outputs = _outputs(query)
    heads = _arrays(query, key, value, *outputs)
    tree = _arrays(paths, cu_seqlens_k, cu_seqlens_q)
    _native.attend(heads, tree, window, scale, torch.get_num_threads())
    return outputs


@operator("cpu_attention_backward")
def _backward(
    grad: Tensor, heads: list[Tensor], tree: list[Tensor], window: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    num_nodes, kv_heads, head_dim = heads[1].shape
    threads = torch.get_num_threads()
    copies = min(threads // math.gcd(threads, kv_heads), MAX_GRADIENT_COPIES)
    grad_query = grad.new_empty(grad.shape)
    grad_key_value = grad.new_zeros(2, num_nodes, copies, kv_heads, head_dim)
    gradients = _arrays(grad, grad_query, *grad_key_value.flatten(2, 3))
    _native.attend(_arrays(*heads) + gradients, _arrays(*tree), window, scale, threads)
    return grad_query, grad_key_value[0].sum(1), grad_key_value[1].sum(1)


def _outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(*query.shape[:2], 1)


def _arrays(*tensors: Tensor) -> list[np.ndarray]:
    return [(x if x.stride(-1) == 1 else x.contiguous()).detach().numpy() for x in tensors]


def _setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    query, key, value, *tree, ctx.window, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output, *tree)
    ctx.mark_non_differentiable(output[1])


def _gradients(ctx: Any, grad: Tensor, _: Tensor) -> tuple:
    *heads, paths, cu_seqlens_k, cu_seqlens_q = ctx.saved_tensors
    return *_backward(grad, heads, [paths, cu_seqlens_k, cu_seqlens_q], ctx.window, ctx.scale), *[None] * 5


cpu_attention.register_fake(_outputs)
_backward.register_fake(lambda grad, heads, *_: tuple(x.new_empty(x.shape) for x in heads[:3]))
cpu_attention.register_autograd(_gradients, setup_context=_setup_context)
