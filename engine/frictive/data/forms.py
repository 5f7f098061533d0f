"""The forms in which people keep prompts and replies: TRL's, ShareGPT's, Alpaca's and FAAF's."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile
from os.path import commonprefix

from frictive.data import friction
from frictive.data.chat.dialects import Message, is_blank, is_false
from frictive.data.chat.messages import Chat, chat, column, is_chat, messages, optional, text
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError

SIDES = ("chosen", "rejected")
CONVERSATION = ("messages", "conversations")
COMPLETION = ("completion", "output", "response", "chosen")
COLUMNS = friction.COLUMNS | {*CONVERSATION, *COMPLETION, "instruction", "input", "history", "text"}
QUESTION = ("question", "query", "problem")
PROMPT = ("prompt", *CONVERSATION, "instruction", *QUESTION)
LIKE_A_PROMPT = (*QUESTION, "input", "context")
NO_PROMPT = "there is no prompt column, and the replies share no start"
LAST_TURN = "\nAssistant:"
NO_REPLY = re.compile(rf"{LAST_TURN}\s*\Z")  # how a transcript with an empty reply ends
SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant):")
ROLES = {"Human": "user", "Assistant": "assistant"}


@dataclass(frozen=True)
class ChatReplies:
    prompt: Chat
    replies: dict[str, list[Message]]


@dataclass(frozen=True)
class TextReplies:
    """Text that is already in the form that the model is to see. No chat template applies."""

    prompt: str
    replies: dict[str, str]


def pair(row: Row) -> ChatReplies | TextReplies:
    return alternatives(row, SIDES)


def alternatives(row: Row, columns: Iterable[str]) -> ChatReplies | TextReplies:
    """The prompt and the reply in each of these columns, one of which is `chosen`."""
    result = _replies(row, {name: name for name in columns})
    check_different(*result.replies.values())
    return result


def check_different(first: object, *others: object) -> None:
    if all(other == first for other in others):
        raise UnusableRow("the two replies are identical" if len(others) == 1 else "all replies are identical")


def is_pair(row: Row) -> bool:
    """Whether it has a rejected reply, in any layout."""
    return row.has("rejected", "rejected_friction", "rejected_friction_statement")


def demonstration(row: Row) -> ChatReplies | TextReplies | Chat | str:
    """What supervised fine-tuning learns from: one reply, the assistant's turns in a chat, or a whole text."""
    is_document = row.has("text") and not row.has(*COMPLETION, *CONVERSATION)  # whose label is a class, as in IMDb
    if is_false(row.fields.get("label")) and not is_document:
        raise UnusableRow("its label is false, which marks a reply not to imitate")
    if friction.has_state(row):
        return ChatReplies(friction.dialogue(row), {"chosen": [friction.intervention(row, "chosen").conditioned_turn]})
    name = column(row, *COMPLETION, *CONVERSATION, "text")
    if name in CONVERSATION or (is_chat(row, name) and not _has_prompt(row, name)):
        if not is_chat(row, name):
            raise UserError(f"{row.where}: {name!r} must be a list of messages.")
        return chat(row, messages(row, name, "assistant"))
    if _has_prompt(row, name):
        return _replies(row, {"chosen": name})
    if name == "chosen":  # a whole transcript
        start, marker, last = text(row, name).rpartition(LAST_TURN)
        if marker and not last.strip():
            raise UnusableRow("a reply is empty")
        if marker:
            return TextReplies(start + marker, {"chosen": last})
    if not (document := text(row, "text", "chosen")).strip():
        raise UnusableRow("the text is empty")
    return document


def prompt(row: Row, *, may_be_blank: bool = False) -> Chat | str:
    """The prompt to sample from. The chat template applies unless the column `prompt` is plain text."""
    if friction.has_state(row) or friction.is_silent(row):
        return friction.dialogue(row)
    name = column(row, *PROMPT)
    turns = messages(row, name, "user") if name in QUESTION else _prompt(row)
    while turns and turns[-1]["role"] == "assistant":  # a reference answer
        turns = turns[:-1]
    if not turns or (is_blank(turns) and not may_be_blank):
        raise UnusableRow("the prompt is empty")
    is_plain = name == "prompt" and not is_chat(row, name) and not row.has("system")
    return text(row, name) if is_plain else chat(row, turns)


