"""The built-in rewards. They have TRL's signature, and may also take `finished` and `whole_texts`."""

from collections.abc import Callable
from typing import Any

from frictive.rollout.rewards.answers import agrees, contains
from frictive.rollout.rewards.reasoning import CLOSE, OPEN, after_reasoning, reopened

ANSWER_COLUMNS = ("answer", "solution", "ground_truth")


def answer(
    completions: list, whole_texts: list[str] | None = None, log_metric: Callable | None = None, **columns: Any
) -> list[float | None]:
    """1 if the completion's final answer equals the row's answer, and otherwise 0. None if the row has no answer."""
    pairs = _with_solutions(texts_of(completions, whole_texts), columns)
    verdicts = {pair: agrees(*pair) for pair in pairs if pair}
    if log_metric and (timeouts := sum(verdicts[pair] is None for pair in pairs if pair)):
        log_metric("answer_timeouts", timeouts)
    return [float(bool(verdicts[pair])) if pair else None for pair in pairs]


def mentions(completions: list, whole_texts: list[str] | None = None, **columns: Any) -> list[float | None]:
    """1 if the row's answer occurs in the completion as whole words, and otherwise 0. None if the row has no answer."""
    pairs = _with_solutions(texts_of(completions, whole_texts), columns)
    return [float(contains(*pair)) if pair else None for pair in pairs]


def format(completions: list, whole_texts: list[str] | None = None, **_: Any) -> list[float]:
    """1 for one `<think>…</think>` block, which the template may have opened, and then an answer."""
    texts = whole_texts or [reopened(text) for text in texts_of(completions)]
    return [float(_thinks_then_answers(text)) for text in texts]


def finished(finished: list[bool], **_: Any) -> list[float]:
    """1 if the completion ends within --max-new-tokens, and otherwise 0."""
    return list(map(float, finished))


def texts_of(completions: list, whole_texts: list[str] | None = None) -> list[str]:
    """Each completion's text.

    A run passes `whole_texts`, which keep the reasoning. Other callers pass only TRL's form.
    """
    return whole_texts or [text if isinstance(text, str) else text[-1]["content"] for text in completions]


def _thinks_then_answers(text: str) -> bool:
    has_one_block = text.lstrip().startswith(OPEN) and text.count(OPEN) == text.count(CLOSE) == 1
    return has_one_block and bool(after_reasoning(text).strip())


def _with_solutions(texts: list[str], columns: dict[str, Any]) -> list[tuple[str, str] | None]:
    """Pairs each text, without its reasoning, with its row's solution. None where the row has no solution."""
    pairs = []
    for index, text in enumerate(texts):
        cells = [columns[name][index] for name in ANSWER_COLUMNS if name in columns]
        solution = next((str(cell) for cell in cells if cell is not None and str(cell).strip() not in ("", "nan")), "")
        pairs.append((after_reasoning(text), solution) if solution else None)
    return pairs


BY_NAME: dict[str, Callable[..., list]] = {
    "answer": answer,
    "mentions": mentions,
    "format": format,
    "finished": finished,
}
