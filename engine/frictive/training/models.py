"""Loading a model, and choosing what of it trains."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import AuxiliaryTrainingWrapper
from safetensors import SafetensorError
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
from transformers.modeling_layers import GradientCheckpointingLayer

from frictive.errors import UserError
from frictive.training import deferred, lora, ranks
from frictive.training.settings import Settings
from frictive.training.source import Source
from frictive.tree.interface import replaced
from frictive.tree.scoring import head_of, is_reward_model, language_model

STARTING_ADAPTER = "start"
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
    transformers.logging.disable_progress_bar()
    config = copy.deepcopy(source.config)
    if reward_pad is not None:
        config.num_labels, config.get_text_config().pad_token_id = 1, reward_pad
    kind = architecture(config, reward_pad is not None)
    if kind.config_class is type(config.get_text_config()):  # the language model of a multimodal checkpoint
        config = config.get_text_config()
    # SDPA, the default, would leave out a soft cap on attention.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {"config": config, "dtype": dtype, "attn_implementation": "eager" if capped else None}
    try:
        if on_disk:
            weights = deferred.state_dict(source.weight_files())
            model, report = kind.from_pretrained(None, state_dict=weights, output_loading_info=True, **options)
            model.name_or_path = model.config.name_or_path = source.base
            if model.can_generate():
                model.generation_config = source.generation_config() or model.generation_config
        else:
            model, report = kind.from_pretrained(
                source.base, device_map=ranks.device(), output_loading_info=True, **options
            )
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


def check_adapter(source: Source, settings: Settings, scalar_head: bool) -> None:
    """An adapter goes on training as it is, or is merged."""
    if not source.adapter:
        return
    config = PeftConfig.from_pretrained(source.adapter)
    if not isinstance(config, LoraConfig):
        raise UserError(f"{source.adapter} is not a LoRA adapter. Merge it into its base model first.")
    if settings.lora_alpha not in (None, config.lora_alpha) or (
        settings.lora_targets and set(settings.lora_targets) != set(config.target_modules or ())
    ):
        raise UserError(f"{source.adapter} keeps its own --lora-alpha and --lora-targets. Leave them out.")
    if settings.lora_r and (config.r != settings.lora_r or (config.task_type == "SEQ_CLS") != scalar_head):
        raise UserError(
            f"{source.adapter} is a {config.task_type} adapter of rank {config.r}, and goes on training only as that "
            f"(--lora-r {config.r}). Otherwise pass --lora-r 0 to train all weights, or merge it with frictive export."
        )


def load_policy(source: Source, settings: Settings, *, on_disk: bool, reward_pad: int | None) -> nn.Module:
    """The model as training starts. It then equals the reference, since a new adapter starts at zero."""
    torch.manual_seed(settings.seed)
    model = load(source, DTYPES[str(settings.precision)], on_disk=on_disk, reward_pad=reward_pad)
    if source.adapter and not settings.lora_r:
        model = merge(model).requires_grad_()
    elif settings.lora_r and not source.adapter:
        config = LoraConfig(
            task_type="CAUSAL_LM" if reward_pad is None else "SEQ_CLS",
            r=settings.lora_r,
            lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
            target_modules=list(settings.lora_targets) or _every_linear_layer(model),
        )
        try:
            model = get_peft_model(model, config)
        except ValueError as error:
            raise UserError(f"--lora-targets: {error!s:.300}") from None
    lora.scale_early(model)
    layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
    for layer in layers[: settings.checkpointed_layers or 0]:  # the first, since the last are needed again soonest
        _checkpoint(layer)
    return model.eval()


def _every_linear_layer(model: Any) -> str | list[str]:
    """For a mixture of experts, PEFT's shorthand would also adapt every expert and the router."""
    if not any(name.endswith(".experts") for name, _ in model.named_modules()):
        return "all-linear"
    return [name for name, one in model.named_modules() if isinstance(one, nn.Linear) and one is not head_of(model)]


def _read_in(model: nn.Module, names: list[str]) -> None:
    """PEFT copies and overwrites the modules that an adapter holds whole, so they cannot stay on disk."""
    for name, module in model.named_modules():
        for parameter in module.parameters() if name.endswith(tuple(names)) else ():
            if isinstance(parameter, deferred.Deferred):
                real = nn.Parameter(deferred.read(parameter).to(parameter.dtype, copy=True))
                for owner in model.modules():
                    owner._parameters.update({key: real for key, p in owner._parameters.items() if p is parameter})


def merge(model: PeftModel) -> Any:
    """The base model with the adapter added in. A deferred weight stays deferred, and its sum is then fp32."""
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and any(isinstance(p, deferred.Deferred) for p in layer.parameters()):
            base = layer.get_base_layer()
            if layer.lora_variant or any(layer.lora_bias.values()) or not hasattr(base, "weight"):
                raise UserError("Only plain LoRA is merged here. Merge this adapter with peft's merge_and_unload.")
            weight = deferred.Deferred(base.weight, partial(_merged, base.weight, layer))
            base.weight = nn.Parameter(weight, requires_grad=False)
            layer.merge = lambda *_, **__: None  # done
    merged = model.merge_and_unload()
    if (
        not is_reward_model(merged)
        and merged.get_output_embeddings().weight is not merged.get_input_embeddings().weight
    ):
        merged.config.tie_word_embeddings = False  # the adapter has changed one of the two
    return merged


def _merged(weight: Tensor, layer: Any) -> Tensor:
    return deferred.read(weight).float() + layer.get_delta_weight("default").detach().float()


def add_value_head(model: nn.Module) -> None:
    inner = language_model(model)
    hidden = inner.config.get_text_config().hidden_size
    inner.value_head = nn.Linear(hidden, 1, device=inner.device, dtype=inner.dtype)
    for parameter in inner.value_head.parameters():
        nn.init.zeros_(parameter)


def keep_starting_adapter(model: Any, source: Source) -> None:
    if source.adapter:
        model.load_adapter(source.adapter, STARTING_ADAPTER, torch_device="cpu")


@contextmanager
def as_it_started(model: Any) -> Iterator[None]:
    """A LoRA policy as its own reference. PEFT's switches would also change which weights train."""
    switch = (
        ("_active_adapter", [STARTING_ADAPTER])
        if STARTING_ADAPTER in model.peft_config
        else ("_disable_adapters", True)
    )
    with ExitStack() as stack:
        for layer in model.modules():
            if isinstance(layer, LoraLayer | AuxiliaryTrainingWrapper):
                stack.enter_context(replaced(layer, *switch))
        yield


def _checkpoint(layer: Any) -> None:
    """`transformers` checkpoints only in training mode."""
    layer.checkpoint_fn = partial(checkpoint, use_reentrant=False)  # under this name the tree finds it
    layer.forward = partial(_checkpointed, layer)


def _checkpointed(layer: Any, *args: Any, **kwargs: Any) -> Any:
    return layer.checkpoint_fn(partial(type(layer).forward, layer, **kwargs), *args)
