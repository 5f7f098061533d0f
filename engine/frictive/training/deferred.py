"""Weights that stay on disk until they are read, one at a time.

`transformers` builds a model from these as from any tensors, renaming and fusing as the architecture needs. So a
model of any size takes no memory until each rank reads its own slice of each weight.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """An operation on one gives another. `read()` carries them all out, except casts, which are the reader's."""

    read: Callable[[], Tensor]

    @staticmethod
    def __new__(cls, like: Tensor, read: Callable[[], Tensor]) -> "Deferred":
        tensor = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
        )
        tensor.read = read
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def carry_out() -> Any:
            return function(*tree_map_only(cls, read, args), **kwargs)

        if function is torch.ops.aten._to_copy.default:
            return cls(_meta(args[0]).to(kwargs.get("dtype") or args[0].dtype), args[0].read)
        if function._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(f"{function} changes a weight that is still on disk")
        if function._schema.is_mutable or "Tensor" not in str(function._schema.returns[0].type):
            return carry_out()
        like = function(*tree_map_only(Tensor, _meta, args), **kwargs)
        if isinstance(like, Tensor):
            return cls(like, carry_out)
        return [cls(one, partial(lambda index: carry_out()[index], index)) for index, one in enumerate(like)]


def read(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, Deferred) else tensor.detach()


def state_dict(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            tensors |= {name: Deferred(file.get_tensor(name), partial(_mapped, path, name)) for name in file.keys()}  # noqa: SIM118
    return tensors


def _mapped(path: Path, name: str) -> Tensor:
    """A view of the file, so only the pages that are touched count, and only until it is dropped."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
