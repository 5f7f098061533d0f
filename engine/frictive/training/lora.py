"""LoRA adapters: adding one, going on with one, merging it, and setting it aside."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from frictive.errors import UserError
from frictive.training import deferred
from frictive.training.settings import Settings
from frictive.training.source import Source
from frictive.tree.interface import replaced
from frictive.tree.scoring import head_of, is_reward_model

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


def add(model: Any, settings: Settings, scalar_head: bool) -> Any:
    config = LoraConfig(
        task_type="SEQ_CLS" if scalar_head else "CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        target_modules=list(settings.lora_targets) or _every_linear_layer(model),
    )
    try:
        return get_peft_model(model, config)
    except ValueError as error:
        raise UserError(f"--lora-targets: {error!s:.300}") from None


def _every_linear_layer(model: Any) -> str | list[str]:
    """For a mixture of experts, PEFT's shorthand would also adapt every expert and the router."""
    if not any(name.endswith(".experts") for name, _ in model.named_modules()):
        return "all-linear"
    return [name for name, one in model.named_modules() if isinstance(one, nn.Linear) and one is not head_of(model)]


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


def keep_start(model: Any, source: Source) -> None:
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
