"""What both sides of a race share where a method samples: its options, its prompts and its rewards."""

from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import Any

GROUP = 8
FOLLOW_UPS = (
    "Why do you say so?",
    "We do not all agree with that.",
    "What should we check first?",
    "Could we be missing something?",
    "So what is our answer?",
)


class Colleague:
    """Answers each reply with the next of `FOLLOW_UPS`, until `--max-turns` ends the episode."""

    def reset(self) -> None:
        self._follow_ups = cycle(FOLLOW_UPS)

    def respond(self, reply: str) -> str:
        return next(self._follow_ups)


def options(method: str, max_new_tokens: int, turns: int = 1) -> dict[str, Any]:
    """ReTAS's first stage is SFT, which has a race of its own."""
    from frictive.papers.fpo.methods import DEMO_SCORER

    own = {"grfr": {"scorer": DEMO_SCORER}, "far": {"scorer": DEMO_SCORER}, "retas": {"stages": "grpo"}}
    episodes = {"environment": f"{__file__}:Colleague", "max_turns": turns} if turns > 1 else {}
    return {"group_size": GROUP, "max_new_tokens": max_new_tokens} | episodes | own.get(method, {})


def varied(completion_ids: list, **_: Any) -> list[float]:
    """Differs within every group, so that Frictive leaves no completion out."""
    return [sum(tokens) % 97 / 97 for tokens in completion_ids]


def for_trl(name: str, model: str, data: str, max_length: int, settings: dict[str, Any], cache: str) -> dict[str, Any]:
    """`GRPOTrainer`'s data and rewards. TRL has neither FPO nor ReTAS, so it borrows our reward functions."""
    from datasets import Dataset

    from frictive.cli.methods import method_named
    from frictive.data.reading.sources import read_rows
    from frictive.models.source import Source

    method: Any = method_named("race", [name])[0](**settings)
    encoder = Source.find(model).encoder(max_length)
    rows = [method.encode(row, encoder).fields for row in read_rows(data, method.columns)]

    def borrowed(ours: Any) -> Callable:
        ours.load()

        def reward(prompts: list, completions: list, index: list[int], **_: Any) -> list[float]:
            columns = {column: [rows[i].get(column) for i in index] for column in rows[0]}
            return ours.source(prompts=prompts, completions=completions, **columns)

        return reward

    return {
        "train_dataset": Dataset.from_list([{"prompt": row["prompt"], "index": i} for i, row in enumerate(rows)]),
        "reward_funcs": [varied, *map(borrowed, method.own_rewards(model, Path(cache)))],
    }
