"""The private names of torch, `transformers`, PEFT and bitsandbytes that `models/` uses, for want of a public way.

Each fails loudly if its library moves it. Reading a missing name does so by itself, but setting one does not, so
those are checked first. pyproject.toml bounds the libraries' versions.

The libraries' slow imports are inside the functions, since reading a model's config needs none of them.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree

from frictive.errors import UserError
from frictive.overrides import replaced


def require(library: str, owner: object, name: str) -> None:
    if not hasattr(owner, name):
        raise moved(library, name)


def moved(library: str, name: str) -> UserError:
    return UserError(
        f"Frictive relies on `{name}`, which the installed {library} has renamed or no longer uses. "
        f"Install a version of {library} that Frictive's requirements allow."
    )


# torch

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


def tensor_without_storage(subclass: type[Tensor], like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(
        subclass, like.shape, like.stride(), dtype=like.dtype, device=torch.device("cpu")
    )


def is_cast(operator: Any) -> bool:
    return operator is torch.ops.aten._to_copy.default


def is_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def returns_tensors(operator: Any) -> bool:
    return "Tensor" in str(operator._schema.returns[0].type)


# transformers


def fp32_patterns(model: Any, dtype: torch.dtype) -> list[str]:
    """Globs for the names of the weights that stay in fp32 when the model is loaded in `dtype`."""
    return list(model._get_dtype_plan(dtype))


@contextmanager
def hub_kernels_from(get_kernel: Callable) -> Iterator[None]:
    """Within this, `transformers` calls `get_kernel` where it would download a kernel."""
    from transformers.integrations import hub_kernels
    from transformers.utils import is_kernels_available

    if is_kernels_available():  # otherwise the name is never defined, and nothing can be downloaded
        require("transformers", hub_kernels, "get_kernel_hub")
    with replaced(hub_kernels, "get_kernel_hub", get_kernel):
        yield


def mxfp4_unpacking_wrapped(wrap: Callable[[Callable], Callable]) -> AbstractContextManager[None]:
    """Within this, `wrap` decorates the function that turns MXFP4 blocks into plain weights."""
    from transformers.integrations import mxfp4

    return replaced(mxfp4, "convert_moe_packed_tensors", wrap(mxfp4.convert_moe_packed_tensors))


@cache
def expert_gate_name() -> str:
    """The method that fused experts call between their two matmuls."""
    from transformers.integrations import use_experts_implementation

    require("transformers", use_experts_implementation(type("Experts", (nn.Module,), {})), "_apply_gate")
    return "_apply_gate"


def grouped_experts_forward(linear: Callable, experts: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """The forward of fused experts, with `linear` for each of its grouped matmuls."""
    from transformers.integrations import moe

    require("transformers", moe, "_grouped_linear")
    with replaced(moe, "_grouped_linear", linear):
        return moe.grouped_mm_experts_forward(experts, *args, **kwargs)


def quantized_among(layer_names: list[str], model: nn.Module, skipped: list[str] | None) -> list[str]:
    """The linear layers that bitsandbytes is given. By default the head and what must stay in fp32 are `skipped`."""
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    skipped = HfQuantizer.get_modules_to_not_convert(model, skipped, model._keep_in_fp32_modules)
    return [name for name in layer_names if should_convert_module(name, skipped)]


def forget_4_bit_layout(model: Any) -> None:
    """`transformers` keeps the conversions that it loaded with, to undo them, and cannot undo reading 4-bit weights."""
    from transformers.integrations.bitsandbytes import Bnb4bitDeserialize

    model._weight_conversions = [
        conversion
        for conversion in model._weight_conversions
        if not any(isinstance(operation, Bnb4bitDeserialize) for operation in getattr(conversion, "operations", ()))
    ]


# bitsandbytes


def forbid_repacking(layer: Any) -> None:
    from frictive.tree.patches import REPACKS

    require("bitsandbytes", layer, REPACKS)
    setattr(layer, REPACKS, False)


# PEFT. Its public switches, `disable_adapter` and `set_adapter`, also change which weights train.


@contextmanager
def adapters_disabled(layer: Any) -> Iterator[None]:
    with replaced(layer, "_disable_adapters", True):
        if not layer.disable_adapters:
            raise moved("peft", "_disable_adapters")
        yield


@contextmanager
def adapter_active(layer: Any, adapter: str) -> Iterator[None]:
    with replaced(layer, "_active_adapter", [adapter]):
        if layer.active_adapters != [adapter]:
            raise moved("peft", "_active_adapter")
        yield


def lora_can_adapt(model: nn.Module, layer_name: str) -> bool:
    """PEFT refuses the layers whose weights Mamba's kernels read without calling them."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, layer_name)
    except ValueError:
        return False
    return True
