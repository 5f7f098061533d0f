"""Detects a YAML file that was written for TRL, and translates it into flags."""

import os
import shlex
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from frictive.api.registry import METHODS, method_class
from frictive.cli.config_file import TYPO, spelling
from frictive.cli.setting import Given, Setting
from frictive.cli.trl import sources
from frictive.cli.trl.differences import differences
from frictive.cli.trl.trainers import FORMER_NAMES, TRAINERS, Trainer
from frictive.cli.trl.translation import Command, rules
from frictive.cli.trl.untranslated import HARMLESS, NOTED, REFUSED
from frictive.config import Settings
from frictive.errors import Mistakes, UserError
from frictive.methods import Method
from frictive.options import field_types, flag, nearest, with_home
from frictive.servers.addresses import without_login

TRANSLATED = [key for trainer in TRAINERS.values() for key in fields(trainer)]
KEYS = frozenset({*(key.name for key in TRANSLATED), *FORMER_NAMES, *HARMLESS, *NOTED, *REFUSED})


@dataclass(frozen=True)
class Translation:
    flags: dict[str, Given]
    notes: list[str]

    def summary(self) -> str:
        words = [without_login(word) for given in self.flags.values() for word in (given.flag, *given.words)]
        return "\n".join([f"It stands for {shlex.join(words)}", *(f"  - {note}" for note in self.notes)])


def only_in_trl(names: Iterable[str], settings: Collection[str]) -> list[str]:
    """The keys that only TRL uses. A file with any of them is read as TRL's."""
    candidates = [name for name in names if spelling(name) in KEYS and spelling(name) not in settings]
    return [name for name in candidates if spelling(name) not in _our_names()]


def could_be_trls(names: Collection[str]) -> bool:
    return bool(names) and all(spelling(name) in KEYS for name in names)


def advice(name: str, settings: Collection[str]) -> str:
    """A sentence to add to an error message when the user wrote TRL's name for one of our flags."""
    key = current_name(name)
    if ours := _counterpart(key, settings):
        return f" That is TRL's name. Here, see {flag(ours)}."
    if not only_in_trl([key], settings):
        return ""
    if fixed := REFUSED.get(key):
        return f" That is TRL's option. In Frictive, {fixed.behaviour}."
    return " That is TRL's option. Leave it out, or pass it together with a --config file written for TRL."


def translate(
    content: Mapping[str, Any],
    method: type[Method] | None,
    flags: Mapping[str, Given],
    settings: Mapping[str, Setting],
    mistakes: Mistakes,
) -> Translation:
    """Translates the `settings` that `flags` do not set. Without a method, the trainer is inferred from the keys."""
    written = _respelled(content, mistakes)
    _check_unmixed(written, settings, mistakes)
    trainer = _trainer(method, written)
    keys = _typed(trainer, written, mistakes)
    os.environ.update(keys.env or {})
    words = {name: given.words for name, given in flags.items()}
    model = " ".join(words.get("model", ())) or sources.model(keys.model_name_or_path) or Settings.model
    command = Command(with_home(model), words, _ranks(words, settings))

    translated: dict[str, Given] = {}
    for name, rule in rules(trainer).items():
        with mistakes.collecting():
            if name in flags or name not in settings or (value := rule(keys, command)) is None:
                continue
            origins = [
                key.name for key in fields(trainer) if key.metadata.get("setting") == name and key.name in written
            ]
            if origins or value != settings[name].field.default:
                translated[name] = _as_given(name, value, " or ".join(origins))
    for key, value in written.items():
        with mistakes.collecting():
            if key in field_types(trainer):
                continue
            if key in settings and key in KEYS:  # such as the beta of a method that TRL does not have
                translated |= {} if value is None or key in flags else {key: _as_given(key, value, key)}
            else:
                _check_untranslated(key, value, keys, command, settings)
    return Translation(translated, [*command.notes, *differences(keys, written)])


@cache
def _our_names() -> frozenset[str]:
    owners: list[type] = [Settings, *map(method_class, METHODS)]
    return frozenset(name for owner in owners for name in field_types(owner))


def _respelled(content: Mapping[str, Any], mistakes: Mistakes) -> dict[str, Any]:
    written: dict[str, Any] = {}
    for key, value in content.items():
        name = current_name(key)
        if name in written:
            mistakes.add(f"{name} is given twice, once as {key}. Keep one.")
        written[name] = value
    return written


