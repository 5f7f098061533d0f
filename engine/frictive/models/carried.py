"""What goes from a checkpoint into the saved model as it is: tensors that do not change, and the processor's files."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from frictive.models import adapters, lazy_weights, multimodal, pretrained, quantization
from frictive.models.source import Source
from frictive.tree.scoring import is_reward_model, language_model

# What a quantised checkpoint stores of a weight besides, or in place of, the weight.
PACKED = r"_(blocks|scales)$"
SCALES = r"\.(weight_scale_inv|q?scale|qscale_weight|(activation|input)_scale|qscale_act|scales|qbiases)$"


@dataclass(frozen=True)
class Carried:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by their names in the checkpoint
    omitted: frozenset[str] = frozenset()  # names of the model's own tensors that are not to be saved
    files: dict[str, bytes] = field(default_factory=dict)
    in_fp32: bool = False  # it came in fp32 and trains in 16 bits, so its master weights are saved

    def __deepcopy__(self, _: Any) -> "Carried":
        return self

    def pinned(self) -> "Carried":
        """With its files mapped into memory, so that a run can still be saved after they have been deleted."""
        return replace(self, tensors={name: lazy_weights.read(tensor) for name, tensor in self.tensors.items()})

    def read(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, lazy_weights.read(tensor).clone()) for name, tensor in self.tensors.items())


def of(model: nn.Module) -> Carried:
    return getattr(language_model(model), "carried", Carried())


def for_adapter(model: nn.Module, source: Source) -> Carried:
    """An adapter may hold weights that do not train, such as the embeddings of added tokens."""
    patterns = multimodal.renamings(model)
    stored = source.adapter_tensors()
    frozen = [name for name in stored if not re.search(rf"\.lora_|{adapters.WRAPPED}", name)]
    tensors = {multimodal.renamed(name, patterns): stored[name] for name in frozen}
    return Carried(tensors, files=source.carried_files())


def for_model(model: Any, source: Source, changed: Collection[str], copied: Collection[str]) -> Carried:
    """Of the model's tensors, those named in `copied` are saved from the checkpoint, unless they are `changed`.

    So are the checkpoint's tensors that the class does not load, such as layers for predicting several tokens.
    """
    stored = quantization.stored_weights(source)
    targets = targets_of(model, source, stored)
    loaded = set(targets.values())
    towers = tuple(f"{name}." for name in multimodal.towers(model))
    absent = {name for name in model.state_dict() if name.startswith(towers) and name not in loaded}
    unchanged = set() if pretrained.is_dequantized(source.config) else (loaded & {*copied}) - {*changed}
    same_class = is_reward_model(model) == source.base_is_reward_model
    tensors = {name: stored[name] for name in stored if (targets[name] in unchanged if name in targets else same_class)}
    if pretrained.is_dequantized(source.config):
        tensors = _without_fp8(tensors, source.config.quantization_config.get("weight_block_size"))
    return Carried(tensors, frozenset(unchanged | absent), source.carried_files())


def targets_of(model: Any, source: Source, names: Collection[str]) -> dict[str, str]:
    """For each of a checkpoint's tensors that the model loads, the name of the model's tensor that it goes into."""
    own = model.state_dict(keep_vars=True)
    conversions = get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    dequantized = pretrained.is_dequantized(source.config)
    targets: dict[str, str] = {}
    for name in sorted(names):
        weight = re.sub(SCALES, ".weight", re.sub(PACKED, "", name)) if dequantized else name
        for candidate in dict.fromkeys((name, weight)):
            for rules in ((renamings, converters), ([], [])):  # in the order in which `transformers` tries them
                target, _ = rename_source_key(candidate, *rules, model.base_model_prefix, own)
                if target in own:
                    targets.setdefault(name, target)
    return targets


def _without_fp8(tensors: dict[str, Tensor], block: list[int] | None) -> dict[str, Tensor]:
    """The saved config names no quantisation, so each weight takes its scale in."""
    plain = dict(tensors)
    for name, weight in tensors.items():
        if weight.dtype == torch.float8_e4m3fn and (scale := plain.pop(f"{name}_scale_inv", None)) is not None:
            like = torch.empty(weight.shape, dtype=torch.bfloat16, device="meta")
            plain[name] = lazy_weights.LazyTensor(like, partial(_scaled, weight, scale, block))
    return plain


def _scaled(weight: Tensor, scale: Tensor, block: list[int] | None) -> Tensor:
    scale = lazy_weights.read(scale).float()
    if block and scale.dim() > 1:
        scale = scale.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        scale = scale[..., : weight.shape[-2], : weight.shape[-1]]
    return (lazy_weights.read(weight).float() * scale).bfloat16()
