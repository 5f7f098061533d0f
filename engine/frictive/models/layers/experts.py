"""Puts a model's fused experts and their LoRA adapters on `frictive_kernels.experts`.

Only the matrix products change. `transformers` still sorts the tokens, applies the gate and sums the experts' outputs.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from frictive.models import private_names
from frictive_kernels.experts import ExpertAdapter, project_by_expert


def fuse(model: nn.Module) -> None:
    if torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0):  # it has no grouped product
        return
    for parent in model.modules():
        for module in () if isinstance(parent, ParamWrapper) else parent.children():
            if is_grouped(module):
                module.forward = partial(_forward, module)  # type: ignore[method-assign]


def is_grouped(module: nn.Module) -> bool:
    """Whether these are experts that `transformers` runs as grouped products, with at most their matrices adapted."""
    experts, wrappers = _unwrapped(module)
    has_interface = hasattr(experts, private_names.expert_gate_name()) and hasattr(experts, "is_transposed")
    return has_interface and all(wrapper.num_experts > 1 for wrapper in wrappers)


def _unwrapped(module: nn.Module) -> tuple[Any, list[Any]]:
    """PEFT wraps a module once for each of its parameters that has an adapter."""
    wrappers = []
    while isinstance(module, ParamWrapper):
        wrappers.append(module)
        module = module.base_layer
    return module, wrappers


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    experts, wrappers = _unwrapped(module)
    adapters = {
        wrapper.get_param(): _adapter(wrapper, experts.is_transposed)
        for wrapper in wrappers
        if not (wrapper.disable_adapters or wrapper.merged)
    }
    if not adapters and not torch.is_grad_enabled():  # its own code may have a faster way for few tokens
        return type(experts).forward(experts, *args, **kwargs)

    def linear(
        inputs: Tensor, weight: Tensor, offs: Tensor, bias: Tensor | None = None, is_transposed: bool = False
    ) -> Tensor:
        adapter = adapters.pop(weight, None)
        outputs = project_by_expert(inputs.to(weight.dtype), weight, offs, adapter, is_transposed=is_transposed)
        return outputs if bias is None else outputs.add_(bias)

    outputs = private_names.grouped_experts_forward(linear, experts, *args, **kwargs)
    if adapters:
        raise private_names.moved("transformers", "_grouped_linear")
    return outputs


def _adapter(wrapper: Any, is_transposed: bool) -> ExpertAdapter:
    [name] = wrapper.active_adapters
    left, right, scale = wrapper.get_delta_factors(name)  # their product is laid out as the weight is
    return ExpertAdapter(left.mT, right, scale) if is_transposed else ExpertAdapter(right, left.mT, scale)
