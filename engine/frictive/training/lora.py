"""PEFT scales an adapter's wide output. Scaling its narrow middle is the same, and spares two passes over memory."""

from functools import partial
from typing import Any

from peft.tuners.lora import Linear
from torch import Tensor


def scale_early(model: Any) -> None:
    """For a model with no dropout and one active adapter, as in a run."""
    for layer in model.modules():
        if type(layer) is Linear and not layer.lora_variant and not any(layer.lora_bias.values()):
            layer.forward = partial(_forward, layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs)
    [name], outputs = layer.active_adapters, layer.base_layer(inputs)
    down, up = layer.lora_A[name], layer.lora_B[name]
    return (outputs + up(down(inputs.to(down.weight.dtype)) * layer.scaling[name])).to(outputs.dtype)
