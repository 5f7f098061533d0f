"""Loading a model, and choosing what of it trains."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pickle import UnpicklingError
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from frictive import distributed
from frictive.config import Settings
from frictive.errors import UserError
from frictive.models import adapters, carried, lazy_weights, lora, multimodal, pretrained, quantization
from frictive.models.source import QUANTIZATION_RECORD, Source
from frictive.tree.scoring import is_reward_model, language_model

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
LOAD_ERRORS = (OSError, ValueError, LookupError, RuntimeError, SafetensorError, UnpicklingError)


def architecture(config: Any, scalar_head: bool = False) -> tuple[Any, Any]:
    """The class to load a checkpoint as, by preference the one that config.json names, and that class's config."""
    mappings = [MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if scalar_head else MODEL_FOR_CAUSAL_LM_MAPPING]
    if not scalar_head and "text_config" in config.sub_configs and not config.is_encoder_decoder:
        mappings.insert(0, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    candidates = [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not candidates:
        wanted = "sequence classifier" if scalar_head else "causal language model"
        raise UserError(
            f"{config.name_or_path} is of type {config.model_type}, for which transformers has no {wanted}."
        )
    named = [candidate for candidate in candidates if candidate.__name__ in (config.architectures or ())]
    model_class = (named or candidates)[0]
    text = config.get_text_config()
    return model_class, text if model_class.config_class is type(text) else config


def on_meta(config: Any, dtype: torch.dtype) -> Any:
    """The policy that `load` would give, with shapes and no weights."""
    model_class, _ = architecture(config)
    is_causal_lm = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) is model_class
    return pretrained.on_meta(AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText, config, dtype)


def load(
    source: Source,
    dtype: torch.dtype,
    *,
    on_disk: bool = False,
    reward_pad: int | None = None,
    with_adapter: bool = True,
) -> Any:
    """The model in evaluation mode, where it stays: that turns off dropout and router noise in any architecture.

    With `on_disk` its weights are lazy tensors, and 4-bit layers are plain ones with the same values. With
    `reward_pad`, the padding token, it is a reward model.
    """
    config = copy.deepcopy(source.config)
    if reward_pad is not None:
        config.num_labels = 1
        config.get_text_config().pad_token_id = reward_pad
        if skipped := pretrained.stored_quantization(config).get("llm_int8_skip_modules"):
            skipped.append("score")  # a list of the checkpoint's own does not know the new head
    model_class, config = architecture(config, reward_pad is not None)
    options = {"dtype": dtype, "output_loading_info": True}
    with refusing_load_errors(source, model_class):
        if on_disk:
            if source.is_stored_in_4_bits:
                vars(config).pop("quantization_config", None)
            weights = quantization.stored_weights(source)
            model, report = pretrained.load(model_class, None, config, state_dict=weights, **options)
            model.name_or_path = model.config.name_or_path = source.base
            if source.recorded_quantization() and not source.is_stored_in_4_bits:
                quantization.round_lazily(model, source)
        else:
            if source.quantize and not source.is_stored_in_4_bits:
                options["quantization_config"] = quantization.bitsandbytes_config(source, dtype)
            model, report = pretrained.load(
                model_class, source.base, config, device_map=distributed.device(), **options
            )
            if source.quantize:
                quantization.prepare(model, dtype)
        if model.can_generate():
            model.generation_config = source.generation_config() or model.generation_config
        unneeded = ("score.weight", *(f"{name}." for name in multimodal.towers(model)))
        if missing := sorted(name for name in report["missing_keys"] if not name.startswith(unneeded)):
            raise ValueError(f"it has no weights for {', '.join(missing[:3])}")
        if is_reward_model(model):  # PEFT copies the head
            lazy_weights.read_in(model, model.score.parameters())
        if source.adapter and with_adapter:
            model = adapters.attach(model, source)
    return model.eval()


@contextmanager
def refusing_load_errors(source: Source, model_class: type) -> Iterator[None]:
    try:
        yield
    except LOAD_ERRORS as error:
        raise UserError(
            f"{source.adapter or source.base} cannot be loaded as {model_class.__name__}: {error!s:.300}"
        ) from None


def load_policy(
    source: Source, settings: Settings, *, on_disk: bool, reward_pad: int | None, resuming: bool = False
) -> nn.Module:
    """The model as training starts. It then equals the reference, since a new adapter starts at zero."""
    torch.manual_seed(settings.seed)
    dtype = DTYPES[str(settings.precision)]
    model = load(source, dtype, on_disk=on_disk, reward_pad=reward_pad)
    if settings.lora_r:
        model = model if source.adapter else lora.add(model, settings, reward_pad is not None, resuming=resuming)
        language_model(model).carried = carried.for_adapter(model, source).pinned()
        if source.quantize:
            carried.of(model).files[QUANTIZATION_RECORD] = quantization.record(source, dtype)
    else:
        model, changed = merged(model, source)
        towers = tuple(f"{name}." for name in multimodal.towers(model))
        frozen = [name for name in model.state_dict() if name.startswith(towers)]
        in_fp32 = settings.precision != "fp32" and _is_stored_in_fp32(source)
        if in_fp32:  # buffers have no master weights
            frozen += [name for name, _ in model.named_buffers()]
        unchanged = carried.for_model(model, source, changed, frozen).pinned()
        model.requires_grad_().carried = replace(unchanged, in_fp32=in_fp32)
    freeze_towers(model)
    return model.eval()


def merged(model: Any, source: Source) -> tuple[Any, set[str]]:
    """The model with any adapter merged in, and the names of the tensors that this may have changed."""
    if not isinstance(model, PeftModel):
        return model, set()
    changed = adapters.changed_by(model, source)
    return adapters.merge(model), changed


def freeze_towers(model: nn.Module) -> None:
    for tower in multimodal.towers(model).values():
        tower.requires_grad_(False)


def unrounded_weights(source: Source, settings: Settings, reward_pad: int | None) -> dict[str, Tensor]:
    """The stored values of the policy's trained weights, by name, where loading in the run's precision rounds them."""
    dtype = DTYPES[str(settings.precision)]
    if dtype == torch.float32 or (settings.lora_r and not source.adapter):
        return {}
    stored = lazy_weights.state_dict(source.weight_files())
    if not source.adapter and not any(_is_rounded(tensor, dtype) for tensor in stored.values()):
        return {}
    model = load(source, torch.float32, on_disk=True, reward_pad=reward_pad)
    if settings.lora_r:
        return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    model, changed = merged(model, source)
    known = changed | set(carried.targets_of(model, source, stored).values())  # which a new reward head is not
    return {name: weight for name, weight in model.named_parameters() if name in known and _is_rounded(weight, dtype)}


def _is_stored_in_fp32(source: Source) -> bool:
    """By its largest tensor, since a 16-bit checkpoint may keep small ones in fp32."""
    largest = max(lazy_weights.state_dict(source.weight_files()).values(), key=torch.numel)
    return lazy_weights.stored_dtype(largest) == torch.float32


def _is_rounded(tensor: Tensor, dtype: torch.dtype) -> bool:
    stored = lazy_weights.stored_dtype(tensor)
    return stored != dtype and stored in DTYPES.values()


def add_value_head(model: nn.Module) -> None:
    inner = language_model(model)
    hidden = inner.config.get_text_config().hidden_size
    inner.value_head = nn.Linear(hidden, 1, device=inner.device, dtype=inner.get_input_embeddings().weight.dtype)
    for parameter in inner.value_head.parameters():
        nn.init.zeros_(parameter)


def checkpoint_layers(model: nn.Module, count: int) -> None:
    """The first layers, since the last are needed again soonest. `transformers` checkpoints only in training mode."""
    for layer in text_layers(model)[:count]:
        layer.checkpoint_fn = partial(checkpoint, use_reentrant=False)  # under this name the tree finds it
        layer.forward = partial(_checkpointed, layer)


def text_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in multimodal.text_modules(model).values() if isinstance(layer, GradientCheckpointingLayer)]


def _checkpointed(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.checkpoint_fn(partial(type(layer).forward, layer, **kwargs), *args)
