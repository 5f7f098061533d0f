"""Fewer passes over the activations, for the same result up to rounding."""

import sys
from functools import cache, partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

GATED = ("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP")  # down(act(gate(x)) · up(x))


def scale_lora_early(model: Any) -> None:
    """PEFT scales an adapter's wide output. Scaling its narrow middle is the same, and all but free."""
    for layer in model.modules():
        if type(layer) is lora.Linear and not layer.lora_variant and not any(layer.lora_bias.values()):
            layer.forward = partial(_lora, layer)


def compile_pointwise(model: Any) -> None:
    """The norms, the gate and RoPE. The products stay as they are, so ZeRO's hooks and the tree are untouched."""
    for module in model.modules():
        kind = type(module)
        if kind.__name__.endswith("RMSNorm"):
            module.forward = partial(_compiled(kind.forward), module)
        elif kind.__name__ in GATED:
            module.forward = partial(_gated, module)
            source: Any = sys.modules[kind.__module__]
            source.apply_rotary_pos_emb = _compiled(source.apply_rotary_pos_emb)


@cache
def _compiled(function: Any) -> Any:
    return torch.compile(function, dynamic=True)


def _lora(layer: Any, inputs: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, inputs)
    [name], outputs = layer.active_adapters, layer.base_layer(inputs)
    down, up = layer.lora_A[name], layer.lora_B[name]
    return (outputs + up(down(inputs.to(down.weight.dtype)) * layer.scaling[name])).to(outputs.dtype)


def _gated(mlp: Any, inputs: Tensor) -> Tensor:
    return mlp.down_proj(_compiled(_gate)(mlp.act_fn, mlp.gate_proj(inputs), mlp.up_proj(inputs)))


def _gate(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up
