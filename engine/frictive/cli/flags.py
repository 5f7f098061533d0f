"""Flags from frozen dataclasses, and the same settings from a YAML file."""

import difflib
import inspect
import sys
from dataclasses import fields, make_dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, get_origin

import tyro
import yaml

from frictive.errors import UserError
from frictive.methods import METHODS, Method
from frictive.plugins import module_at
from frictive.training.settings import flag

CONFIG = Annotated[Path | None, tyro.conf.arg(help="A YAML file of these same settings. Flags win.")]


def parse(
    program: str, arguments: list[str], *kinds: type, ignore_other_keys: bool = False
) -> tuple[list[Any], set[str]]:
    """One instance of each dataclass, and the names of the settings that the user gave.

    With `ignore_other_keys`, a YAML file may also hold the settings of a method.
    """
    known = {field.name: field for kind in kinds for field in fields(kind)}
    arguments = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    arguments = _joined(arguments, {name for name, field in known.items() if get_origin(field.type) is tuple})
    given = {_name(word) for word in arguments if word.startswith("--")}
    if "--config" in arguments[:-1]:
        flagged = set(given)
        path = Path(arguments[arguments.index("--config") + 1])
        others = {field.name: field for kind in METHODS.values() for field in fields(kind) if ignore_other_keys}
        for name, value in _read_config(path, others | known).items():
            if name in known and name not in given and (name, "epochs" in flagged) != ("max_steps", True):
                arguments += _as_flags(name, value)
                given.add(name)
    for name in given - {*known, "config", "help"}:
        raise UserError(f"Unknown flag {flag(name)}.{_nearest(flag(name), map(flag, known))} See {program} --help.")

    groups = [(f"{kind.__name__.lower()}_options", kind) for kind in kinds]
    everything = make_dataclass("Flags", [*groups, ("config", CONFIG, None)], frozen=True)
    parsed: Any = tyro.cli(
        everything,
        args=arguments,
        prog=program,
        description=inspect.getdoc(kinds[0]),
        config=(tyro.conf.OmitArgPrefixes,),
    )
    return [getattr(parsed, name) for name, _ in groups], given


def method_named(program: str, arguments: list[str]) -> type[Method]:
    """The first argument: a built-in method, or a Python file that defines one."""
    name = arguments[0] if arguments else ""
    usage = f"usage: {program} {{{','.join(METHODS)},FILE.py}} [--help]"
    if name in ("-h", "--help"):
        print(usage)
        sys.exit(0)
    if name in METHODS:
        return METHODS[name]
    if not name.endswith(".py"):
        raise UserError(f"Name a method first.{_nearest(name, METHODS)}\n{usage}")
    module = module_at(name)
    classes = [kind for _, kind in inspect.getmembers(module, inspect.isclass) if kind.__module__ == module.__name__]
    methods = [kind for kind in classes if issubclass(kind, Method) and not inspect.isabstract(kind)]
    if len(methods) != 1:
        raise UserError(f"{name} must define one complete subclass of frictive.methods.Method, not {len(methods)}.")
    return methods[0]


def _name(word: str) -> str:
    return word.removeprefix("--").replace("-", "_").removeprefix("no_")


def _joined(arguments: list[str], lists: set[str]) -> list[str]:
    """`--columns a=b --columns c=d` means both, where the parser would keep the last."""
    rest: list[str] = []
    collected: dict[str, list[str]] = {}
    target = rest
    for word in arguments:
        if word.startswith("--") and _name(word) in lists:
            target = collected.setdefault(_name(word), [word])
        else:
            target = rest if word.startswith("--") else target
            target.append(word)
    return [*rest, *chain(*collected.values())]


def _read_config(path: Path, known: dict[str, Any]) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_text(encoding="utf-8-sig")) or {}
    except OSError as error:
        raise UserError(f"--config {path}: {error.strerror}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"--config {path} is not YAML: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"--config {path} must hold settings, one `name: value` a line.")
    settings = {}
    for key, value in content.items():
        if (name := _name(str(key))) not in known:
            raise UserError(f"--config {path}: unknown key {key!r}.{_nearest(name, known)}")
        if isinstance(value, bool) != (known[name].type is bool) and value is not None:
            raise UserError(f"--config {path}: {key} cannot be {value!r}.")
        if value is not None:
            settings[name] = not value if str(key).startswith(("no_", "no-")) else value
    return settings


def _as_flags(name: str, value: Any) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    if isinstance(value, dict):
        value = [f"{ours}={theirs}" for ours, theirs in value.items()]
    return [flag(name), *map(str, value if isinstance(value, list) else [value])]


def _nearest(word: str, choices: Any) -> str:
    return "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(word, list(choices), 1))
