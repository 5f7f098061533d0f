"""Loads and checks `--tools` and `--environment`, before any model is loaded."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from frictive.data.chat.messages import Chat
from frictive.data.chat.template import CALL, RESULT, USER
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.errors import UnusableRow, UserError
from frictive.methods.online import Online, WeightedReward
from frictive.options import InMemory
from frictive.rollout.episodes.replies import tool_call_template
from frictive.rollout.episodes.session import HOOKS, EnvironmentFailure, Session, tokenizable
from frictive.rollout.episodes.worker import run_here
from frictive.user_code.plugins import function_at

Load = Callable[[str], ModuleType]
COLUMN = "environment"  # in which a row names its own, where there are several


@dataclass(frozen=True)
class Environment:
    """One environment class with its tools and the run's. A run with only `--tools` has one with no instances."""

    new_session: Callable[[], Session]
    schemas: list[dict[str, Any]]  # of all the tools
    reward_name: str  # its class's, if that has `get_reward`
    idle: list[Session]

    @contextmanager
    def session(self) -> Iterator[Session]:
        """Lends a session to one episode. As in TRL, an instance is created once and reset for each episode."""
        session = self.idle.pop() if self.idle else self.new_session()
        yield session
        if session.is_reusable:
            self.idle.append(session)


@dataclass(frozen=True)
class Environments:
    by_name: dict[str, Environment]  # under "" if one serves every row
    response_template: dict[str, Any] | None  # if there are tools
    digests: dict[str, str]  # of the user's code

    def of(self, example: Example) -> Environment:
        name = "" if "" in self.by_name else example.fields.get(COLUMN)
        if not isinstance(name, str) or name not in self.by_name:
            raise UserError(f"{example.where}: {COLUMN!r} must be {' or '.join(self.by_name)}, not {name!r:.40}.")
        return self.by_name[name]

    def reset_keywords(self, example: Example) -> dict[str, Any]:
        return {name: value for name, value in example.fields.items() if name != COLUMN or "" in self.by_name}

    def check_rows(self, examples: Iterable[Example]) -> None:
        for example in () if "" in self.by_name else examples:
            self.of(example)

    def rewards(self, digests: Mapping[str, str], taken: Collection[str]) -> list[WeightedReward]:
        """A reward for each class that has `get_reward`. It is None for the episodes of the other classes."""
        names = dict.fromkeys(environment.reward_name for environment in self.by_name.values())
        if clashes := names.keys() & taken:
            raise UserError(f"The environment {min(clashes)} has get_reward, and a reward has its name. Rename one.")
        return [WeightedReward(name, 1.0, partial(_own_reward, name), digests=digests) for name in names if name]


def as_specifications(setting: str, value: Any) -> tuple[str, ...]:
    """Converts a Python caller's function, class, list or dictionary to the values that the flag takes."""
    if isinstance(value, Mapping) and setting == "environment":
        return tuple(_as_specification(setting, factory, f"{name}=") for name, factory in value.items())
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return tuple(_as_specification(setting, item) for item in items)


def load_environments(method: Online, encoder: Encoder, load: Load) -> Environments:
    digests: dict[str, str] = {}

    def find(flag: str, specification: str, what: str) -> Callable:
        from frictive.user_code.content_hash import content_digests  # it imports torch

        if isinstance(specification, InMemory):
            function = specification.value
            digests.update({f"{specification}: {name}": digest for name, digest in content_digests(function).items()})
        elif ".py:" in what:
            function, of_files = function_at(what, load)
            for name, digest in of_files.items():  # two files may have one name
                digests[name] = digest if digests.get(name, digest) == digest else digests[name] + digest
        else:
            raise UserError(f"{flag} takes FILE.py:NAME, not {what!r}.")
        return function

    functions = [find("--tools", specification, specification) for specification in method.tools]
    factories: dict[str, Callable | None] = {}
    for specification in method.environment:
        name, _, what = specification.rpartition("=")
        if name in factories or (not name and len(method.environment) > 1):
            raise UserError("Give each of several environments a name of its own, as --environment NAME=FILE.py:CLASS.")
        factories[name] = find("--environment", specification, what)
    by_name = {
        name: _environment(partial(Session, factory, functions, on_main_thread=method.tools_on_main_thread))
        for name, factory in (factories or {"": None}).items()
    }
    with_tools = [environment for environment in by_name.values() if environment.schemas]
    response_template = tool_call_template(encoder.tokenizer) if with_tools else None
    for environment in with_tools:
        try:
            encoder.prompt(Chat([USER, CALL, RESULT], {"tools": environment.schemas}), method.max_new_tokens)
        except UnusableRow as reason:
            raise UserError(f"This model cannot use the tools: {reason}.") from None
    return Environments(by_name, response_template, digests)


def _environment(new_session: Callable[[], Session]) -> Environment:
    """Creates a first instance, to find its tools and check its methods."""
    session = new_session()
    try:
        run_here(session.open()).result()
    except EnvironmentFailure as failure:
        raise UserError(f"{failure}.") from None
    kind = type(session.environment).__name__
    if session.factory and not session.has("reset"):
        raise UserError(f"The environment {kind} needs a method reset(self, **row).")
    schemas = list(map(_schema, session.tools))
    names = [schema["function"]["name"] for schema in schemas]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two tools are called {repeated[0]}. Rename one.")
    return Environment(new_session, schemas, kind if session.has("get_reward") else "", [session])


def _schema(tool: Callable) -> dict[str, Any]:
    from transformers.utils import chat_template_utils as schemas  # not for --help, as it takes seconds

    if not hasattr(tool, "__name__"):
        raise UserError(f"A tool must be a function or a method, not {tool!r:.60}.")
    try:
        return tokenizable(schemas.get_json_schema(tool))
    except (schemas.DocstringParsingException, schemas.TypeHintParsingException, NameError) as error:
        raise UserError(
            f"The tool {tool.__name__} needs type hints, and a docstring that describes each argument under "
            "'Args:'. If it is not meant as a tool, start its name with an underscore. To run an environment, "
            f"Frictive calls only these of its methods: {', '.join(HOOKS)}. ({error!s:.200})"
        ) from None


def _as_specification(setting: str, value: Any, prefix: str = "") -> str:
    if isinstance(value, str | os.PathLike):
        return f"{prefix}{value}" if prefix else os.fspath(value)
    if not callable(value):
        raise UserError(f"{setting} takes functions, classes and FILE.py:NAME, not {value!r:.60}.")
    function = value.func if isinstance(value, partial) else value
    return InMemory.named(prefix + getattr(function, "__name__", type(function).__name__).strip("<>"), value)


def _own_reward(name: str, own_rewards: list[dict[str, Any]]) -> list[Any]:
    return [rewards.get(name) for rewards in own_rewards]
