"""Parses a sampled turn into its text, its reasoning and its tool calls."""

import copy
import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from frictive.data.chat.dialects import Message, as_object, tool_call
from frictive.data.chat.template import ASSISTANT, CALL, TOOLS, USER
from frictive.data.encoder import Encoder
from frictive.errors import UserError
from frictive.rollout.rewards import reasoning

CUT_OFF = "it was cut off at the length limit"
NOT_IN_FORM = "it is not in the required form"


@dataclass(frozen=True)
class Reply:
    text: str
    opening: str  # the `<think>` that the template wrote before the text, if it did
    finished: bool  # it ended with a stop token
    parsed: Message | None = None  # by a response template, with the reasoning and tool calls in fields of their own
    fault: str = ""  # why a tool call that it began cannot be made

    @property
    def whole_text(self) -> str:
        return self.opening + self.text

    @property
    def message(self) -> Message:
        """The reply as a message, in the form that TRL gives to a reward function."""
        return self.parsed or {"role": "assistant", "content": self.text}

    @property
    def tool_calls(self) -> list[dict[str, Any]]:
        return self.message.get("tool_calls", [])

    @property
    def spoken(self) -> str:
        """The text that a user would read, without the reasoning."""
        return reasoning.after_reasoning(self.parsed["content"] if self.parsed else self.whole_text).strip()


@dataclass(frozen=True)
class ReplyReader:
    encoder: Encoder
    stop_token_ids: Collection[int]
    response_template: dict[str, Any] | None

    def read(self, prompt: list[int], tokens: list[int], schemas: Sequence[dict[str, Any]] = ()) -> Reply:
        """`schemas` describes the tools that the policy may call."""
        tokenizer = self.encoder.tokenizer
        finished = tokens[-1] in self.stop_token_ids
        plain = (reasoning.decoded(tokenizer, tokens), reasoning.opening(tokenizer, prompt), finished)
        if not self.response_template:
            return Reply(*plain)
        try:
            parsed = self._parsed(prompt, tokens, schemas)
        except (TypeError, ValueError, KeyError, RecursionError):
            parsed = None
        if not schemas:
            return Reply(*plain, parsed)
        has_stray_marker = parsed and any(marker in parsed["content"] for marker in self._call_markers)
        # A parser closes what is open at the end, and would make a call of the arguments so far.
        if parsed is None or has_stray_marker or (parsed.get("tool_calls") and not finished):
            return Reply(*plain, fault=NOT_IN_FORM if finished else CUT_OFF)
        return Reply(*plain, parsed)

    def _parsed(self, prompt: list[int], tokens: list[int], schemas: Sequence[dict[str, Any]]) -> Message:
        tokenizer = self.encoder.tokenizer
        message = tokenizer.parse_response(tokens, self.response_template, prefix=prompt, tools=list(schemas) or None)
        message["content"] = message.get("content") or ""
        if tokens[-1] in self.stop_token_ids and not reasoning.decoded(tokenizer, tokens[-1:]):
            message["content"] = message["content"].removesuffix(tokenizer.decode(tokens[-1:]))
        if "tool_calls" in message:
            message["tool_calls"] = list(map(_checked, message["tool_calls"]))
        return message

    @cached_property
    def _call_markers(self) -> list[str]:
        """The control tokens that the template writes for a tool call, and not for a plain reply."""
        call, plain = (
            self.encoder.template.probe([USER, reply], tools=TOOLS).partition("(user)")[2]
            for reply in (CALL, ASSISTANT)
        )
        return [
            text
            for text in self.encoder.tokenizer.get_added_vocab()
            if text.strip() and text in call and text not in plain
        ]


def tool_call_template(tokenizer: Any) -> dict[str, Any]:
    """The response template with which `transformers` parses this model's tool calls.

    TRL supplies it for older models.
    """
    if own := getattr(tokenizer, "response_template", None):
        return own
    problem = "Tools need a parser for the model's calls, and its tokenizer_config.json has no response_template."
    try:
        from trl.chat_template_utils import add_response_schema
    except ImportError:
        raise UserError(f"{problem} TRL has one for many models: pip install 'frictive[trl]'.") from None
    try:
        return add_response_schema(copy.copy(tokenizer)).response_template
    except ValueError:
        raise UserError(
            f"{problem} TRL has none for its chat template either. Add one, as the guide to response parsing in "
            "transformers describes, or choose another model."
        ) from None


def _checked(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a call has no name")
    arguments = as_object(function.get("arguments") or {})
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    checked = tool_call(function["name"], arguments, call.get("id"))
    json.dumps(checked, ensure_ascii=False).encode()  # JSON can spell half a surrogate pair, which no tokenizer takes
    return checked
