"""Which parts of a model handle text. The rest of a multimodal model, such as its vision tower, never trains."""

import re
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from frictive.tree.scoring import head_of, is_reward_model, language_model

PEFT_PREFIX = "base_model.model."
# Where a decoder lies in the classes that one checkpoint may be loaded as, in this release of transformers or earlier.
DECODER_PATHS = ("model.language_model", "language_model.model", "model")


def decoder_path(model: nn.Module) -> str:
    """The name of the module that holds a multimodal model's text layers, or "" for a model of text alone."""
    inner = language_model(model)
    if "text_config" not in inner.config.sub_configs:
        return ""
    return _path(inner, inner.get_input_embeddings()).rpartition(".")[0]


def towers(model: nn.Module) -> dict[str, nn.Module]:
    """The modules beside the decoder and the head, by name."""
    inner = language_model(model)
    decoder = decoder_path(model)
    steps = decoder.split(".") if decoder else []
    ancestors = [".".join(steps[:depth]) for depth in range(len(steps))]
    beside = {
        f"{ancestor}.{name}".lstrip("."): child
        for ancestor in ancestors
        for name, child in inner.get_submodule(ancestor).named_children()
    }
    text = {decoder, *ancestors, _path(inner, head_of(inner)), "value_head"}
    return {name: module for name, module in beside.items() if name not in text}


def text_modules(model: nn.Module) -> dict[str, nn.Module]:
    """By their names in the `transformers` model."""
    others = tuple(f"{name}." for name in towers(model))
    return {name: module for name, module in language_model(model).named_modules() if not f"{name}.".startswith(others)}


def towers_pattern(model: nn.Module) -> str | None:
    """Matches the name of every module in a tower."""
    names = "|".join(map(re.escape, towers(model)))
    return rf"({names})(\..*)?" if names else None


def renamings(model: nn.Module) -> dict[str, str]:
    """Patterns and their replacements, which turn a name in another class of this checkpoint into the model's own."""
    inner = language_model(model)
    decoder = decoder_path(inner) or "model"
    if decoder not in DECODER_PATHS or decoder not in dict(inner.named_modules()):
        return {}
    children = "|".join(name for name, _ in inner.get_submodule(decoder).named_children())
    patterns = {rf"^({'|'.join(map(re.escape, DECODER_PATHS))})\.(?=({children})\b)": f"{decoder}."}
    if not is_reward_model(inner):
        patterns[r"^(language_model\.)?lm_head\b"] = _path(inner, head_of(inner))
    for name, tower in towers(inner).items():
        unwrapped = "" if hasattr(tower, "vision_model") else r"(vision_model\.)?"
        patterns[rf"^(model\.)?{name.rpartition('.')[2]}\.{unwrapped}"] = f"{name}."
    return patterns


def renamed(name: str, patterns: dict[str, str]) -> str:
    """By the first pattern that matches, as PEFT applies a `key_mapping`."""
    prefix = PEFT_PREFIX if name.startswith(PEFT_PREFIX) else ""
    for pattern, replacement in patterns.items():
        result, count = re.subn(pattern, replacement, name.removeprefix(prefix))
        if count:
            return prefix + result
    return name


def state_renamings(model: nn.Module) -> dict[str, str]:
    """A checkpoint's optimiser state names each weight as the class that `AutoModelForCausalLM` loads does."""
    inner: Any = language_model(model)
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(inner.config), type(inner))
    decoder = decoder_path(inner)
    if not decoder or is_reward_model(inner) or isinstance(inner.config, causal.config_class):
        return {}
    return {rf"^{re.escape(decoder)}\.": "model.", rf"^{re.escape(_path(inner, head_of(inner)))}\.": "lm_head."}


def _path(model: nn.Module, wanted: nn.Module) -> str:
    return next(name for name, module in model.named_modules() if module is wanted)
