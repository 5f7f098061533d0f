"""A stored PEFT adapter: putting it on its base model, and merging it."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from frictive.errors import UserError
from frictive.models import bitsandbytes_import, lazy_weights, multimodal  # noqa: F401  (before PEFT imports it)
from frictive.models.source import Source
from frictive.tree.scoring import head_of, is_reward_model

# Whatever these are, LoRA's layers neither read nor change a base weight until they are merged.
PLAIN_SETTINGS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "lora_dropout", "fan_in_fan_out", "bias"),
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "init_lora_weights"),
}
WRAPPED = r"\.modules_to_save\.|\.token_adapter\.trainable_tokens_delta"  # in the names of trained copies


def attach(model: Any, source: Source) -> PeftModel:
    """The model with the source's adapter. Its stored tensors and its layers must match one to one."""
    config = _config(model, source)
    if not _is_plain_lora(config):
        lazy_weights.read_in(model, model.parameters())
    elif config.modules_to_save or any(".lora_" not in name for name in source.adapter_tensors()):
        lazy_weights.read_in(model, _overwritten(model, config))
    if source.vocab_size != model.config.get_text_config().vocab_size:
        _resize(model, source.vocab_size)
    adapted = inject(model, config)
    _fill(adapted, source, "default")
    return adapted


def attach_shapes(model: Any, source: Source) -> PeftModel | None:
    """For a model on the meta device. None if setting up the source's adapter would need the model's weights."""
    config = _config(model, source)
    return inject(model, config) if _is_plain_lora(config) else None


def attach_copy(model: PeftModel, source: Source, name: str) -> None:
    """The source's adapter once more, frozen and not active."""
    config = _config(model, source)
    config.inference_mode = True
    model.add_adapter(name, config)
    _fill(model, source, name)


def inject(model: Any, config: Any) -> Any:
    """`get_peft_model`, which shortens a long list of targets. Next to experts, the short names would mean them too."""
    targets = getattr(config, "target_modules", None)
    parameters = set(getattr(config, "target_parameters", None) or ())
    adapted = get_peft_model(model, config)
    mapped_onto_experts = set(getattr(config, "target_parameters", None) or ()) - parameters
    if isinstance(targets, set) and has_experts(model) and not mapped_onto_experts:
        config.target_modules = targets
    return adapted


def has_experts(model: nn.Module) -> bool:
    return any(name.endswith(".experts") for name, _ in model.named_modules())


def _config(model: nn.Module, source: Source) -> Any:
    """It may have been written for another class of the checkpoint, such as a multimodal model's text model."""
    config: Any = PeftConfig.from_pretrained(str(source.adapter))
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ValueError("what it does depends on a token's place, so it can be neither merged nor scored on a tree")
    config.base_model_name_or_path = source.base
    config.inference_mode = type(config) is not LoraConfig
    rename = partial(multimodal.renamed, patterns=multimodal.renamings(model))
    stored = [name.removeprefix(multimodal.PEFT_PREFIX) for name in source.adapter_tensors()]
    names = list(map(rename, stored))
    if names != stored:
        if isinstance(getattr(config, "target_modules", None), str) and isinstance(config, LoraConfig):
            config.target_modules = {name.partition(".lora_")[0] for name in names if ".lora_" in name}
        for setting in ("target_modules", "target_parameters", "exclude_modules", "modules_to_save"):
            value = getattr(config, setting, None)
            if isinstance(value, set | list):
                setattr(config, setting, type(value)(map(rename, value)))
        for setting in ("rank_pattern", "alpha_pattern"):
            if value := getattr(config, setting, None):
                setattr(config, setting, {rename(pattern): number for pattern, number in value.items()})
    towers = multimodal.towers_pattern(model)
    if towers and hasattr(config, "exclude_modules") and not any(re.fullmatch(towers, name) for name in names):
        excluded = config.exclude_modules or ()
        own = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in excluded]
        config.exclude_modules = "|".join([towers, *(pattern for pattern in own if pattern != towers)])
    return config


def _is_plain_lora(config: Any) -> bool:
    if type(config) is not LoraConfig or config.init_lora_weights not in (True, False, "gaussian"):
        return False
    usual = asdict(LoraConfig())
    return all(name in PLAIN_SETTINGS or value == usual[name] for name, value in asdict(config).items())


def _overwritten(model: Any, config: Any) -> Iterable[Tensor]:
    """The base's weights that PEFT may copy or overwrite, so that they cannot stay on disk."""
    copied = tuple(config.modules_to_save or ())
    ends = (model.get_input_embeddings(), head_of(model))
    for name, module in model.named_modules():
        if module in ends or name.endswith(copied):
            yield from module.parameters()
    yield from (parameter for name, parameter in model.named_parameters() if name.endswith("bias"))


