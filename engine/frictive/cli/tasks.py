"""Runs `build` and `eval`. Each of their kinds is a dataclass of flags with a method `run(access)`."""

import argparse
import signal
from collections.abc import Callable, Mapping
from pathlib import Path

from frictive.api.arguments import changed_fields
from frictive.api.registry import lookup
from frictive.cli.flags import parse, pick
from frictive.errors import Stopped
from frictive.inference.access import Access
from frictive.inference.prompts import Prompted, Prompts
from frictive.signals import handling


def run_task(program: str, arguments: list[str], tasks: Mapping[str, tuple[str, str]], call: Callable) -> None:
    """`tasks` maps each kind to its dataclass and description. `call` is the library function that runs it."""
    name = pick(program, "kind", arguments, {name: text for name, (_, text) in tasks.items()})
    kind = lookup(name, tasks, "kind")
    if issubclass(kind, Prompted) and "--print-prompts" in arguments:
        print(Prompts.read(kind.PROMPTS, _prompt_file(arguments)).as_yaml(), end="")
        return
    (task, access), _ = parse(f"{program} {name}", arguments[1:], kind, Access)
    with handling((signal.SIGINT, signal.SIGTERM), _stop):
        call(name, **changed_fields(task) | changed_fields(access))


def _prompt_file(arguments: list[str]) -> Path | None:
    """Parses only `--prompt-file`, because printing the prompts needs none of the required flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--prompt-file", type=Path)
    return parser.parse_known_args(arguments)[0].prompt_file


def _stop(number: int, _: object) -> None:
    """Turns a signal into an exception, so that requests in flight are finished and cached."""
    raise Stopped(signal.Signals(number).name, 128 + number)
