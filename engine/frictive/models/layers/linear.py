"""Puts a model's linear layers and their LoRA adapters on `frictive_kernels.projections`.

It is for a model without dropout and with one active adapter, as in a run.
"""

from functools import partial
from itertools import product
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

from frictive.models.quantization import Linear4bit, dequantized
from frictive_kernels.backend import ONEDNN
from frictive_kernels.projections import Projection, project

# Sibling layers that are given the same tensor, one after the other.
SHARED_INPUTS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
# While a GPU samples this many tokens or fewer, bitsandbytes may multiply by a 4-bit weight without dequantising it.
FEW_TOKENS = 64


def fuse(model: nn.Module, *, share_inputs: bool) -> None:
    """`share_inputs` computes sibling layers in one call, so it needs weights that are not gathered layer by layer."""
    uses_onednn = ONEDNN and not torch.cuda.is_available()
    for module in model.modules():
        if is_plain_lora(module) or (
            uses_onednn and type(module) is nn.Linear and module.weight.dtype == torch.float32
        ):
            module.forward = partial(_forward, module)  # type: ignore[method-assign]
    if share_inputs:
        for module, names in product(model.modules(), SHARED_INPUTS):
            layers = [getattr(module, name, None) for name in names]
            if _can_share_input(layers):
                _Siblings(layers).take_over()


def is_plain_lora(layer: Any) -> bool:
    return (
        isinstance(layer, lora.LoraLayer)
        and (type(layer), type(layer.base_layer)) in ((lora.Linear, nn.Linear), (lora.Linear4bit, Linear4bit))
        and not layer.lora_variant
        and not any(layer.lora_bias.values())
    )


def _can_share_input(layers: list[Any]) -> bool:
    are_linear = all(type(layer) in (nn.Linear, Linear4bit) or is_plain_lora(layer) for layer in layers)
    return are_linear and len({layer.in_features for layer in layers}) == 1


class _Siblings:
    """The first layer to be called computes for all, and the others collect their outputs."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers = layers
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # a layer's index: the input, and its output

    def take_over(self) -> None:
        for index, layer in enumerate(self._layers):
            layer.forward = partial(self._forward, index)

    def _forward(self, index: int, inputs: Tensor) -> Tensor:
        if index not in self._waiting or self._waiting[index][0] is not inputs:
            self._waiting = {i: (inputs, output) for i, output in enumerate(_outputs(self._layers, inputs))}
        return self._waiting.pop(index)[1]


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    return _outputs([layer], inputs)[0]


def _outputs(layers: list[Any], inputs: Tensor) -> list[Tensor]:
    projections = [_projection(layer) for layer in layers]
    dtypes = {field.dtype for projection in projections for field in projection if isinstance(field, Tensor)}
    needs_casts = dtypes != {inputs.dtype} or torch.is_autocast_enabled(inputs.device.type)
    if needs_casts or (callable(projections[0].weight) and _is_decoding(inputs)):
        return [type(layer).forward(layer, inputs) for layer in layers]
    return project(inputs, projections)


def _is_decoding(inputs: Tensor) -> bool:
    return inputs.is_cuda and not torch.is_grad_enabled() and inputs.shape[:-1].numel() <= FEW_TOKENS


def _projection(layer: Any) -> Projection:
    if type(layer) is nn.Linear:
        return Projection(layer.weight, layer.bias)
    if type(layer) is Linear4bit:
        return Projection(partial(dequantized, layer.weight), layer.bias)
    base = _projection(layer.base_layer)
    [adapter] = layer.active_adapters
    if layer.disable_adapters or layer.merged:
        return base
    lora_a, lora_b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    return Projection(base.weight, base.bias, lora_a, lora_b, float(layer.scaling[adapter]))
