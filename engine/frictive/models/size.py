"""What of a model's shape decides its memory, measured on the model as the meta device builds it, without weights."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from frictive.config import Settings
from frictive.models import adapters, loading, lora, multimodal, pretrained, quantization
from frictive.models.layers.experts import is_grouped
from frictive.models.source import Source
from frictive.tree.mixers.memory import PathMemory, path_memory

ATTENTION_INPUTS = ("q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj", "c_attn")
QKV = ("q_", "k_", "v_")


@dataclass(frozen=True)
class Size:
    weights: int
    trained: int
    active: int  # that one token meets in the layers
    largest: int  # tensor
    kept_in_fp32: int  # weights that stay in fp32 in a 16-bit run, and are never sharded
    quantizable: int  # weights of the layers that bitsandbytes takes
    quantized_bytes: int  # that those take in 4 bits
    is_quantized: bool
    layers: int
    hidden: int
    vocab_size: int
    queries: int  # heads × head size, in the widest layer
    keys: int
    mlp: int  # the width that one token passes through
    qk_norm: bool
    norms: int  # of the hidden state, in a layer
    attention_layers: int
    mixer_layers: int  # that have a recurrent or convolutional mixer
    mixer: int  # the width of its projections, in and out
    path_memory: PathMemory
    family: str
    lora: bool
    trains_mlp: bool
    sparsity: float  # the layers' weights over the active ones: 1 without experts
    router_logits: int  # of one token, in all layers
    expert_adapters: int  # weights in the adapters of fused experts
    copied_experts: int  # weights that PEFT copies to add an adapter to them, where ours is not the code that runs

    @classmethod
    def of(cls, config: Any, settings: Settings, *, source: Source | None = None, resuming: bool = False) -> "Size":
        """If the `source` has an adapter that goes on training, that one is counted."""
        dtype = loading.DTYPES[settings.precision or "bf16"]
        model = loading.on_meta(config, dtype)
        modules = multimodal.text_modules(model)
        layers = loading.text_layers(model) or _longest_list(modules)
        hidden = model.config.get_text_config().hidden_size
        widths = [_Widths.of(layer, hidden, model.config.get_text_config()) for layer in layers]
        hidden_norms = sum(
            "Norm" in type(module).__name__ and not name.endswith(("q_norm", "k_norm"))
            for name, module in modules.items()
        )
        widest = max(widths, key=lambda width: width.projected)
        mixing = path_memory(widest.mixer, hidden, widest.projected, dtype) if widest.mixer else PathMemory()
        quantizable = _count(model.get_submodule(name).weight for name in quantization.layer_names(model, config))
        shape = {
            "active": sum(width.active for width in widths),
            "sparsity": sum(_count(layer.parameters()) for layer in layers) / sum(width.active for width in widths),
            "router_logits": sum(width.experts for width in widths),
            "largest": max(parameter.numel() for parameter in model.parameters()),
            "kept_in_fp32": pretrained.kept_in_fp32(model, dtype),
            "quantizable": quantizable,
            "quantized_bytes": int(quantizable * quantization.bytes_per_weight(config)),
            "is_quantized": bool(source.quantize if source else settings.quantize),
            "layers": len(layers),
            "hidden": hidden,
            "vocab_size": len(model.get_input_embeddings().weight),
            "queries": max(width.queries for width in widths) or hidden,
            "keys": max(width.keys for width in widths) or hidden,
            "mlp": max(width.mlp for width in widths),
            "qk_norm": any(name.endswith("q_norm") for name in modules),
            "norms": max(1, hidden_norms // len(layers)),
            "attention_layers": sum(bool(width.queries or not width.mixer) for width in widths),
            "mixer_layers": sum(bool(width.mixer) for width in widths),
            "mixer": widest.projected + widest.mixed,
            "path_memory": mixing,
            "family": model.config.get_text_config().model_type,
        }
        if settings.lora_r:
            model = _with_adapter(model, settings, source, resuming)
        loading.freeze_towers(model)
        adapted = [name for name, module in model.named_modules() if isinstance(module, LoraLayer)]
        wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
        factors = [factor for wrapper in wrappers for factor in (wrapper.lora_A, wrapper.lora_B)]
        return cls(
            weights=_count(model.parameters()),
            trained=_count(parameter for parameter in model.parameters() if parameter.requires_grad),
            expert_adapters=sum(_count(factor.parameters()) for factor in factors),
            copied_experts=_count(wrapper.get_param() for wrapper in wrappers if not is_grouped(wrapper)),
            lora=settings.lora_r > 0,
            trains_mlp=not settings.lora_r or any(not name.endswith(ATTENTION_INPUTS) for name in adapted),
            **shape,
        )

    @classmethod
    def of_frozen(cls, source: Source, settings: Settings) -> "Size":
        """A model that only scores, in a run with these settings."""
        size = cls.of(source.config, Settings(precision=settings.precision), source=source)
        return replace(size, trained=0, lora=True, trains_mlp=False)

    @property
    def quantization_note(self) -> str:
        note = f"{self.quantizable:,} weights are in 4 bits, which is {self.quantizable / self.weights:.0%} of them."
        if self.sparsity > 1 and 2 * self.quantizable < self.weights:
            note += " bitsandbytes cannot quantise fused experts, so this model saves little memory."
        return note


@dataclass
class _Widths:
    """Of one layer. A block's width is what its output projection takes in."""

    active: int
    queries: int = 0
    keys: int = 0
    mixer: nn.Module | None = None
    projected: int = 0  # what the mixer's input projections give
    mixed: int = 0  # what its output projection takes
    mlp: int = 0
    experts: int = 0

    @classmethod
    def of(cls, layer: nn.Module, hidden: int, config: Any) -> "_Widths":
        widths = cls(active=_count(layer.parameters()))
        experts = [module for name, module in layer.named_modules() if name.rpartition(".")[2] == "experts"]
        for module in experts:
            widths._add_experts(module, _experts_per_token(layer, config), hidden)
        within_experts = {inner for module in experts for inner in module.modules()}
        for block in (module for module in layer.modules() if module not in within_experts):
            widths._add_block(block, hidden, config)
        return widths

    def _add_experts(self, experts: nn.Module, used: int, hidden: int) -> None:
        weights = [parameter for parameter in experts.parameters() if parameter.dim() > 1]
        count = len(weights[0]) if weights[0].dim() == 3 else len(list(experts.children())) or used
        total = _count(experts.parameters())
        self.experts += count
        self.active -= total - total * used // count
        self.mlp += used * (total // (3 * count * hidden) + hidden)  # each expert is given its own copy of the token

    def _add_block(self, block: nn.Module, hidden: int, config: Any) -> None:
        linears = {
            name: child.weight.shape[:: -1 if isinstance(child, nn.Linear) else 1]  # inputs, outputs
            for name, child in block.named_children()
            if isinstance(child, nn.Linear | Conv1D)
        }
        leaving = [name for name, (_, outputs) in linears.items() if outputs == hidden and name[:2] not in QKV]
        if len(linears) < 2 or not leaving:
            return
        width = linears.pop(leaving[-1])[0]
        projected = sum(outputs for _, outputs in linears.values())
        if _is_mixer(block, config):
            self.mixer = block
            self.projected += projected
            self.mixed += width
        elif "Attention" in type(block).__name__:
            self.queries += width
            self.keys += linears["k_proj"][1] if "k_proj" in linears else max(projected - width, 0) // 2
        else:
            self.mlp += width


def _is_mixer(block: Any, config: Any) -> bool:
    """The probe would need weights. A mixer has a convolution, or is the attention of a linear attention layer."""
    if any(isinstance(child, nn.Conv1d) for child in block.children()):
        return True
    kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
    return "Attention" in type(block).__name__ and kinds.get(getattr(block, "layer_idx", -1)) == "linear_attention"


def _with_adapter(model: Any, settings: Settings, source: Source | None, resuming: bool) -> nn.Module:
    with torch.device("meta"):
        if source and source.adapter:
            with loading.refusing_load_errors(source, type(model)):
                if adapted := adapters.attach_shapes(model, source):
                    return adapted
        return lora.add(model, settings, scalar_head=False, resuming=resuming)


def _count(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters)


def _experts_per_token(layer: nn.Module, config: Any) -> int:
    """Routers keep it under one of these names, or read it from the config."""
    owners = [*layer.modules(), config]
    values = (
        getattr(owner, name, None) for owner in owners for name in ("top_k", "num_experts_per_tok", "top_k_experts")
    )
    return next((value for value in values if isinstance(value, int)), 1)


def _longest_list(modules: dict[str, nn.Module]) -> list[Any]:
    """The layers of an architecture that cannot be checkpointed."""
    return max((list(module) for module in modules.values() if isinstance(module, nn.ModuleList)), key=len)
