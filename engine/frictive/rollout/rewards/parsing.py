"""Turns the values of `--reward` into weighted rewards."""

import os
from collections.abc import Callable, Collection
from functools import cache, partial
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from frictive.data.chat.messages import finite
from frictive.errors import UserError
from frictive.methods.online import WeightedReward
from frictive.options import InMemory
from frictive.rollout.rewards import builtin
from frictive.user_code.plugins import function_at, module_at


def as_specifications(rewards: Any) -> tuple[str, ...]:
    """Converts a Python caller's reward, (reward, weight) or list of these to the values that the flag takes."""
    is_list = isinstance(rewards, list | tuple) and not _is_weighted(rewards)
    return tuple(map(_as_specification, rewards if is_list else [rewards]))


def _is_weighted(reward: Any) -> bool:
    return isinstance(reward, tuple) and len(reward) == 2 and isinstance(reward[1], Real)


def _as_specification(reward: Any) -> str:
    source, suffix = (reward[0], f"={reward[1]}") if _is_weighted(reward) else (reward, "")
    if isinstance(source, str | os.PathLike):
        return f"{source}{suffix}" if suffix else os.fspath(source)
    if not callable(source) or isinstance(source, type):
        raise UserError(f"reward takes functions, names and reward models' folders, not {source!r:.60}.")
    function = source.func if isinstance(source, partial) else source
    name = getattr(function, "__name__", type(function).__name__).strip("<>").replace("=", "_")
    return InMemory.named(name + suffix, source)


def parse(specifications: tuple[str, ...], load: Callable[[str], ModuleType] | None = None) -> list[WeightedReward]:
    """Loads the rewards. Each is FILE.py:FUNCTION, a built-in's name or a reward model, with an optional =WEIGHT."""
    from frictive.user_code.content_hash import content_digests  # it imports torch

    rewards: dict[str, WeightedReward] = {}
    load = load or cache(module_at)  # two functions of one file share its state
    for specification in specifications:
        what, equals, written = specification.rpartition("=") if "=" in specification else (specification, "", "1")
        if (weight := finite(written)) is None:
            raise UserError(f"--reward {specification}: what follows {equals} must be a number.")
        name, source, digests = (
            (str(what), specification.value, content_digests(specification.value))
            if isinstance(specification, InMemory)
            else _find(what, load)
        )
        name = name if name not in rewards else f"{name}_{len(rewards) + 1}"
        rewards[name] = WeightedReward(name, weight, source, digests=digests)
    return list(rewards.values())


def check_columns(rewards: list[WeightedReward], columns: Collection[str]) -> None:
    for reward in rewards:
        if reward.source in (builtin.answer, builtin.mentions) and not set(columns) & {*builtin.ANSWER_COLUMNS}:
            raise UserError(
                f"--reward {reward.name} needs a column 'answer'. "
                "If it goes by another name, add --columns answer=NAME."
            )


def _find(what: str, load: Callable[[str], ModuleType]) -> tuple[str, Callable | str, dict[str, str]]:
    if what in builtin.BY_NAME:
        return what, builtin.BY_NAME[what], {}
    path, _, name = what.rpartition(":")
    if path.endswith(".py"):
        return name, *function_at(what, load)
    if what.endswith(".py") or not ("/" in what or Path(what).is_dir()):
        raise UserError(
            f"--reward takes FILE.py:FUNCTION, a reward model, or {', '.join(builtin.BY_NAME)}; not {what!r}."
        )
    return "model", what, {}
