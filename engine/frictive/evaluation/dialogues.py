"""Extracts the dialogue before the reply from a training row of any form."""

from frictive.data import forms, friction
from frictive.data.chat.messages import Chat, chat
from frictive.data.row import Row
from frictive.errors import UnusableRow

COLUMNS = forms.COLUMNS | {*forms.QUESTION}


def dialogue(row: Row) -> Chat:
    if turns := forms.conversation_in_chosen(row):
        if turns[-1]["role"] != "assistant" or len(turns) < 2:
            raise UnusableRow("the chosen conversation does not end with a reply")
        return chat(row, turns[:-1])
    if row.fields.keys() & friction.DIALOGUE and "instruction" not in row.fields:
        return friction.dialogue(row)
    prompt = forms.prompt(row)
    return friction.dialogue(row) if isinstance(prompt, str) else prompt
