"""Flash attention for a peer's `transformers` model through torch's own kernel, for machines without `flash-attn`.

A batch is either padding-free, or padded on the right, where a causal mask needs nothing more.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from frictive.tree.attention.cuda import torch_varlen

NAME = "torch_varlen"


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: None, *, scaling: float, **batch: Any
) -> tuple[Tensor, None]:
    """[B, heads, T, D] -> [B, T, heads, D]"""
    sequences, _, longest, _ = query.shape
    if (offsets := batch.get("cu_seq_lens_q")) is not None:
        longest = batch["max_length_q"]
    else:
        offsets = torch.arange(0, (sequences + 1) * longest, longest, dtype=torch.int32, device=query.device)
    query, key, value = (tensor.transpose(1, 2).flatten(0, 1).to(value.dtype) for tensor in (query, key, value))
    output = torch_varlen(query, key, value, offsets, offsets, longest, longest, scale=scaling, window_size=(-1, 0))
    return output.unflatten(0, (sequences, -1)), None


AttentionInterface.register(NAME, _attention)
