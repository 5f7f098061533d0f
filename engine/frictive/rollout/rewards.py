"""What `--reward` names, and calling a reward function on whole groups."""

import asyncio
import copy
import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from frictive.data.example import Example
from frictive.data.messages import finite
from frictive.errors import RolloutError, UserError
from frictive.methods.online import Reward
from frictive.plugins import function_at
from frictive.rollout import builtin
from frictive.rollout.sampler import Completion


@dataclass(frozen=True)
class Group:
    """A prompt, and its completions."""

    example: Example
    completions: list[Completion]
    texts: list[str]
    finished: list[bool]


def parse(specifications: tuple[str, ...]) -> list[Reward]:
    """Each is FILE.py:FUNCTION, a built-in's name or a reward model, with an optional =WEIGHT."""
    rewards: dict[str, Reward] = {}
    for specification in specifications:
        what, equals, written = specification.rpartition("=") if "=" in specification else (specification, "", "1")
        if (weight := finite(written)) is None:
            raise UserError(f"--reward {specification}: what follows {equals} must be a number.")
        name, source = _find(what)
        name = name if name not in rewards else f"{name}_{len(rewards) + 1}"
        rewards[name] = Reward(name, weight, source)
    return list(rewards.values())


def check_columns(rewards: list[Reward], columns: Collection[str]) -> None:
    for reward in rewards:
        if reward.source in (builtin.answer, builtin.mentions) and not set(columns) & {*builtin.ANSWER_COLUMNS}:
            raise UserError(
                f"--reward {reward.name} needs a column 'answer'. "
                "If it goes by another name, add --columns answer=NAME."
            )


def rate(reward: Reward, groups: list[Group], step: int, steps: int) -> np.ndarray:
    """[groups, completions], with NaN where the function says None."""
    try:
        return _call(reward, groups, step, steps)
    except RolloutError:
        for group in groups if len(groups) > 1 else ():  # to find the row
            _call(reward, [group], step, steps)
        raise


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, as a function's clients and semaphores are bound to it."""
    return asyncio.new_event_loop()


def _find(what: str) -> tuple[str, Callable | str]:
    if what in builtin.BY_NAME:
        return what, builtin.BY_NAME[what]
    path, _, name = what.rpartition(":")
    if path.endswith(".py"):
        return name, function_at(what)
    if what.endswith(".py") or not ("/" in what or Path(what).is_dir()):
        raise UserError(
            f"--reward takes FILE.py:FUNCTION, a reward model, or {', '.join(builtin.BY_NAME)}; not {what!r}."
        )
    return "model", what


def _call(reward: Reward, groups: list[Group], step: int, steps: int) -> np.ndarray:
    assert callable(reward.source)
    rows = [group.example for group in groups for _ in group.completions]
    columns = {name: [row.fields.get(name) for row in rows] for name in rows[0].fields}
    prompts = columns.pop("prompt")
    texts = [text for group in groups for text in group.texts]
    arguments: dict[str, Any] = columns | {
        "prompts": prompts,
        "completions": [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(prompts, texts, strict=True)
        ],
        "completion_ids": [completion.tokens for group in groups for completion in group.completions],
        "trainer_state": SimpleNamespace(global_step=step, max_steps=steps),
    }
    if "finished" in inspect.signature(reward.source).parameters:
        arguments["finished"] = [ended for group in groups for ended in group.finished]

    def failure(what: str, examples: list[Example]) -> RolloutError:
        where = "; ".join(dict.fromkeys(example.where for example in examples))
        return RolloutError(
            f"The reward {reward.name} {what}, at {where:.400}. Mend it, and run the same command again."
        )

    try:
        result = reward.source(**copy.deepcopy(arguments))
        result = _event_loop().run_until_complete(result) if inspect.iscoroutine(result) else result
    except Exception as error:
        raise failure(f"raised {type(error).__name__}: {error!s:.300}", rows) from None
    try:
        values = [None if value is None else float(value) for value in result]
    except (TypeError, ValueError):
        raise failure(f"must return a list of numbers or None, not {result!r:.60}", rows) from None
    if len(values) != len(rows):
        raise failure(f"returned {len(values)} values for {len(rows)} completions", rows)
    for value, row in zip(values, rows, strict=True):
        if value is not None and not math.isfinite(value):
            raise failure(f"returned {value} (None means that it does not apply)", [row])
    return np.array(values, float).reshape(len(groups), -1)
