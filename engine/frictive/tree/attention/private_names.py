"""The attention operators of torch that have no public name. If torch renames one, its call here raises an error."""

import torch
from torch import Tensor

from frictive.tree.attention.metadata import TreeAttentionMetadata

CAUSAL_FROM_BOTTOM_RIGHT = 2


def flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, logsumexp: Tensor,
    metadata: TreeAttentionMetadata, scale: float, window_size: tuple[int, int],
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The backward pass of `varlen_attn`. `logsumexp` is contiguous [heads, nodes]."""
    return torch.ops.aten._flash_attention_backward(
        *(grad, query, key, value, output, logsumexp, *metadata.varlen_arguments),
        dropout_p=0.0,
        is_causal=window_size == (-1, 0),
        rng_state=query.new_empty(2, dtype=torch.uint64),
        unused=query.new_empty(0),
        scale=scale,
        window_size_left=window_size[0],
        window_size_right=window_size[1],
    )


def efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, scale: float
) -> Tensor:
    """The variable-length form of the memory-efficient kernel of `scaled_dot_product_attention`. It has a gradient."""
    output, *_ = torch.ops.aten._efficient_attention_forward(
        *(query[None], key[None], value[None], None, *metadata.varlen_arguments),
        dropout_p=0.0,
        custom_mask_type=CAUSAL_FROM_BOTTOM_RIGHT,
        compute_log_sumexp=True,  # for the backward pass
        scale=scale,
    )
    return output.squeeze(0)
