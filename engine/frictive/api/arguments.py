"""Converts a Python caller's keywords to the values that the same flags would give."""

import json
import os
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from frictive.api.registry import ENVIRONMENTS, lookup
from frictive.data.reading.sources import as_sources
from frictive.errors import Mistakes, UserError
from frictive.methods import Online
from frictive.options import InMemory, Sources, field_types, nearest, takes_several, with_home
from frictive.rollout.episodes import environments
from frictive.rollout.rewards.parsing import as_specifications

T = TypeVar("T")


def split_settings(settings: Mapping[str, Any], *classes: type) -> list[dict[str, Any]]:
    """For each dataclass, the settings that are its fields, converted to their types."""
    known = [name for owner in classes for name in field_types(owner)]
    mistakes = Mistakes()
    parts: list[dict[str, Any]] = [{} for _ in classes]
    for name, value in settings.items():
        if name not in known:
            mistakes.add(f"{classes[0].__name__} has no setting {name!r}.{nearest(name, known)}")
        for owner, part in zip(classes, parts, strict=True):
            if name in field_types(owner):
                with mistakes.collecting():
                    part[name] = _convert(owner, name, value)
    mistakes.raise_any()
    return parts


def instantiate(owner: type[T], settings: Mapping[str, Any]) -> T:
    for field in fields(owner):  # type: ignore[arg-type]
        if field.init and field.default is MISSING and field.default_factory is MISSING and field.name not in settings:
            raise UserError(f"{owner.__name__} needs the setting {field.name!r}.")
    return owner(**settings)


def changed_fields(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that were not left at their defaults."""
    values = {field: getattr(instance, field.name) for field in fields(instance) if field.init}
    return {field.name: value for field, value in values.items() if value is not field.default}


def _convert(owner: type, name: str, value: Any) -> Any:
    hint = field_types(owner)[name]
    if hint == Sources or (hint == Sources | None and value is not None):
        return as_sources(name, value)
    if name == "reward" and issubclass(owner, Online):
        return tuple(map(with_home, as_specifications(value)))
    if name in ("tools", "environment") and issubclass(owner, Online):
        specifications = map(with_home, environments.as_specifications(name, value))
        return tuple(map(_with_built_in, specifications) if name == "environment" else specifications)
    if isinstance(value, str | os.PathLike):
        value = with_home(os.fspath(value))
    if takes_several(hint) and isinstance(value, str):
        value = (value,)
    elif name == "columns" and isinstance(value, Mapping):
        value = tuple(f"{ours}={theirs}" for ours, theirs in value.items())
    elif name == "request" and isinstance(value, Mapping):
        return json.dumps(dict(value), default=str)
    elif name == "time_limit" and isinstance(value, int | float):
        value = str(value)
    return _validate(name, value, hint)


def _with_built_in(specification: str) -> str:
    """Replaces the name of a built-in environment with its class."""
    if isinstance(specification, InMemory) or ".py" in specification:
        return specification
    return InMemory.named(specification, lookup(specification.rpartition("=")[2], ENVIRONMENTS, "environment"))


def _validate(name: str, value: Any, hint: Any) -> Any:
    """Converts a list to a tuple, 1 to 1.0 and text to a path. Text or True is refused where a number belongs."""
    shown = type(value).__name__ if name in ("request", "endpoint", "vllm") else f"{value!r:.60}"  # may be secret
    try:
        adapter = TypeAdapter(tuple[hint], config=ConfigDict(arbitrary_types_allowed=True))
        (converted,) = adapter.validate_python((value,))
    except ValidationError as error:
        raise UserError(f"{name} cannot be {shown}. {error.errors()[0]['msg']}.") from None
    if isinstance(value, str | bool) and isinstance(converted, int | float) and type(converted) is not type(value):
        raise UserError(f"{name} takes a value of type {type(converted).__name__}, not {shown}.")
    if isinstance(value, set | frozenset) and isinstance(converted, tuple):
        raise UserError(f"{name} takes a list. A set's order changes from one process to the next.")
    return converted
