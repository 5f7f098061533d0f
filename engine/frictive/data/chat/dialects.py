"""Converts messages in the formats of TRL, ShareGPT, OpenAI and Anthropic to one common form."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from frictive.errors import UserError

Message = dict[str, Any]
ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "ai": "assistant",
    "observation": "tool",
    "function": "tool",
}
PLAIN_ROLES = ("system", "user", "assistant")
REASONING = "reasoning_content"  # the one field under which a message that has been read keeps its reasoning
REASONING_FIELDS = (REASONING, "reasoning", "thinking")
NO = ("false", "no", "0", "0.0")
YES = ("true", "yes", "1", "1.0")


def is_blank(turns: list[Message]) -> bool:
    return not any(
        turn["content"].strip() or turn.get("tool_calls") or turn.get(REASONING)
        for turn in turns
        if turn["role"] not in ("system", "developer")
    )


def is_false(value: Any) -> bool:
    """Whether the value is false, "no" or 0, in any letter case."""
    return str(value).strip().lower() in NO


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def tool_call(name: str, arguments: Any, call_id: str | None = None) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return call if call_id is None else {"id": call_id} | call


def with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    """With each tool call's arguments converted, by `as_object` or `as_json_text`."""
    calls = [
        call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message


def as_object(arguments: Any) -> Any:
    """Broken JSON stays text: a log may hold a model's failed call, which a judge can still read."""
    with suppress(ValueError):
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    return arguments


def as_json_text(arguments: dict[str, Any]) -> str:
    return json.dumps(arguments, ensure_ascii=False)


def read_message(item: Any, where: str) -> list[Message]:
    """The message in the form for chat templates. Each tool result in Anthropic's form becomes its own message."""
    if not isinstance(item, dict):
        raise UserError(f"{where} must hold messages such as {{'role': 'user', 'content': '…'}}, not {item!r:.60}.")
    if item.keys() == {"role", "content"} and item["role"] in PLAIN_ROLES and isinstance(item["content"], str):
        return [dict(item)]  # as most are
    message = {key: value for key, value in item.items() if value is not None}
    role = message.pop("from", message.get("role"))
    content = message.pop("value", message.get("content"))
    if content is None and ("content" in item or message.keys() & {"tool_calls", "function_call", *REASONING_FIELDS}):
        content = ""
    if not isinstance(role, str) or not isinstance(content, str | list):
        raise UserError(f"{where} has a message without a role and a text content: {item!r:.80}.")
    role = role.strip().lower()
    if not re.fullmatch(r"[a-z_]+", role):
        raise UserError(f"{where} has a message whose role is {role!r:.40}, not one such as user or assistant.")

    blocks = _blocks(content, where)
    content = "".join(block["text"] for block in blocks["text"])
    calls = [*_listed(message.pop("tool_calls", []), where), *_listed(message.pop("function_call", []), where)]
    if role == "function_call":
        role, content, calls = "assistant", "", _listed(content, where)
    thoughts = [message.pop(name) for name in REASONING_FIELDS if isinstance(message.get(name), str)]
    reasoning = next(filter(str.strip, thoughts), "\n\n".join(block["thinking"] for block in blocks["thinking"]))
    is_context = _is_context(message.pop("weight", 1), message.pop("train", True), where)

    message |= {"role": ROLES.get(role, role), "content": content}
    if calls := calls + blocks["tool_use"]:
        message["tool_calls"] = [_call(call, where) for call in calls]
    if reasoning.strip():
        message[REASONING] = reasoning
    if is_context and message["role"] == "assistant":
        message["weight"] = 0
    results = [_result(block, where) for block in blocks["tool_result"]]
    return results if results and is_blank([message]) else [*results, message]


def read_text(content: Any, where: str) -> str:
    """Text that may come as a list of blocks."""
    return "".join(block["text"] for block in _blocks(content, where)["text"])


def _blocks(content: Any, where: str) -> dict[str, list[dict[str, Any]]]:
    """The parts of a content, by their type."""
    blocks: dict[str, list[dict[str, Any]]] = {"text": [], "thinking": [], "tool_use": [], "tool_result": []}
    for part in content if isinstance(content, list) else [content]:
        block = part if isinstance(part, dict) else {"text": part}
        kind = block.get("type")
        if kind in ("tool_use", "tool_result") or (kind == "thinking" and isinstance(block.get(kind), str)):
            blocks[kind].append(block)
        elif isinstance(block.get("text"), str):
            blocks["text"].append(block)
        else:
            raise UserError(f"{where} has a message with a part that is not text or tool use: {part!r:.80}.")
    return blocks


def _result(block: dict[str, Any], where: str) -> Message:
    message = {"role": "tool", "content": read_text(block.get("content") or "", where)}
    return message | ({"tool_call_id": block["tool_use_id"]} if block.get("tool_use_id") else {})


def _listed(calls: Any, where: str) -> list[Any]:
    """Calls that come one or several at a time, as JSON text or not."""
    calls = read_json(calls, where) if calls and isinstance(calls, str) else calls
    return calls if isinstance(calls, list) else [calls] if calls else []


def _call(call: Any, where: str) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f"{where} has a tool call without a name: {call!r:.80}.")
    arguments: Any = next(filter(None, map(function.get, ("arguments", "input", "parameters", "args"))), {})
    return tool_call(function["name"], arguments, call.get("id"))


def _is_context(weight: Any, train: Any, where: str) -> bool:
    for name, value in (("weight", weight), ("train", train)):
        if str(value).strip().lower() not in (*NO, *YES):
            raise UserError(f"{where} has a message whose {name!r} is {value!r:.40}. It must be 0, 1, false or true.")
    return is_false(weight) or is_false(train)


def read_schema(tool: dict[str, Any]) -> dict[str, Any]:
    """Anthropic's form becomes OpenAI's."""
    if "input_schema" not in tool:
        return tool
    described = {key: tool[key] for key in ("name", "description") if tool.get(key) is not None}
    return {"type": "function", "function": described | {"parameters": tool["input_schema"]}}


def read_json(source: str, where: str) -> Any:
    try:
        return json.loads(source)
    except ValueError as error:
        raise UserError(f"{where} holds broken JSON: {error}.") from None
