"""Loading a model, and choosing what of it trains."""

import copy
from functools import partial
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import SafetensorError
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
from transformers.modeling_layers import GradientCheckpointingLayer

from frictive.errors import UserError
from frictive.training import deferred, lora, pretrained, ranks
from frictive.training.settings import Settings
from frictive.training.source import Source
from frictive.tree.scoring import language_model

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def architecture(config: Any, scalar_head: bool = False) -> Any:
    kinds = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING if scalar_head else MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) not in kinds:
        wanted = "sequence classifier" if scalar_head else "causal language model"
        raise UserError(
            f"{config.name_or_path} is of type {config.model_type}, for which transformers has no {wanted}."
        )
    return kinds[type(config)]


def load(source: Source, dtype: torch.dtype, *, on_disk: bool = False, reward_pad: int | None = None) -> Any:
    """The model in evaluation mode, where it stays: that turns off dropout and router noise in any architecture.

    With `on_disk` its weights are deferred. With `reward_pad`, the padding token, it is a reward model.
    """
    config = copy.deepcopy(source.config)
    if reward_pad is not None:
        config.num_labels, config.get_text_config().pad_token_id = 1, reward_pad
    kind = architecture(config, reward_pad is not None)
    if kind.config_class is type(config.get_text_config()):  # the language model of a multimodal checkpoint
        config = config.get_text_config()
    options = {"dtype": dtype, "output_loading_info": True}
    try:
        if on_disk:
            weights = deferred.state_dict(source.weight_files())
            model, report = pretrained.load(kind, None, config, state_dict=weights, **options)
            model.name_or_path = model.config.name_or_path = source.base
            if model.can_generate():
                model.generation_config = source.generation_config() or model.generation_config
        else:
            model, report = pretrained.load(kind, source.base, config, device_map=ranks.device(), **options)
        if missing := sorted(set(report["missing_keys"]) - {"score.weight"}):
            raise ValueError(f"it has no weights for {', '.join(missing[:3])}")
        saved_whole = source.adapter and PeftConfig.from_pretrained(source.adapter).modules_to_save
        _read_in(model, ["score", *(saved_whole or ())])
        if source.adapter:
            model = PeftModel.from_pretrained(model, source.adapter, is_trainable=True, torch_device="cpu")
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(
            f"{source.adapter or source.base} cannot be loaded as {kind.__name__}: {error!s:.300}"
        ) from None
    return model.eval()


def load_policy(source: Source, settings: Settings, *, on_disk: bool, reward_pad: int | None) -> nn.Module:
    """The model as training starts. It then equals the reference, since a new adapter starts at zero."""
    torch.manual_seed(settings.seed)
    model = load(source, DTYPES[str(settings.precision)], on_disk=on_disk, reward_pad=reward_pad)
    if source.adapter and not settings.lora_r:
        model = lora.merge(model).requires_grad_()
    elif settings.lora_r and not source.adapter:
        model = lora.add(model, settings, reward_pad is not None)
    checkpoint_layers(model, settings.checkpointed_layers or 0)
    return model.eval()


def _read_in(model: nn.Module, names: list[str]) -> None:
    """PEFT copies and overwrites the modules that an adapter holds whole, so they cannot stay on disk."""
    for name, module in model.named_modules():
        for parameter in module.parameters() if name.endswith(tuple(names)) else ():
            if isinstance(parameter, deferred.Deferred):
                real = nn.Parameter(deferred.read(parameter).to(parameter.dtype, copy=True))
                for owner in model.modules():
                    owner._parameters.update({key: real for key, p in owner._parameters.items() if p is parameter})


def add_value_head(model: nn.Module) -> None:
    inner = language_model(model)
    hidden = inner.config.get_text_config().hidden_size
    inner.value_head = nn.Linear(hidden, 1, device=inner.device, dtype=inner.dtype)
    for parameter in inner.value_head.parameters():
        nn.init.zeros_(parameter)


def checkpoint_layers(model: nn.Module, count: int) -> None:
    """The first layers, since the last are needed again soonest. `transformers` checkpoints only in training mode."""
    layers: list[Any] = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers[:count]:
        layer.checkpoint_fn = partial(checkpoint, use_reentrant=False)  # under this name the tree finds it
        layer.forward = partial(_checkpointed, layer)


def _checkpointed(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.checkpoint_fn(partial(type(layer).forward, layer, **kwargs), *args)
