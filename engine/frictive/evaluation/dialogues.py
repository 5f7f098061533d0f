"""The dialogue that a reply is to follow, in a row of any form that can be trained on."""

import re

from frictive.data import forms, friction
from frictive.data.chat.messages import Chat, chat, is_chat, messages, optional
from frictive.data.row import Row
from frictive.errors import UnusableRow

COLUMNS = forms.COLUMNS | {*forms.QUESTION}
SPEAKER = re.compile(r"(?:\A|\n\n)(Human|Assistant):")
ROLES = {"Human": "user", "Assistant": "assistant"}


def dialogue(row: Row) -> Chat:
    if turns := conversation_in_chosen(row):
        if turns[-1]["role"] != "assistant" or len(turns) < 2:
            raise UnusableRow("the chosen conversation does not end with a reply")
        return chat(row, turns[:-1])
    if row.fields.keys() & friction.DIALOGUE and "instruction" not in row.fields:
        return friction.dialogue(row)
    prompt = forms.prompt(row)
    return friction.dialogue(row) if isinstance(prompt, str) else prompt


def conversation_in_chosen(row: Row) -> list[dict]:
    """Preference data may keep the whole conversation there, as messages or as a transcript."""
    if is_chat(row, "chosen"):
        turns = messages(row, "chosen", "assistant")
        return turns if turns and turns[0]["role"] in ("system", "user") else []
    before, *parts = SPEAKER.split(optional(row, "chosen"))
    if before or parts[:1] != ["Human"]:
        return []
    return [{"role": ROLES[name], "content": said.strip()} for name, said in zip(parts[::2], parts[1::2], strict=True)]
