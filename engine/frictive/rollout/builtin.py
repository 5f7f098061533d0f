"""The rewards that `--reward` knows by name. They have TRL's signature, and also get `finished`."""

import re
from collections.abc import Callable
from typing import Any

from frictive.rollout.answers import agrees, contains

ANSWER_COLUMNS = ("answer", "solution", "ground_truth")
THINK_THEN_ANSWER = re.compile(r"\s*<think>.*</think>\s*\S.*", re.DOTALL)


def answer(completions: list, **columns: Any) -> list[float | None]:
    """1 if the completion's final answer is the row's. None for a row that has none."""
    return _against_answers(agrees, completions, columns)


def mentions(completions: list, **columns: Any) -> list[float | None]:
    """1 if the row's answer occurs in the completion as whole words. None for a row that has none."""
    return _against_answers(contains, completions, columns)


def _against_answers(check: Callable[[str, str], bool], completions: list, columns: dict) -> list[float | None]:
    rewards: list[float | None] = []
    for index, completion in enumerate(completions):
        solutions = [columns[name][index] for name in ANSWER_COLUMNS if name in columns]
        solution = next((str(one) for one in solutions if one is not None and str(one).strip()), None)
        rewards.append(
            None if solution is None else float(check(text_of(completion).rpartition("</think>")[2], solution))
        )
    return rewards


def format(completions: list, **_: Any) -> list[float]:
    """1 for one `<think>…</think>` block, and then an answer."""
    texts = map(text_of, completions)
    return [float(bool(THINK_THEN_ANSWER.fullmatch(text)) and text.count("think>") == 2) for text in texts]


def finished(finished: list[bool], **_: Any) -> list[float]:
    """1 if it ends within --max-new-tokens."""
    return list(map(float, finished))


def text_of(completion: str | list[dict]) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


BY_NAME: dict[str, Callable[..., list]] = {
    "answer": answer,
    "mentions": mentions,
    "format": format,
    "finished": finished,
}
