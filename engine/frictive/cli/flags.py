"""Flags from frozen dataclasses, and the same settings from a YAML file."""

import inspect
import sys
from collections.abc import Iterable, Mapping
from dataclasses import make_dataclass
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import tyro

from frictive.cli.config_file import read_config
from frictive.errors import UserError
from frictive.options import Sources, field_types, flag, nearest, setting_name, takes_several

CONFIG = Annotated[Path | None, tyro.conf.arg(help="A YAML file of these same settings. Flags win.")]


def parse(program: str, arguments: list[str], *kinds: type, others: Iterable[type] = ()) -> tuple[list[Any], set[str]]:
    """One instance of each dataclass, and the names of the settings that the user gave.

    A YAML file may also hold the settings of `others`, which are ignored.
    """
    known = _types(kinds)
    positional, flags = _by_setting(arguments, known)
    for name in flags.keys() - {*known, "config", "help"}:
        raise UserError(f"Unknown flag {flag(name)}.{nearest(flag(name), map(flag, known))} See {program} --help.")
    if paths := flags.get("config", [])[1:]:
        from_file = read_config(Path(paths[0]), _types(others) | known)
        if "epochs" in flags:  # the file's max_steps would win over it
            from_file.pop("max_steps", None)
        flags |= {name: words for name, words in from_file.items() if name in known and name not in flags}
    for name, (_, *values) in flags.items():
        if known.get(name) in (Sources, Sources | None) and not (values and all(values)):
            raise UserError(f"{flag(name)} needs a file, a folder or a Hub id, and was given an empty value.")
        if name == "request" and len(values) > 1:  # the parser would print the rest, which may be private
            raise UserError("--request takes one JSON object. Put single quotes around all of it.")

    groups = [(f"{kind.__name__.lower()}_options", kind) for kind in kinds]
    everything = make_dataclass("Flags", [*groups, ("config", CONFIG, None)], frozen=True)
    parsed: Any = tyro.cli(
        everything,
        args=[*positional, *chain(*flags.values())],
        prog=program,
        description=inspect.getdoc(kinds[0]),
        config=(tyro.conf.OmitArgPrefixes,),
    )
    return [getattr(parsed, name) for name, _ in groups], set(flags)


def pick(program: str, what: str, arguments: list[str], choices: Mapping[str, str]) -> str:
    """The first argument, which is one of the `choices`. Their values describe them."""
    name = arguments[0] if arguments else ""
    usage = f"usage: {program} {what.upper()} [--help]\n\n" + "\n".join(f"  {k:<13}{v}" for k, v in choices.items())
    if name in ("-h", "--help"):
        print(usage)
        sys.exit(0)
    if name not in choices:
        raise UserError(f"Name a {what} first.{nearest(name, choices)}\n{usage}")
    return name


def _types(kinds: Iterable[type]) -> dict[str, Any]:
    return {name: hint for kind in kinds for name, hint in field_types(kind).items()}


def _by_setting(arguments: list[str], types: Mapping[str, Any]) -> tuple[list[str], dict[str, list[str]]]:
    """The words before the first flag, and each setting's flag with the words after it.

    The parser would keep the last of a repeated flag. Here a list adds up, and any other flag is refused.
    """
    positional: list[str] = []
    flags: dict[str, list[str]] = {}
    words = positional
    for argument in arguments:
        if not argument.startswith("--"):
            words.append(argument)
            continue
        written, *value = argument.split("=", 1)
        name = setting_name(written)
        if name in flags and not takes_several(types.get(name)):
            first = flags[name][0]
            spellings = "" if first == written else f", as {first} and as {written}"
            raise UserError(f"{flag(name)} is given twice{spellings}. Keep one.")
        words = flags.setdefault(name, [written])
        words += value
    return positional, flags
