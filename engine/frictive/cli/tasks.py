"""Commands that ask models. Each is a dataclass of flags with a method `run(access)`."""

import signal
from collections.abc import Mapping
from pkgutil import resolve_name

from frictive.cli.flags import parse, pick
from frictive.errors import Stopped
from frictive.signals import handling
from frictive.teacher.access import Access


def run_one(program: str, arguments: list[str], tasks: Mapping[str, tuple[str, str]]) -> None:
    """`tasks` gives each name's dataclass, and what it does."""
    name = pick(program, "kind", arguments, {name: text for name, (_, text) in tasks.items()})
    (task, access), _ = parse(f"{program} {name}", arguments[1:], resolve_name(tasks[name][0]), Access)
    with handling((signal.SIGINT, signal.SIGTERM), _stop):
        task.run(access)


def _stop(number: int, _: object) -> None:
    """As an exception, so that calls under way are finished and kept."""
    raise Stopped(signal.Signals(number).name, 128 + number)