def episode_prompt(row: Row, *, optional: bool) -> Chat:
    """Always a chat, as further turns follow. If it is `optional`, an environment's `reset` may supply all its text."""
    if optional and not (friction.has_state(row) or row.has(*PROMPT)):
        return chat(row, [{"role": "user", "content": ""}])
    found = prompt(row, may_be_blank=optional)
    return chat(row, [{"role": "user", "content": found}]) if isinstance(found, str) else found


def conversation_in_chosen(row: Row) -> list[Message]:
    """Preference data may keep the whole conversation there, as messages or as a transcript."""
    if is_chat(row, "chosen"):
        turns = messages(row, "chosen", "assistant")
        return turns if turns and turns[0]["role"] in ("system", "user") else []
    return transcript_turns(optional(row, "chosen"))


def transcript_turns(transcript: str) -> list[Message]:
    """Of a text in the form `Human: … Assistant: …`. Any other text has none."""
    before, *parts = SPEAKER.split(transcript)
    if before or parts[:1] != ["Human"]:
        return []
    return [{"role": ROLES[name], "content": turn.strip()} for name, turn in zip(parts[::2], parts[1::2], strict=True)]


def said(reply: str) -> list[Message]:
    return [{"role": "assistant", "content": reply}]


def _replies(row: Row, names: dict[str, str]) -> ChatReplies | TextReplies:
    """`names` gives the column of each reply."""
    if friction.has_state(row):
        return ChatReplies(friction.dialogue(row), {side: [friction.reply(row, side)] for side in names})
    first = column(row, names["chosen"])
    explicit = _has_prompt(row, first)
    conversational = any(is_chat(row, name) for name in ("prompt", *CONVERSATION, *names.values()))
    if conversational or (explicit and ("prompt" not in row.fields or row.has("system"))):
        turns = {side: messages(row, name, "assistant") for side, name in names.items()}
        prompt = _prompt(row) if explicit else _shared_turns(*turns.values())
        turns = {side: messages[0 if explicit else len(prompt) :] for side, messages in turns.items()}
        if any(map(is_blank, turns.values())):
            raise UnusableRow("a reply is empty")
        if is_blank(prompt):
            raise UnusableRow("the prompt is empty" if explicit else NO_PROMPT)
        return ChatReplies(chat(row, prompt), turns)
    texts = {side: text(row, name) for side, name in names.items()}
    start = text(row, "prompt") if explicit else _shared_start(*texts.values())
    texts = {side: reply[0 if explicit else len(start) :] for side, reply in texts.items()}
    if any(not reply.strip() or NO_REPLY.search(start[-20:] + reply) for reply in texts.values()):
        raise UnusableRow("a reply is empty")
    if not start.strip():
        raise UnusableRow("the prompt is empty" if explicit else NO_PROMPT)
    return TextReplies(start, texts)


def _has_prompt(row: Row, reply: str) -> bool:
    """A reply that is a whole conversation holds its prompt, whatever other columns repeat it."""
    if is_chat(row, reply) and any(turn["role"] in ("system", "user") for turn in messages(row, reply, "user")[:1]):
        return False
    if any(name in row.fields for name in ("prompt", *CONVERSATION, "instruction")):
        return True
    for name in LIKE_A_PROMPT:
        value = row.fields.get(name)
        if isinstance(value, str) and value.strip() not in str(row.fields[reply]):
            raise UserError(
                f"{row.where}: there is no column 'prompt'. If {name!r} is it, add --columns prompt={name}."
            )
    return False


def _prompt(row: Row) -> list[Message]:
    if (name := column(row, "prompt", *CONVERSATION, "instruction")) != "instruction":
        return messages(row, name, "user")
    history = row.fields.get("history") or []
    if not isinstance(history, list) or not all(isinstance(x, list) and [*map(type, x)] == [str, str] for x in history):
        raise UserError(f"{row.where}: 'history' must be a list of [instruction, reply] pairs.")
    asked = "\n".join(
        filter(None, (text(row, name) for name in ("instruction", "input", "context") if name in row.fields))
    )
    earlier = [turn for user, reply in history for turn in ({"role": "user", "content": user}, *said(reply))]
    return [*earlier, {"role": "user", "content": asked}]


def _shared_turns(*conversations: list[Message]) -> list[Message]:
    check_different(*conversations)
    shared = takewhile(lambda turns: turns.count(turns[0]) == len(turns), zip(*conversations, strict=False))
    return [turns[0] for turns in shared]


def _shared_start(*texts: str) -> str:
    """Split where TRL splits: a space goes with the replies, and the shorter text keeps a character."""
    check_different(*texts)
    shared = commonprefix(texts)
    return shared[:-1] if shared in texts else shared.removesuffix(" ")
