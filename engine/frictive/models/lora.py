"""LoRA adapters: adding one, going on with one, and setting it aside."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel
from peft.tuners.lora import LoraLayer
from peft.utils import AuxiliaryTrainingWrapper
from peft.utils.error import NoMatchingPeftModuleError
from torch import nn
from transformers.pytorch_utils import Conv1D

from frictive.config import Settings
from frictive.errors import UserError
from frictive.models import adapters, multimodal, private_names
from frictive.models.source import Source
from frictive.tree.scoring import head_of

STARTING_ADAPTER = "start"


def check(source: Source, settings: Settings, scalar_head: bool) -> None:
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


def add(model: Any, settings: Settings, scalar_head: bool, *, resuming: bool = False) -> Any:
    """A new adapter, on the model's text layers only. A run that is `resuming` keeps the targets that it began with."""
    linears = _linear_layers(model)
    config = LoraConfig(
        task_type="SEQ_CLS" if scalar_head else "CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        target_modules=list(settings.lora_targets) or linears,
        exclude_modules=multimodal.towers_pattern(model),
    )
    try:
        model = adapters.inject(model, config)
        unmatched = [] if resuming else _unmatched(model, settings.lora_targets)
    except NoMatchingPeftModuleError:
        unmatched = list(settings.lora_targets)
    except ValueError as error:
        raise UserError(f"--lora-targets: {error!s:.300}") from None
    if unmatched:
        names = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in linears))
        raise UserError(
            f"--lora-targets: the model has no linear layer named {' or '.join(unmatched)}. It has {names}."
        )
    return model


def _linear_layers(model: Any) -> list[str]:
    """All but the head. PEFT's "all-linear" would also adapt towers, fused experts, and routers that return tuples."""
    decoder = multimodal.decoder_path(model)
    return [
        name.removeprefix(f"{decoder}.")  # so that the names hold in every class of a multimodal checkpoint
        for name, module in multimodal.text_modules(model).items()
        if isinstance(module, nn.Linear | Conv1D)
        and module is not head_of(model)
        and "Router" not in type(module).__name__
        and private_names.lora_can_adapt(model, name.rpartition(".")[2])
    ]


def _unmatched(model: Any, targets: tuple[str, ...]) -> list[str]:
    """PEFT moves a name that it maps onto fused experts from the config's modules to its parameters."""
    config = model.peft_config["default"]

    def matches(target: str, names: list[str]) -> bool:
        return any(f".{name}".endswith(f".{target}") for name in names)

    parameters = config.target_parameters or ()
    fused = bool(parameters) and all(matches(target, model.targeted_parameter_names) for target in parameters)
    return [
        target
        for target in targets
        if not matches(target, model.targeted_module_names) and not (fused and target not in config.target_modules)
    ]


def keep_start(model: Any, source: Source) -> None:
    if source.adapter:
        adapters.attach_copy(model, source, STARTING_ADAPTER)


def cast(model: nn.Module, dtype: torch.dtype) -> None:
    """PEFT keeps adapters in fp32. Policy and reference both compute in `dtype`, so equal weights score equally."""
    if not isinstance(model, PeftModel):
        return
    for module in multimodal.text_modules(model).values():
        for name in getattr(module, "adapter_layer_names", ()) if hasattr(module, "base_layer") else ():
            for parameter in module.get_submodule(name).parameters():
                parameter.data = parameter.data.to(dtype)


@contextmanager
def as_it_started(model: Any) -> Iterator[None]:
    """A LoRA policy as its own reference: with the adapter that it started from, or else with none."""
    layers = [module for module in model.modules() if isinstance(module, LoraLayer | AuxiliaryTrainingWrapper)]
    with ExitStack() as stack:
        for layer in layers:
            if STARTING_ADAPTER in model.peft_config:
                stack.enter_context(private_names.adapter_active(layer, STARTING_ADAPTER))
            else:
                stack.enter_context(private_names.adapters_disabled(layer))
        yield
