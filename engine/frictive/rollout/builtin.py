"""The rewards that `--reward` knows by name. They have TRL's signature, and also get `finished`."""

import re
from typing import Any

ANSWER_COLUMNS = ("answer", "solution", "ground_truth")
THINK_THEN_ANSWER = re.compile(r"\s*<think>.*</think>\s*\S.*", re.DOTALL)


def answer(completions: list, **columns: Any) -> list[float | None]:
    """1 if the completion's final answer equals the row's as mathematics. GSM8K's comes after `####`."""
    from math_verify import parse, verify

    if not (name := next((name for name in ANSWER_COLUMNS if name in columns), None)):
        raise ValueError(f"the row has no column {' or '.join(ANSWER_COLUMNS)}; name it with --columns answer=NAME")
    rewards = []
    for completion, written in zip(completions, columns[name], strict=True):
        final = "" if written is None else str(written).rpartition("####")[2].strip()
        gold = parse(final if len(final.split()) > 3 or "$" in final or "boxed" in final else f"${final}$")
        given = _text(completion).rpartition("</think>")[2].rpartition("####")[2]
        rewards.append(float(verify(gold, parse(given))) if final and gold else None)
    return rewards


def format(completions: list, **_: Any) -> list[float]:
    """1 for one `<think>…</think>` block, and then an answer."""
    texts = map(_text, completions)
    return [float(bool(THINK_THEN_ANSWER.fullmatch(text)) and text.count("think>") == 2) for text in texts]


def finished(finished: list[bool], **_: Any) -> list[float]:
    """1 if it ends within --max-new-tokens."""
    return list(map(float, finished))


def _text(completion: str | list[dict]) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


BY_NAME = {"answer": answer, "format": format, "finished": finished}
