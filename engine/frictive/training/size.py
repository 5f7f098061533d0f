"""What of a model's shape decides its memory, read from its config alone."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from frictive.errors import UserError
from frictive.training import pretrained
from frictive.training.models import architecture
from frictive.training.settings import Settings

ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "c_attn")


@dataclass(frozen=True)
class Size:
    weights: int
    trained: int
    active: int  # that one token meets in the layers
    largest: int  # tensor
    layers: int
    hidden: int
    vocabulary: int
    queries: int  # heads × head size
    keys: int
    mlp: int  # the width that one token passes through
    qk_norm: bool
    norms: int  # of the hidden state, in a layer
    family: str
    lora: bool
    trains_mlp: bool

    @classmethod
    def of(cls, config: Any, settings: Settings) -> "Size":
        kind, text = architecture(config), config.get_text_config()
        model = pretrained.on_meta(kind, text if kind.config_class is type(text) else config)
        sizes = [parameter.numel() for parameter in model.parameters()]
        targets = tuple(f".{target}" for target in settings.lora_targets)
        adapted = {
            name: settings.lora_r * sum(module.weight.shape)
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
            and (f".{name}".endswith(targets) if targets else module is not model.get_output_embeddings())
        }
        if settings.lora_r and not adapted:
            raise UserError(
                f"--lora-targets: the model has no linear layer named {' or '.join(settings.lora_targets)}."
            )

        def first(*names: str) -> int:
            values = (getattr(text, name, None) for name in names)
            return next((max(v) if isinstance(v, list) else v for v in values if v), 0)

        hidden, heads = text.hidden_size, first("num_attention_heads") or 1
        head_size = first("head_dim") or hidden // heads
        routed = first("num_experts_per_tok") * (first("moe_intermediate_size", "intermediate_size") + hidden)
        used = first("num_experts_per_tok") / (first("num_experts", "num_local_experts", "n_routed_experts") or 1)
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        hidden_norms = sum(
            "Norm" in type(module).__name__ and not name.endswith(("q_norm", "k_norm"))
            for name, module in model.get_decoder().named_modules()
        )
        return cls(
            weights=sum(sizes) + sum(adapted.values()),
            trained=sum(adapted.values()) if settings.lora_r else sum(sizes),
            active=int(
                sum(
                    p.numel() * (used if ".experts." in name else 1)
                    for name, p in model.named_parameters()
                    if p not in ends
                )
            ),
            largest=max(sizes),
            layers=text.num_hidden_layers,
            hidden=hidden,
            vocabulary=text.vocab_size,
            queries=heads * head_size,
            keys=(first("num_key_value_heads") or heads) * head_size,
            mlp=routed + first("shared_expert_intermediate_size") or first("intermediate_size") or 8 * hidden,
            qk_norm=any(name.endswith("q_norm") for name, _ in model.named_modules()),
            norms=max(1, hidden_norms // text.num_hidden_layers),
            family=text.model_type,
            lora=settings.lora_r > 0,
            trains_mlp=not settings.lora_r or any(not name.endswith(ATTENTION_INPUTS) for name in adapted),
        )
