"""Tree attention as a `transformers` attention implementation: its attention function and its mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from frictive.tree.attention import Attention

IMPLEMENTATION_NAME = "frictive_tree"
# What models pass along to attention without its changing the result. The mask alone decides the window.
IGNORED_OPTIONS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "sliding_window",
    "is_causal",
    "return_dict",
    "logits_to_keep",
}


class CannotShare(Exception):
    """The model asks for something that the tree cannot give."""


class _MaskWasRead(CannotShare, AttributeError):
    """It is an AttributeError too, so that `hasattr` works on a `CausalMask`."""


@dataclass(frozen=True)
class CausalMask:
    """A placeholder for the mask. The model routes it to each layer, which is how its window or chunk reaches us.

    A model that uses it as a tensor cannot share.
    """

    window: int | None = None
    chunk: int | None = None

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskWasRead(f"it reads `{name}` of its attention mask")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotShare("it computes with its attention mask")

    def __getitem__(self, index: Any) -> "CausalMask":
        """Gemma 4 slices its masks even when it keeps all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        keeps_all = all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts)
        return self if keeps_all else self._refuse()

    __invert__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[var-annotated,arg-type]


class _OtherMask(CausalMask):
    """Any other pattern. A model may build one that no layer uses, as Qwen2-MoE does with a window of 0."""


def _mask(
    *, mask_function: Callable, config: Any, device: torch.device, local_size: int | None = None, **_: Any
) -> CausalMask:
    """Every kind of mask comes through here, so this sees what it allows around the end of a window or a chunk."""
    # A chunked mask holds a tensor on the model's device. Others are tried on the host, which need not wait for it.
    has_chunks = getattr(config, "attention_chunk_size", None)
    keys = torch.arange((local_size or 0) + 5, device=device if has_chunks else "cpu")
    queries = keys[-5:-1, None]
    zero = keys[:1]  # the index of the batch and of the head
    allowed = mask_function(zero, zero, queries, keys)
    causal = keys <= queries
    size = local_size or len(keys)
    if torch.equal(allowed, causal & (queries - keys < size)):
        return CausalMask(window=local_size)
    if torch.equal(allowed, causal & (queries // size == keys // size)):
        return CausalMask(chunk=local_size)
    return _OtherMask()


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    attend: Callable[..., Tensor] | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    s_aux: Tensor | None = None,
    temperature_depths: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, CausalMask):
        raise CannotShare("it builds its own attention mask")
    if attend is None:
        raise CannotShare("its layers do not pass keyword arguments on to their attention")
    if isinstance(attention_mask, _OtherMask):
        raise CannotShare("its attention mask is not causal with a plain window or chunk")
    for name, option in options.items():
        if option is not None and name not in IGNORED_OPTIONS and not name.startswith("output_"):
            raise CannotShare(f"its attention takes `{name}`")
    if temperature_depths is not None:
        query = _with_temperature(module, query, temperature_depths)
    attention = Attention(
        scale=scaling or query.shape[-1] ** -0.5,
        window=attention_mask.window,
        softcap=softcap,
        dropout=dropout,
        chunk=attention_mask.chunk,
        sinks=None if s_aux is None else s_aux.to(torch.float32, copy=True),  # ZeRO-3 will free the parameter
    )
    rows = len(query)  # the tree is one row, and the sampler gives a recurrent model a row for each sequence
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    return attend(query, key, value, attention=attention).unflatten(0, (rows, -1)), None


def _with_temperature(module: Any, query: Tensor, depths: Tensor) -> Tensor:
    """Llama 4 scales the queries of its layers without RoPE. `query` is [B, heads, T, D], and `depths` is [B, T]."""
    if module.attn_temperature_tuning:  # `tree_attention` should have switched it off
        raise CannotShare("it scales attention by a token's position in the batch")
    if module.use_rope:
        return query
    scales = ((depths.float() + 1) / module.floor_scale).floor().log1p() * module.attn_scale + 1
    return (query * scales[:, None, :, None]).to(query.dtype)


AttentionInterface.register(IMPLEMENTATION_NAME, _attention)
AttentionMaskInterface.register(IMPLEMENTATION_NAME, _mask)