def current_name(key: str) -> str:
    return FORMER_NAMES.get(spelling(key), spelling(key))


def _check_unmixed(written: Collection[str], settings: Collection[str], mistakes: Mistakes) -> None:
    """Refuses a file with both TRL's keys and ours, since it is unclear whose defaults should apply."""
    if ours := [key for key in written if key not in KEYS and (key in settings or key in _our_names())]:
        theirs = [(key, _counterpart(key, settings)) for key in only_in_trl(written, settings)]
        listed = ", ".join(f"{key} for {setting}" if setting else key for key, setting in theirs)
        mistakes.add(
            f"it mixes Frictive's keys ({', '.join(ours)}) with TRL's ({listed}). "
            "Write it with one kind only. Frictive's settings can also be passed as flags."
        )


def _counterpart(key: str, settings: Collection[str]) -> str | None:
    targets = (item.metadata.get("setting") for item in TRANSLATED if item.name == key)
    return next((setting for setting in targets if setting in settings), None)


def _trainer(method: type[Method] | None, written: Mapping[str, Any]) -> type[Trainer]:
    if method:
        return next(TRAINERS[parent.__name__] for parent in method.__mro__ if _is_built_in(parent))
    return max(TRAINERS.values(), key=lambda trainer: len(_converted(trainer, written)[0]))


def _is_built_in(method: type) -> bool:
    return method.__name__ in TRAINERS and method.__module__.startswith("frictive.")


def _typed(trainer: type[Trainer], written: Mapping[str, Any], mistakes: Mistakes) -> Trainer:
    values, faults = _converted(trainer, written)
    for fault in faults:
        mistakes.add(fault)
    return trainer(**values)


def _converted(trainer: type[Trainer], written: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Parses the trainer's keys and collects any mistakes. A null is dropped if its key does not accept one."""
    values: dict[str, Any] = {}
    faults: list[str] = []
    for key, hint in field_types(trainer, with_bounds=True).items():
        if key not in written:
            continue
        try:
            adapter = TypeAdapter(tuple[hint], config=ConfigDict(extra="forbid"))  # type: ignore[valid-type]
            (values[key],) = adapter.validate_python((written[key],))
        except ValidationError as error:
            if written[key] is not None:
                faults.append(_fault(key, written[key], error))
    return values, faults


def _fault(key: str, value: Any, error: ValidationError) -> str:
    """A list or a mapping may hold a secret, so the message gives only the position of the bad value."""
    first = error.errors()[0]
    if isinstance(value, str):
        return f"{key} cannot be {value!r:.60}. {first['msg']}."
    place = f", at {first['loc'][-1]}" if isinstance(value, list) and len(first["loc"]) > 2 else ""
    return f"{key} cannot be read{place}. {first['msg']}."


def _ranks(flags: Mapping[str, list[str]], settings: Collection[str]) -> int:
    if "gpus" in settings:  # a plan for another machine
        word = "".join(flags.get("gpus", ()))
        return max(int(word), 1) if word.isdecimal() else 1
    from frictive import distributed  # it imports torch

    return distributed.world_size()


def _as_given(name: str, value: Any, key: str) -> Given:
    if isinstance(value, bool):
        return Given(flag(name if value else f"no_{name}"), [], key)
    return Given(flag(name), [with_home(str(item)) for item in (value if isinstance(value, list) else [value])], key)


def _check_untranslated(key: str, value: Any, keys: Trainer, command: Command, settings: Collection[str]) -> None:
    if key in HARMLESS:
        return
    if fixed := NOTED.get(key) or REFUSED.get(key):
        if fixed.allows(value) or (fixed.only_with and not getattr(keys, fixed.only_with, False)):
            return
        if key in REFUSED:
            raise UserError(f"{key} is not supported as it is set: {fixed.behaviour}.")
        command.notes.append(f"{key}: {fixed.behaviour}.")
    elif key in KEYS:
        owners = [name.lower() for name, trainer in TRAINERS.items() if key in field_types(trainer)]
        raise UserError(f"{key} is not a key of this method, but of {', '.join(filter(METHODS.get, owners))}.")
    elif key not in settings and key not in _our_names():  # `_check_unmixed` names those
        usable = [*field_types(type(keys)), *HARMLESS, *NOTED, *REFUSED]
        raise UserError(f"unknown key {key!r}.{nearest(key, usable, TYPO)}")
