"""Puts tree attention into an unchanged `transformers` model, for the length of a call."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from frictive.tree.attention import Attention

NAME = "frictive_tree"
# Where `transformers` and torch's checkpoint wrapper keep the function that checkpoints a layer.
CHECKPOINTERS = ("_gradient_checkpointing_func", "checkpoint_fn")
# What models pass along to attention without its changing the result. The mask alone decides the window.
IGNORED = {
    "position_ids",
    "cache_position",
    "use_cache",
    "sliding_window",
    "is_causal",
    "return_dict",
    "logits_to_keep",
}
# Scoring changes a model for the length of a call, and models may share a config, so threads take turns.
CHANGING_A_MODEL = threading.RLock()


class CannotShare(Exception):
    """The model asks for something that the tree cannot give."""


class _MaskWasRead(CannotShare, AttributeError):
    """It is an AttributeError too, so that `hasattr` works on the stand-in."""


@dataclass(frozen=True)
class Causal:
    """Stands in for a mask. The model routes it to each layer, which is how a layer's window reaches us.

    A model that uses it as a tensor cannot share.
    """

    window: int | None

    def __getattr__(self, name: str) -> NoReturn:
        raise _MaskWasRead(f"it reads `{name}` of its attention mask")

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise CannotShare("it computes with its attention mask")

    def __getitem__(self, index: Any) -> "Causal":
        """Gemma 4 slices its masks even when it keeps all of them."""
        parts = index if isinstance(index, tuple) else (index,)
        keeps_all = all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts)
        return self if keeps_all else self._refuse()

    __invert__ = __add__ = __radd__ = __mul__ = __rmul__ = __rsub__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[var-annotated,arg-type]


def _mask(*, mask_function: Callable, local_size: int | None = None, **_: Any) -> Causal:
    # Chunked and bidirectional masks come through here too, so see what this one allows.
    keys, zero = torch.arange((local_size or 0) + 4), torch.zeros(1, dtype=torch.long)
    query = keys[-2:-1]
    allowed = mask_function(zero, zero, query, keys)
    if not torch.equal(allowed, (keys <= query) & (query - keys < (local_size or len(keys)))):
        raise CannotShare("its attention mask is not causal with a plain window")
    return Causal(local_size)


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
    **options: Any,
) -> tuple[Tensor, None]:
    if attend is None or not isinstance(attention_mask, Causal):
        raise CannotShare("it builds its own attention mask")
    for name, option in options.items():
        if option is not None and name not in IGNORED and not name.startswith("output_"):
            raise CannotShare(f"its attention takes `{name}`")
    attention = Attention(scaling or query.shape[-1] ** -0.5, attention_mask.window, softcap, dropout)
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return attend(query, key, value, attention=attention)[None], None


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    """Sets an instance attribute, then leaves the instance as it was."""
    attributes, absent = vars(owner), object()
    before, attributes[name] = attributes.get(name, absent), value
    try:
        yield
    finally:
        if before is absent:
            del attributes[name]
        else:
            attributes[name] = before


@contextmanager
def tree_attention(model: Any) -> Iterator[None]:
    """Within this, the model takes its attention function as the keyword `attend`.

    A layer checkpointed within it is on the tree again when the backward pass recomputes it, however much later.
    """

    @contextmanager
    def selected() -> Iterator[None]:
        with CHANGING_A_MODEL, replaced(model.config.get_text_config(), "_attn_implementation_internal", NAME):
            yield

    def checkpoint_on_tree(checkpointer: Callable, layer: Callable, *args: Any, **kwargs: Any) -> Any:
        return checkpointer(selected()(layer), *args, **kwargs)

    with selected(), ExitStack() as stack:
        for module in _blocks(model):
            for name in CHECKPOINTERS:
                if name in vars(module):
                    stack.enter_context(replaced(module, name, partial(checkpoint_on_tree, vars(module)[name])))
        yield


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Its modules, without what is inside LoRA's layers: those are most of them, and this runs for each micro-batch."""
    yield module
    if "base_layer" not in module._modules:
        for child in module.children():
            yield from _blocks(child)
