"""A prompt and its completions, in the forms that rewards read."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from frictive.data.example import Example
from frictive.rollout.rewards import reasoning
from frictive.rollout.sampling import Completion


@dataclass(frozen=True)
class Group:
    example: Example
    completions: list[Completion]
    texts: list[str]
    whole_texts: list[str]  # with the `<think>` that the template opened, if it did
    replies: list[str | list[dict[str, Any]]]  # as TRL gives them to a reward function
    finished: list[bool]

    @classmethod
    def decoded(cls, example: Example, completions: list[Completion], tokenizer: Any, ends: Collection[int]) -> "Group":
        prompt = example.sequences["prompt"].tokens.tolist()
        opening = reasoning.opening(tokenizer, prompt)
        texts = [reasoning.decoded(tokenizer, completion.tokens) for completion in completions]
        is_chat = not isinstance(example.fields["prompt"], str)
        replies: list[Any] = [
            [_message(tokenizer, prompt, completion.tokens, text)] if is_chat else text
            for completion, text in zip(completions, texts, strict=True)
        ]
        finished = [completion.tokens[-1] in ends for completion in completions]
        return cls(example, completions, texts, [opening + text for text in texts], replies, finished)


def _message(tokenizer: Any, prompt: list[int], tokens: list[int], text: str) -> dict[str, Any]:
    """A tokenizer with a response template puts reasoning and tool calls in fields of their own."""
    if getattr(tokenizer, "response_template", None):
        with suppress(TypeError, ValueError):  # such as a tool call that is cut off
            message = tokenizer.parse_response(tokens, prefix=prompt)
            return message | {"content": (message.get("content") or "").removesuffix(tokenizer.eos_token)}
    return {"role": "assistant", "content": text}
