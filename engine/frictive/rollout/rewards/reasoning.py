"""A completion's text, and the reasoning in it. Some chat templates open `<think>` for the model."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

OPEN = "<think>"
CLOSE = "</think>"
PROMPT_END = 8  # tokens, enough for a tag that is spelled in pieces


def decoded(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Without special tokens, but for the reasoning's tags, which some tokenizers mark as special."""
    dropped = _special_ids(tokenizer)
    return tokenizer.decode([token for token in tokens if token not in dropped])


def opening(tokenizer: Any, prompt: Sequence[int]) -> str:
    """`<think>` if the prompt ends by opening the reasoning, and else nothing."""
    return OPEN if tokenizer.decode(prompt[-PROMPT_END:]).rstrip().endswith(OPEN) else ""


def reopened(text: str) -> str:
    """For a reply whose prompt is not known: reasoning that it closes and never opens was opened by the template."""
    return OPEN + text if CLOSE in text and OPEN not in text else text


def after_reasoning(text: str) -> str:
    """What the user would read. Reasoning that is never closed leaves nothing."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0]


@lru_cache(maxsize=4)
def _special_ids(tokenizer: Any) -> frozenset[int]:
    added = tokenizer.added_tokens_decoder.items()
    return frozenset(index for index, token in added if token.special and token.content not in (OPEN, CLOSE))
