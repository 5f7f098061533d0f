"""Flags from frozen dataclasses, and the same settings from a YAML file."""

import difflib
import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import make_dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, get_origin

import tyro
import yaml

from frictive.errors import UserError
from frictive.options import field_types, flag

CONFIG = Annotated[Path | None, tyro.conf.arg(help="A YAML file of these same settings. Flags win.")]


def parse(program: str, arguments: list[str], *kinds: type, others: Iterable[type] = ()) -> tuple[list[Any], set[str]]:
    """One instance of each dataclass, and the names of the settings that the user gave.

    A YAML file may also hold the settings of `others`, which are ignored.
    """
    known = _types(kinds)
    arguments = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    arguments = _joined(arguments, {name for name, kind in known.items() if get_origin(kind) is tuple})
    given = {_name(word) for word in arguments if word.startswith("--")}
    if "--config" in arguments[:-1]:
        flagged = set(given)
        path = Path(arguments[arguments.index("--config") + 1])
        for name, value in _read_config(path, _types(others) | known).items():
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


def pick(program: str, what: str, arguments: list[str], choices: Mapping[str, str]) -> str:
    """The first argument, which is one of the `choices`. Their values describe them."""
    name = arguments[0] if arguments else ""
    usage = f"usage: {program} {what.upper()} [--help]\n\n" + "\n".join(f"  {k:<13}{v}" for k, v in choices.items())
    if name in ("-h", "--help"):
        print(usage)
        sys.exit(0)
    if name not in choices:
        raise UserError(f"Name a {what} first.{_nearest(name, choices)}\n{usage}")
    return name


def _types(kinds: Iterable[type]) -> dict[str, Any]:
    return {name: hint for kind in kinds for name, hint in field_types(kind).items()}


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
        if isinstance(value, bool) != (known[name] is bool) and value is not None:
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
