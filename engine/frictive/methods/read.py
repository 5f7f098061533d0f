"""Reads a row's columns for a method of your own. A mistake in the data raises `UserError` with the row's location."""

from collections.abc import Sequence
from dataclasses import replace

from frictive.data import forms
from frictive.data.chat import messages
from frictive.data.chat.dialects import read_json
from frictive.data.chat.messages import Chat, text
from frictive.data.forms import COLUMNS, ChatReplies, TextReplies, pair
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError

__all__ = ["COLUMNS", "completion", "completions", "label", "listed", "number", "numbers", "pair", "text"]

Replies = ChatReplies | TextReplies


def completion(row: Row, name: str = "completion") -> Replies:
    """The prompt and one reply, whatever the row's label. In a whole conversation the reply is the last turn."""
    unlabelled = replace(row, fields=row.fields | {"label": None})
    match forms.demonstration(unlabelled):
        case str():
            raise UserError(f"{row.where}: there is no column 'prompt'. If it has another name, use --columns.")
        case Chat() as conversation:
            prompt, reply = conversation.messages[:-1], conversation.messages[-1:]
            if not prompt or reply[0]["role"] != "assistant":
                raise UnusableRow("the conversation does not end with a reply to a prompt")
            return ChatReplies(replace(conversation, messages=prompt), {name: reply})
        case replies:
            return replace(replies, replies={name: replies.replies["chosen"]})  # type: ignore[arg-type]


def completions(row: Row, column: str, names: Sequence[str]) -> Replies:
    """The prompt and each reply in a list column. They take the first of `names`, in order."""
    items = listed(row, column)
    if len(items) > len(names):
        raise UserError(f"{row.where}: {column!r} has {len(items)} replies, but the method takes {len(names)} at most.")
    if not items or None in items:
        raise UnusableRow("a reply is empty")
    # A row with a frictive state keeps its reply in `chosen`, and any other in `completion`.
    first, *others = (
        completion(replace(row, fields=row.fields | {"completion": item, "chosen": item}), name)
        for name, item in zip(names, items, strict=False)
    )
    if any(other.prompt != first.prompt for other in others):
        raise UserError(f"{row.where}: the replies in {column!r} must have one form and follow one prompt.")
    replies = {name: reply for each in (first, *others) for name, reply in each.replies.items()}
    return replace(first, replies=replies)  # type: ignore[arg-type]


def label(row: Row, column: str = "label") -> bool:
    value = row.fields[messages.column(row, column)]
    if (result := messages.TRUTH_VALUES.get(str(value).strip().lower())) is None:
        raise UserError(f"{row.where}: {column!r} must be true or false, not {value!r:.40}.")
    return result


def number(row: Row, column: str) -> float:
    """A number that every row must have."""
    return _finite(row, column, text(row, column))


def numbers(row: Row, column: str) -> list[float]:
    return [_finite(row, column, str(item)) for item in listed(row, column)]


def _finite(row: Row, column: str, written: str) -> float:
    if (value := messages.finite(written)) is None:
        raise UserError(f"{row.where}: {column!r} has {written!r:.40} where a number belongs.")
    return value


def listed(row: Row, column: str) -> list:
    value = row.fields[messages.column(row, column)]
    if isinstance(value, str):  # a table keeps a list as JSON text
        value = read_json(value, f"{row.where}: {column!r}")
    if not isinstance(value, list):
        raise UserError(f"{row.where}: {column!r} must be a list.")
    return value
