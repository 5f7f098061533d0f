"""A chat completion, in the forms in which servers really send it."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator

# Any other `finish_reason`, such as vLLM's "abort", means that the server broke the reply off.
ENDED = ("", "stop", "eos", "eos_token", "stop_sequence", "end_turn", "complete", "tool_calls", "function_call")
AT_LIMIT = ("length", "max_tokens", "model_length")


def _or_none(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    try:
        return validate(value)
    except ValidationError:
        return None


class Alternative(BaseModel):
    token: str
    logprob: float | None = None

    @property
    def probability(self) -> float:
        """NaN where the server does not say."""
        return math.nan if self.logprob is None else math.exp(min(self.logprob, 0))


class Token(BaseModel):
    token: str
    top_logprobs: list[Alternative] | None = None


class ChoiceLogprobs(BaseModel):
    content: list[Token]


class ContentPart(BaseModel):
    type: str = "text"
    text: str | None = None


class ChatCompletionMessage(BaseModel):
    content: str | list[str | ContentPart] | None = None
    refusal: str | None = None

    @property
    def text(self) -> str:
        """Without the parts of other types, such as reasoning."""
        return "".join(part.text or "" for part in self._parts if part.type in ("text", "output_text"))

    @property
    def is_refusal(self) -> bool:
        return bool(self.refusal) or any(part.type == "refusal" for part in self._parts)

    @property
    def _parts(self) -> list[ContentPart]:
        parts = self.content if isinstance(self.content, list) else [self.content or ""]
        return [ContentPart(text=part) if isinstance(part, str) else part for part in parts]


class Choice(BaseModel):
    message: ChatCompletionMessage
    finish_reason: str | None = None
    logprobs: Annotated[ChoiceLogprobs | None, WrapValidator(_or_none)] = None  # an answer can do without them


class ChatCompletion(BaseModel):
    choices: list[Choice] = Field(min_length=1)
