"""A completion's text, and the reasoning in it. Some chat templates open `<think>` for the model."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

OPEN = "<think>"
CLOSE = "</think>"
PROMPT_END = 8  # tokens, enough for a tag that is spelled in pieces


def decoded(tokenizer: Any, tokens: Sequence[int]) -> str:
    """Decodes without special tokens. It keeps `<think>` and `</think>`, which some tokenizers mark as special."""
    dropped = _special_ids(tokenizer)
    return tokenizer.decode([token for token in tokens if token not in dropped])


def opening(tokenizer: Any, prompt: Sequence[int]) -> str:
    """`<think>` if the prompt ends by opening the reasoning, and else nothing."""
    return OPEN if tokenizer.decode(prompt[-PROMPT_END:]).rstrip().endswith(OPEN) else ""


def reopened(text: str) -> str:
    """Restores the `<think>` of a reply that only closes its reasoning, because the chat template opened it."""
    return OPEN + text if CLOSE in text and OPEN not in text else text


def after_reasoning(text: str) -> str:
    """The text after the reasoning, which is what the user reads. It is empty if the reasoning is never closed."""
    return text.rpartition(CLOSE)[2].partition(OPEN)[0]


@lru_cache(maxsize=4)
def _special_ids(tokenizer: Any) -> frozenset[int]:
    added = tokenizer.added_tokens_decoder.items()
    return frozenset(index for index, token in added if token.special and token.content not in (OPEN, CLOSE))
