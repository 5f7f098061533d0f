"""LoRA adapters: adding one, going on with one, and setting it aside."""

from collections.abc import Collection, Iterator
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
ALL_LINEAR = "all-linear"


def check(source: Source, base: nn.Module, settings: Settings, scalar_head: bool) -> None:
    """The source's adapter goes on training as it is, or is merged. `base` needs no weights."""
    config = PeftConfig.from_pretrained(str(source.adapter))
    if not isinstance(config, LoraConfig):
        raise UserError(f"{source.adapter} is not a LoRA adapter. Merge it into its base model first.")
    if settings.lora_alpha not in (None, config.lora_alpha) or (
        settings.lora_targets and not _has_targets(config, base, settings.lora_targets)
    ):
        raise UserError(f"{source.adapter} keeps its own --lora-alpha and --lora-targets. Leave them out.")
    if settings.lora_r and (config.r != settings.lora_r or (config.task_type == "SEQ_CLS") != scalar_head):
        all_weights = "" if source.quantize else "pass --lora-r 0 to train all weights, or "
        raise UserError(
            f"{source.adapter} is a {config.task_type} adapter of rank {config.r}, and goes on training only as that "
            f"(--lora-r {config.r}). Otherwise {all_weights}merge it with frictive export."
        )


def add(model: Any, settings: Settings, scalar_head: bool, *, resuming: bool = False) -> Any:
    """A new adapter, on the model's text layers only. A run that is `resuming` keeps the targets that it began with."""
    known = [name.rpartition(".")[2] for name in _linear_layers(model)]
    if _fused_experts(model):
        known.append("experts")
    modules, parameters = _resolved(model, settings.lora_targets or (ALL_LINEAR,))
    config = LoraConfig(
        task_type="SEQ_CLS" if scalar_head else "CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        target_modules=modules,
        target_parameters=parameters or None,
        exclude_modules=multimodal.towers_pattern(model),
    )
    try:
        model = adapters.inject(model, config)
        unmatched = [] if resuming else _unmatched(model, [name for name in settings.lora_targets if name in modules])
    except NoMatchingPeftModuleError:
        unmatched = list(settings.lora_targets)
    except ValueError as error:
        raise UserError(f"--lora-targets: {error!s:.300}") from None
    if unmatched:
        names = ", ".join(dict.fromkeys(known))
        raise UserError(
            f"--lora-targets: the model has no linear layer named {' or '.join(unmatched)}. It has {names}."
        )
    return model


def _resolved(model: Any, targets: Collection[str]) -> tuple[list[str], list[str]]:
    """The targets as PEFT takes them: those that name layers, and those that name fused experts' parameters."""
    linears = _linear_layers(model)
    fused = _fused_experts(model)
    modules: list[str] = []
    parameters: list[str] = []
    for target in targets:
        own = [name for owner, name in fused if _matches(target, owner)]
        if target == ALL_LINEAR:
            modules += linears
        elif own:
            parameters += [f"{target}.{name}" for name in dict.fromkeys(own)]
        elif _matched([target], [f"{owner}.{name}" for owner, name in fused]) and not _matched([target], linears):
            parameters.append(target)
        else:
            modules.append(target)
    return modules, parameters


def _fused_experts(model: Any) -> list[tuple[str, str]]:
    """The parameters that hold a matrix for each expert: their modules' names, and their own."""
    return [
        (owner, name)
        for owner, module in multimodal.text_modules(model).items()
        if "experts" in owner.split(".")
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3
    ]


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


def _unmatched(model: Any, targets: list[str]) -> list[str]:
    """PEFT moves a name that it maps onto fused experts from the config's modules to its parameters."""
    config = model.peft_config["default"]
    parameters = config.target_parameters or ()
    fused = bool(parameters) and all(_matched([target], model.targeted_parameter_names) for target in parameters)
    return [
        target
        for target in targets
        if not _matched([target], model.targeted_module_names) and not (fused and target not in config.target_modules)
    ]


def _has_targets(config: LoraConfig, model: Any, targets: Collection[str]) -> bool:
    """Whether a stored adapter lies on just the weights that these targets name."""
    if set(targets) == set(config.target_modules or ()):
        return True
    modules, parameters = _resolved(model, targets)
    names = [*_linear_layers(model), *(f"{owner}.{name}" for owner, name in _fused_experts(model))]
    stored = [*(config.target_modules or ()), *(config.target_parameters or ())]
    given = modules + parameters
    return all(_matched([target], names) for target in given) and _matched(given, names) == _matched(stored, names)


def _matched(targets: Collection[str], names: Collection[str]) -> set[str]:
    return {name for name in names if any(_matches(target, name) for target in targets)}


def _matches(target: str, name: str) -> bool:
    return f".{name}".endswith(f".{target}")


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