@torch.no_grad()
def _resize(model: Any, vocab_size: int) -> None:
    """A new token's row that the adapter does not hold is the mean of the others, as `transformers` makes it."""
    before = model.config.get_text_config().vocab_size
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    for module in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        module.weight[before:] = module.weight[:before].mean(0)


def _fill(model: PeftModel, source: Source, name: str) -> None:
    report = model.load_adapter(
        str(source.adapter),
        name,
        is_trainable=not model.peft_config[name].inference_mode,
        torch_device="cpu",
        key_mapping=multimodal.renamings(model),
        strict_adapter_check="ignore",
    )
    if unexpected := [key for key in report.unexpected_keys if not _is_second_copy(model, key)]:
        raise ValueError(f"its base model {source.base} has no place for {min(unexpected)}")
    # PEFT reads a name such as `up_proj` as meaning the fused experts too. What it adds to them starts at zero.
    implied = not getattr(PeftConfig.from_pretrained(str(source.adapter)), "target_parameters", None)
    for key in report.missing_keys:
        if not (implied and ".lora_" in key and isinstance(model.get_submodule(key.split(".lora_")[0]), ParamWrapper)):
            raise ValueError(f"it has no weights for {key}")


def _is_second_copy(model: PeftModel, key: str) -> bool:
    """With the embeddings, PEFT saves what wraps them once more, under names that it does not read back."""
    owner, *wrapper = re.split(WRAPPED, key)
    return bool(wrapper) and isinstance(dict(model.named_modules()).get(owner), AuxiliaryTrainingWrapper)


def changed_by(model: PeftModel, source: Source) -> set[str]:
    """The names of the base model's tensors that merging may change."""
    inner = model.get_base_model()
    layers = tuple(
        f"{name}."
        for name, module in inner.named_modules()
        if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper)
    )
    patterns = multimodal.renamings(model)
    held = {_unwrapped(multimodal.renamed(name, patterns)) for name in source.adapter_tensors()}
    tensors = inner.state_dict(keep_vars=True)
    changed = {id(tensor) for name, tensor in tensors.items() if name.startswith(layers) or name in held}
    if source.vocab_size != source.config.get_text_config().vocab_size:
        changed |= {id(weight) for end in (inner.get_input_embeddings(), head_of(inner)) for weight in end.parameters()}
    return {_unwrapped(name) for name, tensor in tensors.items() if id(tensor) in changed}


def _unwrapped(name: str) -> str:
    return re.sub(r"\.(base_layer|token_adapter|original_module)\b", "", name.removeprefix(multimodal.PEFT_PREFIX))


def merge(model: PeftModel) -> Any:
    """The base model with the adapter added in. A lazy weight stays lazy, and its sum is then fp32."""
    was_tied = _untie(model.get_base_model())
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            base = layer.get_base_layer()
            name = getattr(layer, "parameter_name", "weight")
            weight = getattr(base, name, None)
            if isinstance(weight, lazy_weights.LazyTensor):
                merged = lazy_weights.LazyTensor(weight, partial(_merged, weight, layer), torch.float32)
                setattr(base, name, nn.Parameter(merged, requires_grad=False))
                layer.set_adapter([])  # so PEFT has nothing left to merge here, and only unloads the layer
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
            result = model.merge_and_unload()
    except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
        raise UserError(f"PEFT cannot merge this adapter: {error!s:.300}") from None
    if was_tied:
        _tie_if_equal(result)
    return result


def _merged(weight: Tensor, layer: Any) -> Tensor:
    return lazy_weights.read(weight).float() + layer.get_delta_weight("default").detach().to("cpu", torch.float32)


def _untie(inner: Any) -> bool:
    """An update to the embeddings must not reach the head that shares their weight, nor the other way round."""
    if is_reward_model(inner):
        return False
    embeddings = set(inner.get_input_embeddings().parameters())
    owners = [
        module
        for module in head_of(inner).modules()
        if dict(module.named_parameters(recurse=False)).get("weight") in embeddings
    ]
    for module in owners:
        module.weight = nn.Parameter(module.weight.detach().clone(), requires_grad=False)
    return bool(owners)


def _tie_if_equal(model: Any) -> None:
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    equal = torch.equal(lazy_weights.read(embeddings.weight).float(), lazy_weights.read(head.weight).float())
    if equal:
        head.weight = embeddings.weight
    model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = equal
