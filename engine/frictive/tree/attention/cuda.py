"""CUDA's fused kernels. Each takes all segments in one variable-length call, with keys and values along the paths.

Their causal masks are aligned to the bottom right, as segments need.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from transformers.utils import is_flash_attn_2_available

from frictive.tree.attention.metadata import Attention, TreeAttentionMetadata
from frictive.tree.attention.private_names import efficient_attention, flash_backward
from frictive.tree.attention.sinks import WithSinks

FLASH_ATTN = is_flash_attn_2_available()  # version 4 has the same package name, and other functions
# torch 2.11 takes grouped heads without being told.
torch_varlen: Any = (
    partial(varlen_attn, enable_gqa=True) if "enable_gqa" in inspect.signature(varlen_attn).parameters else varlen_attn
)


def suits_flash(query: Tensor, value: Tensor, attention: Attention) -> bool:
    return (
        _suits_fused(query, value)
        and query.dtype != torch.float32
        and query.shape[-1] == value.shape[-1] <= 256
        and (_uses_flash_attn(attention) or not (attention.softcap or attention.dropout))
    )


def flash(query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention) -> Tensor:
    window_size = (-1 if attention.window is None else attention.window - 1, 0)
    if _uses_flash_attn(attention):
        from flash_attn import flash_attn_varlen_func

        return flash_attn_varlen_func(
            *(query, key, value, *metadata.varlen_arguments),
            attention.dropout,
            softmax_scale=attention.scale,
            causal=True,
            window_size=window_size,
            softcap=attention.softcap or 0.0,
        )
    varlen = partial(torch_varlen, scale=attention.scale, window_size=window_size)
    if attention.sinks is None:
        return varlen(query, key, value, *metadata.varlen_arguments)

    def forward(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        output, logsumexp = varlen(*inputs, *metadata.varlen_arguments, return_aux=AuxRequest(lse=True))
        return output, logsumexp.T[..., None]

    def backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor) -> tuple:
        by_head = logsumexp[..., 0].T.contiguous()
        return flash_backward(grad, query, key, value, output, by_head, metadata, attention.scale, window_size)

    return WithSinks.apply(query, key, value, attention.sinks, forward, backward)


def suits_memory_efficient(query: Tensor, value: Tensor, attention: Attention) -> bool:
    """The kernel has an option for a window, but its backward pass aligns that to the top left."""
    is_plain = attention.sinks is None and not (attention.window or attention.softcap or attention.dropout)
    return is_plain and _suits_fused(query, value)


def memory_efficient(
    query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention
) -> Tensor:
    """Slower than flash attention, but it takes fp32 and heads of any width. It has no grouped heads."""
    group = query.shape[1] // key.shape[1]
    key, value = (x[:, :, None].expand(-1, -1, group, -1).flatten(1, 2) for x in (key, value))
    return efficient_attention(query, key, value, metadata, attention.scale)


def _suits_fused(query: Tensor, value: Tensor) -> bool:
    is_aligned = query.shape[-1] % 8 == value.shape[-1] % 8 == 0
    return query.is_cuda and is_aligned and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _uses_flash_attn(attention: Attention) -> bool:
    """Sinks need the backward pass by itself, so they go to torch's build of the same kernel."""
    return FLASH_ATTN and attention.sinks is None
