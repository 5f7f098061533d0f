"""Applies the tokenizer's chat template, and finds which form of messages it needs and which it would drop."""

import json
import re
from datetime import date
from functools import lru_cache
from typing import Any

from jinja2 import TemplateError

from frictive.data.chat.dialects import REASONING, REASONING_FIELDS, Message, as_json_text, tool_call, with_arguments
from frictive.data.chat.messages import Chat
from frictive.data.chat.reasoning import KNOWN_TAGS, THINK, with_reasoning
from frictive.errors import UnusableRow

# For a tokenizer with no template. It is saved with the trained model, so that use matches training.
PLAIN = (
    "{% if bos_token and bos_token != eos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '' if loop.last and not add_generation_prompt "
    "else '\\n\\n' }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

# Rendering these messages shows how a template behaves. Mistral's accepts only call ids of nine characters.
SYSTEM, DEVELOPER, USER, ASSISTANT = (
    {"role": role, "content": f"({role})"} for role in ("system", "developer", "user", "assistant")
)
CALL = {"role": "assistant", "content": "", "tool_calls": [tool_call("name", {"key": "(argument)"}, "call00000")]}
RESULT = {"role": "tool", "content": "(tool)", "tool_call_id": "call00000"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
SCHEMA = {"name": "name", "description": "(schema)", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": SCHEMA}]

Shape = tuple[str, bool, int]  # of a message: its role, whether it has text, and how many tools it calls


class Template:
    def __init__(self, tokenizer: Any) -> None:
        tokenizer.chat_template = tokenizer.chat_template or PLAIN
        self._tokenizer = tokenizer
        self._special = tokenizer.special_tokens_map
        # For a template that prints the date, as those of Llama 3.2 and gpt-oss do. It stays the same from row to
        # row, and a run that resumes sets it to the run's first day.
        self.today = date.today() if "strftime_now" in str(tokenizer.chat_template) else None
        self._loss = lru_cache(maxsize=1024)(self._find_loss)

        # Each probe relies on the answers to those before it.
        self._wants_parts = self._wants_json_text = False
        self._takes_system = {True: True, False: True}  # with a generation prompt, and without
        self._wants_parts = "(user)" not in self.probe([USER]) + self.probe([SYSTEM, USER, ASSISTANT])
        self._takes_system = {
            True: "(system)" in self.probe([SYSTEM, USER], open_turn=True),
            False: "(system)" in self.probe([SYSTEM, USER, ASSISTANT]),
        }
        self._takes_developer = "(developer)" in self.probe([DEVELOPER, USER], open_turn=True)
        with_object = self.probe([USER, CALL], tools=TOOLS)
        self._wants_json_text = "(argument)" not in with_object or "{'key': '(argument)'}" in with_object
        self._takes_bare_schemas = "(schema)" in self.probe([USER], open_turn=True, tools=[SCHEMA])

        source = self._source({})
        self.tags = next((tags for tags in KNOWN_TAGS if tags.closing in source), THINK)
        self._knows_tags = self.tags.closing in source
        self._wants_reasoning_field = self._reads_reasoning_from_the_field_alone()

    def adapted(self, chat: Chat) -> Chat:
        """An escaped chat, with its roles, its reasoning and its tools' schemas as this template looks for them."""
        messages = [self._with_own_reasoning(turn) if turn["role"] == "assistant" else turn for turn in chat.messages]
        if not self._takes_developer:  # OpenAI's name for the system prompt
            messages = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in messages]
        if self._takes_bare_schemas or not chat.options.get("tools"):
            return Chat(messages, chat.options)
        return Chat(messages, chat.options | {"tools": [*map(_wrapped, chat.options["tools"])]})

    def reasoning_of(self, message: Message) -> tuple[str | None, str]:
        """An adapted message's reasoning, or None, and its answer."""
        if REASONING in message:
            return message[REASONING].strip(), message["content"]
        return self.tags.split(message["content"], needs_opening=not self._knows_tags)

    def check(self, chat: Chat) -> None:
        """Raises `UnusableRow` if the template would leave out a message, a tool call or the tools."""
        calls = [call for turn in chat.messages for call in turn.get("tool_calls", ())]
        if not all(isinstance(call["function"]["arguments"], dict) for call in calls):
            raise UnusableRow("a tool call's arguments are not a JSON object")
        shapes = tuple(
            (turn["role"], bool(self.reasoning_of(turn)[1].strip()), len(turn.get("tool_calls", ())))
            for turn in chat.messages
        )
        if loss := self._loss(shapes, bool(chat.options.get("tools"))):
            raise UnusableRow(f"the chat template has no place for {loss}")

    def render(self, chat: Chat, *, open_turn: bool = False) -> str:
        """With `open_turn`, the generation prompt follows the messages."""
        from transformers.utils.chat_template_utils import render_jinja_template  # not for --help, as it takes seconds

        turns = chat.messages
        if not self._takes_system[open_turn] and len(turns) > 1 and turns[0]["role"] == "system":
            turns = [turns[1] | {"content": f"{turns[0]['content']}\n\n{turns[1]['content']}"}, *turns[2:]]
        # A row's options come before ours, so that no row can bring a template of its own.
        ours = {"chat_template": self._source(chat.options), "add_generation_prompt": open_turn}
        try:
            texts, _ = render_jinja_template([[*map(self._spelled, turns)]], **self._special | chat.options | ours)
        except (TemplateError, TypeError, ValueError, IndexError) as refusal:
            raise UnusableRow(f"the chat template refuses it: {refusal!s:.120}") from None
        return texts[0]

    def probe(self, messages: list[Message], *, open_turn: bool = False, **options: Any) -> str:
        """As `render`, but empty if the template refuses."""
        try:
            return self.render(Chat(messages, options), open_turn=open_turn)
        except UnusableRow:
            return ""

    def _source(self, options: dict[str, Any]) -> str:
        source = self._tokenizer.get_chat_template(None, options.get("tools"))
        return _with_fixed_date(self.today, source) if self.today else source

    def _spelled(self, message: Message) -> Message:
        if REASONING in message:
            message = message | dict.fromkeys(REASONING_FIELDS, message[REASONING])
        if self._wants_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        return with_arguments(message, as_json_text) if self._wants_json_text else message

    def _reads_reasoning_from_the_field_alone(self) -> bool:
        def reply(message: Message) -> str:
            return self.probe([USER, message], enable_thinking=True).partition("(user)")[2]

        in_field = reply(ASSISTANT | {REASONING: "(reasoning)"}) + reply(CALL | {REASONING: "(reasoning)"})
        in_content = reply(ASSISTANT | {"content": f"{self.tags.before}(reasoning){self.tags.after}(assistant)"})
        reads_content = self._knows_tags and "(reasoning)" in in_content and in_content.count(self.tags.closing) == 1
        return "(reasoning)" in in_field and not reads_content

    def _with_own_reasoning(self, message: Message) -> Message:
        reasoning, answer = self.reasoning_of(message)
        if reasoning is None and self.tags is not THINK:  # data for any model may use the commonest tags
            reasoning, answer = THINK.split(answer)
            return message if reasoning is None else with_reasoning(message, reasoning, answer)
        if reasoning is None or REASONING in message:
            return message
        if self._wants_reasoning_field:
            return with_reasoning(message, reasoning, answer)
        return message | {"content": self.tags.restored(message["content"])}

    def _find_loss(self, shapes: tuple[Shape, ...], has_tools: bool) -> str:
        """Renders a conversation of this shape in which every text is a label, and names the first that is missing."""
        options = {"tools": TOOLS} if has_tools else {}
        for shape in dict.fromkeys(shapes):
            if shape[0] == "assistant" and (loss := self._loss_in_reply(shape, options)):
                return loss
        messages = _labelled(shapes)
        prompt = messages[:-1] if shapes and shapes[-1][0] == "assistant" else messages
        if not (text := self.probe(prompt, open_turn=True, **options)):
            return ""  # rendering the row itself will give the template's own reason
        labels = set(re.findall(r"\([\w ]+\)", text))
        for message in prompt:
            if (role := message["role"]) != "assistant" and message["content"] and message["content"] not in labels:
                return "tool results" if role == "tool" else f"a {role} message where the row has one"
        return "tools" if has_tools and "(schema)" not in labels else ""

    def _loss_in_reply(self, shape: Shape, options: dict[str, Any]) -> str:
        """It is judged as the latest reply, since a template may shorten it once it is history."""
        [reply] = _labelled((shape,))
        calls = shape[2]
        if not (text := self.probe([USER, reply], **options)):
            return ""
        if missing := sum(f"(argument {call})" not in text for call in range(calls)):
            return "tool calls" if missing == calls else "several tool calls in one message"
        if reply["content"] not in text:
            return "text beside a tool call" if calls else "the assistant's text"
        return ""


def shared_start(first: str, second: str) -> int:
    """How many characters two renderings share at their start, without the part of a tag in which they differ."""
    pieces = (re.findall(r"<[^<>\s]*>|.", text, re.DOTALL) for text in (first, second))
    length = 0
    for piece, other in zip(*pieces, strict=False):
        if piece != other:
            break
        length += len(piece)
    return length


@lru_cache(maxsize=8)
def _with_fixed_date(day: date, source: str) -> str:
    """`transformers` passes no function to a template, so a macro takes the place of its clock."""
    directives = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filters = "".join(f" | replace('{directive}', {json.dumps(day.strftime(directive))})" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source


def _wrapped(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _labelled(shapes: tuple[Shape, ...]) -> list[Message]:
    messages: list[Message] = []
    unanswered: list[str] = []
    for index, (role, has_text, calls) in enumerate(shapes):
        message: Message = {"role": role, "content": f"(text {index})" if has_text else ""}
        if calls:
            unanswered = [f"{index % 10**5:05}{call:04}" for call in range(calls)]
            message["tool_calls"] = [
                tool_call("name", {"key": f"(argument {call})"}, unanswered[call]) for call in range(calls)
            ]
        if role == "tool":
            message["tool_call_id"] = unanswered.pop(0) if unanswered else RESULT["tool_call_id"]
        messages.append(message)
    return messages
