"""Weights that stay on disk until they are read, one at a time.

`transformers` builds a model from these as from any tensors, renaming and fusing as the architecture needs. So a
model of any size takes no memory until each rank reads its own slice of each weight.
"""

import zipfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from frictive.models import private_names
from frictive.models.private_names import tree_leaves, tree_map_only

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class LazyTensor(Tensor):
    """An operation on one gives another. `read()` carries them all out, but for casts between `FLOATS`."""

    read: Callable[[], Tensor]
    stored: torch.dtype  # of the values on disk

    @staticmethod
    def __new__(cls, like: Tensor, read: Callable[[], Tensor], stored: torch.dtype | None = None) -> "LazyTensor":
        tensor = private_names.tensor_without_storage(cls, like)
        tensor.read = read
        tensor.stored = stored or like.dtype
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def carry_out() -> Any:
            return function(*tree_map_only(cls, read, args), **kwargs)

        stored = next(leaf.stored for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        if private_names.is_cast(function):
            before = args[0].dtype
            after = kwargs.get("dtype") or before
            like = _meta(args[0]).to(after)
            if before in FLOATS and after in FLOATS:  # the reader rounds once, to what it needs
                return cls(like, args[0].read, stored)
            return cls(like, lambda: read(args[0]).to(after), stored)
        if private_names.is_in_place(function) and isinstance(args[0], cls):
            raise NotImplementedError(f"{function} changes a weight that is still on disk")
        if private_names.is_in_place(function) or not private_names.returns_tensors(function):
            return carry_out()
        like = function(*tree_map_only(Tensor, _meta, args), **kwargs)
        if isinstance(like, Tensor):
            return cls(like, carry_out, stored)
        return [
            cls(output, partial(lambda index: carry_out()[index], index), stored) for index, output in enumerate(like)
        ]


def read(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor.detach()


def stored_dtype(tensor: Tensor) -> torch.dtype:
    return tensor.stored if isinstance(tensor, LazyTensor) else tensor.dtype


def read_in(model: nn.Module, parameters: Iterable[Tensor]) -> None:
    """Replaces these parameters of the model by real ones. Tied weights stay tied."""
    real: dict[Any, nn.Parameter] = {
        parameter: nn.Parameter(read(parameter).to(parameter.dtype, copy=True), parameter.requires_grad)
        for parameter in set(parameters)
        if isinstance(parameter, LazyTensor)
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if parameter in real:
                module.register_parameter(name, real[parameter])


def lazily(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Defers the whole of a function that fills its result in place, which would otherwise read its inputs at once."""

    def deferring(*args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(args[0], LazyTensor):
            return function(*args, **kwargs)
        like = function(*tree_map_only(Tensor, _meta, args), **kwargs)
        return LazyTensor(like, lambda: function(*tree_map_only(LazyTensor, read, args), **kwargs), args[0].stored)

    return deferring


def state_dict(files: list[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in files:
        if path.suffix == ".bin":
            pickled = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
            tensors |= {name: LazyTensor(tensor, tensor.detach) for name, tensor in pickled.items()}
            continue
        with safe_open(path, "pt") as file:
            tensors |= {name: LazyTensor(file.get_tensor(name), partial(_mapped, path, name)) for name in file.keys()}  # noqa: SIM118
    return tensors


def _mapped(path: Path, name: str) -> Tensor:
    """A view of the file, so only the pages that are touched count, and only until it is dropped."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
