"""Loading the policy, and choosing what of it trains."""

from functools import partial
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from safetensors import SafetensorError
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from frictive.errors import UserError
from frictive.training.settings import Settings
from frictive.training.source import Source

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def load(source: Source, dtype: torch.dtype, *, trainable_adapter: bool = False) -> Any:
    """The model in evaluation mode, where it stays: that turns off dropout and router noise in any architecture."""
    transformers.logging.disable_progress_bar()
    # SDPA, the default, would leave out a soft cap on attention.
    capped = getattr(source.config.get_text_config(), "attn_logit_softcapping", None)
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            source.base, dtype=dtype, attn_implementation="eager" if capped else None, output_loading_info=True
        )
    except (OSError, ValueError, SafetensorError) as error:
        raise UserError(f"{source.base} cannot be loaded as a causal language model: {error!s:.300}") from None
    if report["missing_keys"]:
        raise UserError(f"{source.base} has no weights for {', '.join(sorted(report['missing_keys'])[:3])}.")
    if source.adapter:
        model = PeftModel.from_pretrained(model, source.adapter, is_trainable=trainable_adapter)
    return model.eval()


def load_policy(source: Source, settings: Settings, dtype: torch.dtype) -> nn.Module:
    """The model as training starts. It then equals the reference, since a new adapter starts at zero."""
    if source.adapter and settings.lora_r:
        rank = getattr(PeftConfig.from_pretrained(source.adapter), "r", None)
        if rank != settings.lora_r:
            raise UserError(
                f"{source.adapter} is an adapter of rank {rank}. Pass --lora-r {rank} to go on training it, "
                "or --lora-r 0 to merge it and train all weights."
            )
    torch.manual_seed(settings.seed)
    model = load(source, dtype, trainable_adapter=True)
    if source.adapter and not settings.lora_r:
        model = model.merge_and_unload().requires_grad_()
    elif settings.lora_r and not source.adapter:
        model = _with_lora(model, settings)
    if settings.gradient_checkpointing:
        for layer in model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                _checkpoint(layer)
    return model.eval()


def _with_lora(model: Any, settings: Settings) -> nn.Module:
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_r,
        lora_alpha=settings.lora_alpha or 2 * settings.lora_r,
        target_modules=list(settings.lora_targets) or "all-linear",
    )
    try:
        return get_peft_model(model, config, autocast_adapter_dtype=False)  # DeepSpeed keeps the fp32 copy
    except ValueError as error:
        raise UserError(f"--lora-targets: {error!s:.300}") from None


def _checkpoint(layer: Any) -> None:
    """`transformers` checkpoints only in training mode."""
    forward = layer.forward
    layer.checkpoint_fn = partial(checkpoint, use_reentrant=False)  # under this name the tree finds it
    layer.forward = lambda *args, **kwargs: layer.checkpoint_fn(partial(forward, **kwargs), *args)
