"""Calls reward functions on whole groups, as TRL's GRPOTrainer does."""

import asyncio
import copy
import inspect
import json
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from frictive.data.example import Example
from frictive.errors import RolloutError
from frictive.methods.online import WeightedReward
from frictive.plurals import counted
from frictive.rollout.event_loop import FAILURES, in_background
from frictive.rollout.rewards.group import Group

# Ours, not TRL's: only for a function that names them.
ON_REQUEST = ("finished", "whole_texts", "first_replies", "own_rewards")


@dataclass
class Log:
    """What a function gives to `log_metric` and `log_extra`."""

    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    columns: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def metric(self, name: str, value: float) -> None:
        self.metrics[str(name)].append(float(value))

    def extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns[str(column)] += json.loads(json.dumps(list(values), default=_for_json))


@dataclass(frozen=True)
class Rated:
    values: np.ndarray  # [groups, completions], with NaN where the function says None
    metrics: dict[str, list[float]]
    columns: dict[str, list[Any]]


def rate(rewards: list[WeightedReward], groups: list[Group], trainer_state: Any) -> dict[str, Rated]:
    """Runs the ordinary reward functions one by one, and then the `async` ones concurrently."""
    results = {}
    for reward, outcome in zip(rewards, _call(rewards, groups, trainer_state), strict=True):
        if isinstance(outcome, RewardFailure):
            alone = (
                _call([reward], [group], trainer_state)[0] for group in groups if len(groups) > 1
            )  # to find the row
            raise next((again for again in alone if isinstance(again, RewardFailure)), outcome)
        results[reward.name] = outcome
    return results


class RewardFailure(RolloutError):
    def __init__(self, message: str, reward_name: str = "") -> None:
        super().__init__(message)
        self.reward_name = reward_name


def _call(rewards: list[WeightedReward], groups: list[Group], trainer_state: Any) -> list[Rated | RewardFailure]:
    logs = [Log() for _ in rewards]
    results = list[Any]()
    for reward, log in zip(rewards, logs, strict=True):
        assert callable(reward.source)
        arguments = copy.deepcopy(_arguments(groups))
        arguments |= {"trainer_state": trainer_state, "log_metric": log.metric, "log_extra": log.extra}
        if environments := [environment for group in groups for environment in group.environments]:
            arguments["environments"] = environments
        try:
            results.append(reward.source(**_accepted(reward.source, arguments, groups)))
        except FAILURES as error:
            results.append(error)
    if any(map(inspect.isawaitable, results)):
        results = in_background(_awaited(results)).result()
    return [_checked(*outcome, groups) for outcome in zip(rewards, results, logs, strict=True)]


def _arguments(groups: list[Group]) -> dict[str, Any]:
    rows = _rows(groups)
    columns = {name: [row.fields.get(name) for row in rows] for name in rows[0].fields}
    del columns["prompt"]
    return columns | {
        "prompts": [episode.prompt for group in groups for episode in group.episodes],
        "completions": [completion for group in groups for completion in group.completions],
        "completion_ids": [episode.tokens for group in groups for episode in group.episodes],
    }


def _accepted(function: Callable, arguments: dict[str, Any], groups: list[Group]) -> dict[str, Any]:
    """A function without `**kwargs` gets only what it names."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    requested = [name for name in ON_REQUEST if name in parameters]
    return arguments | {name: [value for group in groups for value in getattr(group, name)] for name in requested}


async def _awaited(results: list[Any]) -> list[Any]:
    async def settled(result: Awaitable | Any) -> Any:
        try:
            return await result if inspect.isawaitable(result) else result
        except FAILURES as error:
            return error

    return await asyncio.gather(*map(settled, results))


def _checked(reward: WeightedReward, result: Any, log: Log, groups: list[Group]) -> Rated | RewardFailure:
    rows = _rows(groups)
    completions = counted(len(rows), "completion")

    def failure(what: str, examples: list[Example] = rows) -> RewardFailure:
        where = "; ".join(dict.fromkeys(example.where for example in examples))
        message = f"The reward {reward.name} {what}, at {where:.400}. Fix it, and run the same command again."
        return RewardFailure(message, reward.name)

    if isinstance(result, BaseException):
        return failure(f"raised {type(result).__name__}: {result!s:.300}")
    try:
        if isinstance(result, str | Mapping | set):
            raise TypeError
        values = [None if value is None else float(value) for value in result]
    except FAILURES:
        return failure(f"must return a list of numbers or None, not {result!r:.60}")
    if len(values) != len(rows):
        return failure(f"returned {counted(len(values), 'value')} for {completions}")
    for value, row in zip(values, rows, strict=True):
        if value is not None and not math.isfinite(value):
            return failure(f"returned {value} (None means that it does not apply)", [row])
    for name, column in log.columns.items():
        if len(column) != len(rows):
            return failure(f"gave log_extra {counted(len(column), 'value')} of {name!r} for {completions}")
    return Rated(np.array(values, float).reshape(len(groups), -1), dict(log.metrics), dict(log.columns))


def _rows(groups: list[Group]) -> list[Example]:
    """The row of each completion."""
    return [group.example for group in groups for _ in group.episodes]


def _for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
