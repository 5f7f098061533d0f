"""Reading a row's fields, and checking them once."""

import math
from dataclasses import dataclass, field
from typing import Any

from frictive.data.chat.dialects import Message, read_json, read_message, read_schema, read_text
from frictive.data.row import Row
from frictive.errors import UserError

TRUTH_VALUES = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


@dataclass(frozen=True)
class Chat:
    """Messages, and what else the chat template is to be given, such as `tools`."""

    messages: list[Message]
    options: dict[str, Any] = field(default_factory=dict)


def column(row: Row, *names: str) -> str:
    """The first of these columns that the row has, and if possible one that is not null."""
    for name in sorted(names, key=lambda name: row.fields.get(name) is None):
        if name in row.fields:
            return name
    raise UserError(
        f"{row.where}: no column {' or '.join(map(repr, names))}. The row has {', '.join(row.fields) or 'none'}; "
        f"if it goes by another name, add --columns {names[0]}=NAME."
    )


def text(row: Row, *names: str) -> str:
    name = column(row, *names)
    value = row.fields[name]
    if isinstance(value, list | dict | bool):
        raise UserError(f"{row.where}: {name!r} must be text, not a {type(value).__name__}.")
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else str(value)


def number(row: Row, name: str, default: float) -> float:
    if name not in row.fields or not (written := text(row, name).strip()):
        return default
    if (value := finite(written)) is None:
        raise UserError(f"{row.where}: {name!r} must be a number, such as 0.5, not {written!r:.40}.")
    return value


def finite(written: str) -> float | None:
    try:
        value = float(written)
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def optional(row: Row, *names: str) -> str:
    """The text of the first of these columns that has any."""
    return next(filter(None, (text(row, name).strip() for name in names if name in row.fields)), "")


def is_chat(row: Row, name: str) -> bool:
    return isinstance(row.fields.get(name), list | dict)


def messages(row: Row, name: str, role: str) -> list[Message]:
    """The column as messages. Text becomes one message from `role`."""
    if not is_chat(row, name):
        return [{"role": role, "content": text(row, name)}]
    value = row.fields[name]
    items = value if isinstance(value, list) else [value]
    return [message for item in items for message in read_message(item, f"{row.where}: {name!r}")]


def chat(row: Row, turns: list[Message]) -> Chat:
    """These turns with the row's `system`, `tools` and `chat_template_kwargs`."""
    turns = _with_system(row, turns)
    options = _structure(row, "chat_template_kwargs", dict)
    tools = _structure(row, "tools", list)
    if not all(isinstance(tool, dict) for tool in tools):
        raise UserError(f"{row.where}: each of 'tools' must be a JSON schema.")
    return Chat(turns, {"tools": [*map(read_schema, tools)], **options} if tools else options)


def _with_system(row: Row, turns: list[Message]) -> list[Message]:
    """System prompts from the column, the `prompt` and the turns are joined in that order, and none is repeated."""
    found = [{"role": "system", "content": system}] if (system := _system(row)) else []
    if turns and is_chat(row, "prompt"):  # a whole conversation may leave it there
        found += [turn for turn in messages(row, "prompt", "user")[:1] if turn["role"] == "system"]
    if turns and turns[0]["role"] == "system":
        found = [*found, turns[0]]
        turns = turns[1:]
    if not found:
        return turns
    distinct = {turn["content"].strip(): turn["content"] for turn in found}
    joined = "\n\n".join(content for stripped, content in distinct.items() if stripped)
    return [found[-1] | {"content": joined or found[-1]["content"]}, *turns]


def _system(row: Row) -> str:
    """Anthropic's logs may keep it as a list of text blocks."""
    value = row.fields.get("system")
    if isinstance(value, list):
        return read_text(value, f"{row.where}: 'system'")
    return text(row, "system") if "system" in row.fields else ""


def _structure(row: Row, name: str, kind: type) -> Any:
    value = row.fields.get(name) or kind()
    if isinstance(value, str):
        value = read_json(value, f"{row.where}: {name!r}")
    if not isinstance(value, kind):
        raise UserError(f"{row.where}: {name!r} must be a JSON {'array' if kind is list else 'object'}.")
    return value
