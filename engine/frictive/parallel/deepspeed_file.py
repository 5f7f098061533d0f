"""Reads a DeepSpeed file. DeepSpeed takes many spellings of a setting, and here each gets the one that we look for."""

import json
import re
from difflib import get_close_matches
from typing import Any

import hjson
from pydantic import TypeAdapter, ValidationError

from frictive.data.reading.files import unique_keys
from frictive.errors import UserError

Config = dict[str, Any]

BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
SECTIONS = ("bf16", "bfloat16", "fp16", "zero_optimization", "optimizer", "scheduler", "data_types")
_KEYS = (*BATCH_SIZES, *SECTIONS, "gradient_clipping")  # the ones that we read, as well as DeepSpeed
_STAGE_3_KEYS = ("prefetch_bucket_size", "param_persistence_threshold", "max_reuse_distance")  # also with "stage3_"
_OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}
_SWITCHES = (
    "enabled",
    "adam_w_mode",
    "zero_quantized_gradients",
    "zero_quantized_nontrainable_weights",
    *_OLD_OFFLOADS,
)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def parse(text: str) -> Config:
    """Raises ValueError if the text is not JSON, and UserError if a setting is wrong."""
    try:
        content = json.loads(text, object_pairs_hook=unique_keys)
    except json.JSONDecodeError:
        # DeepSpeed's own parser allows comments and trailing commas. It makes 1 of 1.0, which would rename a run.
        content = hjson.loads(text, object_pairs_hook=unique_keys)
        if not content:
            raise
    if not isinstance(content, dict):
        raise UserError("the file must hold a JSON object.")
    for key in content.keys() - _KEYS:  # DeepSpeed passes over a key that it does not know
        for meant in get_close_matches(key.lower().strip(), _KEYS, 1, cutoff=0.85):
            raise UserError(f"DeepSpeed would ignore the key {key!r}. Did you mean {meant}?")
    config = {key: _typed(key, value) if key in _KEYS else value for key, value in content.items() if value is not None}
    _rename(config, "bfloat16", "bf16")
    _expand_sections(config)
    _respell_zero(config.get("zero_optimization", {}))
    for key in config.keys() & BATCH_SIZES:
        config[key] = _count(key, config[key])
    return config


def _typed(key: str, value: Any) -> Any:
    """The value with the numbers and booleans that were written as text."""
    if isinstance(value, dict):
        return {name: _typed(name, item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_typed(key, item) for item in value]
    word = value.strip().lower() if isinstance(value, str) and key != "nvme_path" else ""
    if word == "auto":
        return word
    if key in _SWITCHES or word in ("true", "false"):
        try:
            return TypeAdapter(bool).validate_python(word or value)
        except ValidationError:
            raise UserError(f'{key} must be true, false or "auto", not {value!r}.') from None
    if _NUMBER.fullmatch(word):
        return int(word) if word.lstrip("+-").isdigit() else float(word)
    return value


def _expand_sections(config: Config) -> None:
    if isinstance(config.get("zero_optimization"), bool):
        config["zero_optimization"] = {"stage": int(config["zero_optimization"])}
    for kind in ("bf16", "fp16"):
        if isinstance(config.get(kind), bool):
            config[kind] = {"enabled": config[kind]}
    for name in config.keys() & SECTIONS:
        if config[name] in ("auto", {}):
            del config[name]
        elif not isinstance(config[name], dict) or not isinstance(config[name].get("params", {}), dict):
            raise UserError(f"{name} must be an object of settings, not {config[name]!r}.")


def _respell_zero(zero: Config) -> None:
    for key in _STAGE_3_KEYS:
        _rename(zero, key, f"stage3_{key}")
    for old, new in _OLD_OFFLOADS.items():
        if zero.pop(old, None) is True:
            zero[old] = {"device": "cpu"}
            _rename(zero, old, new)
    if zero.get("stage", "auto") != "auto":
        if zero["stage"] not in range(4):
            raise UserError(f"zero_optimization.stage must be 0, 1, 2 or 3, not {zero['stage']!r}.")
        zero["stage"] = int(zero["stage"])
    for name in zero.keys() & _OLD_OFFLOADS.values():
        if not isinstance(zero[name], dict) or zero[name].get("device") not in (None, "auto", "none", "cpu", "nvme"):
            raise UserError(f'{name} must name a "device" of "none", "cpu" or "nvme", unlike {zero[name]!r}.')
    threshold = zero.get("stage3_param_persistence_threshold", "auto")
    if threshold != "auto" and not isinstance(threshold, int | float):
        raise UserError(f'stage3_param_persistence_threshold must be a number or "auto", not {threshold!r}.')


def _rename(section: Config, old: str, new: str) -> None:
    if old in section:
        if new in section:
            raise UserError(f"{new} is given twice, also as {old}. Keep one.")
        section[new] = section.pop(old)


def _count(key: str, value: Any) -> int | str:
    if value == "auto":
        return value
    if type(value) not in (int, float) or not (value >= 1 and value % 1 == 0):
        raise UserError(f'{key} must be a whole number above 0 or "auto", not {value!r}.')
    return int(value)
