"""QLoRA's base model: linear layers that bitsandbytes keeps in 4 bits. `transformers` picks the layers."""

import json
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D

from frictive import distributed
from frictive.config import Settings
from frictive.errors import UserError
from frictive.models import lazy_weights, pretrained, private_names
from frictive.models.bitsandbytes_import import bitsandbytes
from frictive.models.source import Source

Linear4bit = bitsandbytes.nn.Linear4bit
BLOCK_SIZE = 64  # weights that share a scale
NESTED_BLOCK_SIZE = 256  # scales that share a scale, in a checkpoint whose scales are quantised too
EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # in a config
STATE_SUFFIX = ".quant_state.bitsandbytes__nf4"  # in a checkpoint, after the name of each 4-bit weight


def for_run(source: Source, settings: Settings) -> Source:
    """The model as a run with these settings loads it. One that is in 4 bits already stays so."""
    stored = pretrained.stored_quantization(source.config).get("quant_method")
    if stored and not source.is_stored_in_4_bits and not pretrained.is_dequantized(source.config):
        raise UserError(
            f"{source.base} is quantised with {stored}, in a format that Frictive cannot train on. Use the model's "
            "unquantised checkpoint, with --quantize nf4 if memory is short."
        )
    if settings.quantize and pretrained.is_dequantized(source.config):
        raise UserError(
            f"{source.base} is stored in {stored}, which --quantize cannot read. Use the model's unquantised "
            "checkpoint, or write one from a local copy with frictive export."
        )
    if source.is_stored_in_4_bits and any(getattr(source.config.get_text_config(), name, 0) for name in EXPERT_COUNTS):
        raise UserError(
            f"{source.base} is a mixture of experts that is stored in 4 bits, and fused experts cannot run in 4 bits. "
            "Use the model's unquantised checkpoint."
        )
    return replace(source, quantize=source.quantize or settings.quantize)


def for_policy(source: Source, settings: Settings) -> Source:
    if source.quantize and not settings.lora_r:
        raise UserError(
            f"{source.adapter or source.base} has 4-bit weights, which cannot train. Pass --lora-r to train an "
            "adapter. To train all weights, first write a plain model with frictive export."
        )
    return for_run(source, settings)


def bitsandbytes_config(source: Source, dtype: torch.dtype) -> Any:
    """What `transformers` is given to load the source's base."""
    stored = pretrained.stored_quantization(source.config)
    options = stored or {"load_in_4bit": True, "bnb_4bit_quant_type": source.quantize}
    return BitsAndBytesConfig.from_dict(options | {"bnb_4bit_compute_dtype": dtype})


def record(source: Source, dtype: torch.dtype) -> bytes:
    """For an adapter's folder, so that its base can be loaded again as it was in training."""
    return json.dumps(bitsandbytes_config(source, dtype).to_dict(), indent=2).encode()


@torch.no_grad()
def prepare(model: Any, dtype: torch.dtype) -> None:
    """Has every 4-bit layer compute in `dtype`, whatever its checkpoint says, and keep the layout of its weight."""
    private_names.forget_4_bit_layout(model)
    for layer in _quantized_layers(model).values():
        layer.compute_dtype = layer.weight.quant_state.dtype = dtype
        private_names.forbid_repacking(layer)
    try:
        model(input_ids=torch.ones(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    except RuntimeError as error:  # Mamba, for one, multiplies by a layer's weight and never calls the layer
        raise ValueError(f"its code does not run in 4 bits, so leave out --quantize ({error})") from None


def layer_names(model: Any, config: Any) -> list[str]:
    """Of a plain model's layers, those that are in 4 bits when the checkpoint with this config is loaded quantised."""
    skipped = pretrained.stored_quantization(config).get("llm_int8_skip_modules")
    linear = [name for name, module in model.named_modules() if type(module) is nn.Linear or isinstance(module, Conv1D)]
    return private_names.quantized_among(linear, model, skipped)


def bytes_per_weight(config: Any) -> float:
    """Half a byte, and the weight's share of its block's fp32 scale."""
    is_nested = pretrained.stored_quantization(config).get("bnb_4bit_use_double_quant")
    return 0.5 + (1 + 4 / NESTED_BLOCK_SIZE if is_nested else 4) / BLOCK_SIZE


def dequantized(weight: Any) -> Tensor:
    """The matrix that a 4-bit layer's weight stands for, [out, in]."""
    return bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)


def plain_state(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors, as the same architecture has them unquantised. A 4-bit weight becomes a lazy tensor."""
    state = model.state_dict(keep_vars=True)
    for name, layer in _quantized_layers(model).items():
        quant_state = layer.weight.quant_state
        for part in quant_state.as_dict(packed=True):
            del state[f"{name}.weight.{part}"]
        like = torch.empty(quant_state.shape, dtype=quant_state.dtype, device="meta")
        weight = lazy_weights.LazyTensor(like, partial(dequantized, layer.weight))
        state[f"{name}.weight"] = weight.T if issubclass(layer.source_cls, Conv1D) else weight
    return state


def stored_weights(source: Source) -> dict[str, Tensor]:
    """The base's checkpoint as lazy tensors. A weight that is stored in 4 bits is dequantised as it is read."""
    tensors = lazy_weights.state_dict(source.weight_files())
    for name in [name.removesuffix(STATE_SUFFIX) for name in tensors if name.endswith(STATE_SUFFIX)]:
        parts = {part: lazy_weights.read(tensors.pop(part)) for part in list(tensors) if part.startswith(f"{name}.")}
        quant_state = bitsandbytes.functional.QuantState.from_dict(parts, torch.device("cpu"))
        quant_state.dtype = torch.float32
        like = torch.empty(quant_state.shape, dtype=quant_state.dtype, device="meta")
        tensors[name] = lazy_weights.LazyTensor(like, partial(_unpacked, tensors[name], quant_state))
    return tensors


def round_lazily(model: Any, source: Source) -> None:
    """Gives a model with lazy weights the values that it has in 4 bits, as its adapter saw them in training."""
    dtype = getattr(torch, source.recorded_quantization()["bnb_4bit_compute_dtype"])
    for layer in map(model.get_submodule, layer_names(model, source.config)):
        read = partial(_rounded, layer.weight, dtype, is_transposed=isinstance(layer, Conv1D))
        layer.weight = nn.Parameter(lazy_weights.LazyTensor(layer.weight, read, torch.float32), requires_grad=False)


def _quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Linear4bit)}


def _rounded(weight: Tensor, dtype: torch.dtype, *, is_transposed: bool) -> Tensor:
    values = lazy_weights.read(weight).to(distributed.device(), dtype)
    values = values.T.contiguous() if is_transposed else values
    packed, quant_state = bitsandbytes.functional.quantize_4bit(values, blocksize=BLOCK_SIZE, quant_type="nf4")
    values = _unpacked(packed, quant_state).cpu()
    return values.T if is_transposed else values


def _unpacked(packed: Tensor, quant_state: Any) -> Tensor:
    return bitsandbytes.functional.dequantize_4bit(lazy_weights.read(packed), quant_state)
