"""The policy's weights as vLLM takes them: under the names, and in the layout, of the architecture's checkpoints.

A LoRA adapter stays apart from its base. Merged into 16-bit weights, most of a young adapter would be rounded away.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor, nn

from frictive.errors import UnsupportedByVLLM
from frictive.models import lazy_weights, quantization, saving
from frictive.tree.scoring import language_model

# Gives the whole of each tensor, on this rank's device. Every rank must ask for the same ones, in the same order.
Gather = Callable[[list[Tensor]], list[Tensor]]
ADAPTER = "default"
# vLLM's names for the adapters on a layer's fused experts, after the name of their module.
EXPERT_SUFFIXES = {"gate_up_proj": ".base_layer", "down_proj": ""}


def base_weights(model: nn.Module, gather: Gather) -> Iterator[tuple[str, Tensor]]:
    """Yields the weights without any adapter or value head, gathering one layer at a time. Tied weights come once.

    A 4-bit weight is dequantised, so that vLLM samples from the model that trains.
    """
    inner = language_model(model)
    first_names: dict[Tensor, str] = {}
    for name, tensor in quantization.plain_state(inner).items():
        if ".lora_" not in name and not name.startswith("value_head."):
            first_names.setdefault(tensor, _unwrapped(name))
    layers = saving.by_layer((name, tensor) for tensor, name in first_names.items())
    gathered = (dict(zip(layer, gather(list(map(_dequantized, layer.values()))), strict=True)) for layer in layers)
    return saving.in_checkpoint_layout(inner, gathered)


def _dequantized(tensor: Tensor) -> Tensor:
    return tensor.read() if isinstance(tensor, lazy_weights.LazyTensor) else tensor


def beyond_plain_lora(names: Iterable[str]) -> str | None:
    """The name of an adapter tensor that vLLM cannot apply, such as DoRA's or trained embeddings, if there is one."""
    return next((name for name in names if not re.search(r"\.lora_[AB]\.(\w+\.)?weight$", name)), None)


class Adapter:
    """The policy's LoRA layers."""

    def __init__(self, model: nn.Module) -> None:
        inner = language_model(model)
        trained = (name for name, weight in inner.named_parameters() if weight.requires_grad)
        if name := beyond_plain_lora(name for name in trained if not name.startswith("value_head.")):
            raise UnsupportedByVLLM(f"it cannot apply this adapter's {name}")
        self._layers: dict[str, Any] = {
            _name_in_checkpoint(inner, name, layer): layer
            for name, layer in inner.named_modules()
            if isinstance(layer, LoraLayer) and ADAPTER in layer.lora_A
        }

    @property
    def rank(self) -> int:
        return max(layer.r[ADAPTER] for layer in self._layers.values())

    @property
    def targets(self) -> list[str]:
        """The last parts of the layers' names."""
        return sorted({_unwrapped(name).rpartition(".")[2] for name in self._layers})

    @torch.no_grad()
    def tensors(self, gather: Gather) -> dict[str, Tensor]:
        """The adapter's tensors. Each scale is folded into a copy of B, since vLLM would otherwise scale B in place."""
        all_a = gather([_weight(layer.lora_A[ADAPTER]) for layer in self._layers.values()])
        all_b = gather([_weight(layer.lora_B[ADAPTER]) for layer in self._layers.values()])
        tensors = {}
        for (name, layer), a, b in zip(self._layers.items(), all_a, all_b, strict=True):
            tensors[f"{name}.lora_A.weight"] = a
            tensors[f"{name}.lora_B.weight"] = b * layer.scaling[ADAPTER]
        return tensors


def _weight(factor: nn.Module) -> Tensor:
    """Between passes, `factor.weight` may be a view of the values from before the last update."""
    return factor.state_dict(keep_vars=True)["weight"]


def _name_in_checkpoint(inner: nn.Module, name: str, layer: Any) -> str:
    parameter = layer.parameter_name if isinstance(layer, ParamWrapper) else "weight"
    weight = getattr(layer.get_base_layer(), parameter)
    shape = weight.quant_state.shape if hasattr(weight, "quant_state") else getattr(weight, "ds_shape", weight.shape)
    blank = torch.empty(shape, device="meta")
    stored, _ = next(saving.in_checkpoint_layout(inner, [{f"{_unwrapped(name)}.{parameter}": blank}]))
    if parameter == "weight":
        return stored.removesuffix(".weight")
    if parameter not in EXPERT_SUFFIXES:
        raise UnsupportedByVLLM(f"it cannot apply an adapter to {stored}")
    return re.sub(r"(?<=\.experts)\..*", "", stored) + EXPERT_SUFFIXES[parameter]


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")
