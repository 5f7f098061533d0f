"""FAAF's rows, in our column layout and the authors' three, and the form of a reply."""

import re
from dataclasses import dataclass

from frictive.data.chat.dialects import REASONING, Message, is_blank
from frictive.data.chat.messages import TRUTH_VALUES, Chat, chat, column, messages, text
from frictive.data.chat.reasoning import THINK, with_reasoning
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError

STATE = ("<frictive_state>", "</frictive_state>")
RATIONALE = ("<rationale>", "</rationale>")

INTERVENE = "intervene"
DIALOGUE = ("prompt", "context", "chosen_context")
STATE_PARTS = ("task_state", "belief_state", "contradiction_reason")
_SIDED = ("frictive_state", *STATE_PARTS, "friction", "friction_statement", "rationale")
COLUMNS = frozenset({*DIALOGUE, INTERVENE, "frictive_state", *STATE_PARTS, "chosen", "rejected"}) | {
    f"{side}_{name}" for side in ("chosen", "rejected") for name in _SIDED
}
_ASIDE = "(?:frictive_state|rationale)"


@dataclass(frozen=True)
class Intervention:
    state: str  # φ in its tags, which the conditioned reply starts with
    turn: Message  # its content is the rationale in its tags, if there is one, then the intervention

    @property
    def conditioned(self) -> str:
        return f"{self.state}\n{self.turn['content']}"

    @property
    def conditioned_turn(self) -> Message:
        return self.turn | {"content": self.conditioned}


def dialogue(row: Row) -> Chat:
    prompt = chat(row, messages(row, column(row, *DIALOGUE), "user"))
    if is_blank(prompt.messages):
        raise UnusableRow("the dialogue is empty")
    return prompt


def is_silent(row: Row) -> bool:
    """Whether the agent is to say nothing. A row without a value in `intervene` has a reply."""
    value = row.fields.get(INTERVENE)
    written = str(value).strip().lower()
    if value is None or written in ("", "nan"):  # a table's empty cell
        return False
    if written not in TRUTH_VALUES:
        raise UserError(f"{row.where}: {INTERVENE!r} must be true or false, not {value!r:.40}.")
    return not TRUTH_VALUES[written]


def skip_if_silent(row: Row) -> None:
    if is_silent(row):
        raise UnusableRow("it is a silent row, which has no reply")


def system_prompt(row: Row, *, is_agents: bool) -> str | None:
    """That of a friction agent's row, empty if it has none. `is_agents` counts a row that has no frictive state."""
    if not (is_agents or has_state(row) or is_silent(row)):
        return None
    name = next((name for name in (*DIALOGUE, "messages", "conversations", "chosen") if row.has(name)), None)
    opening = chat(row, messages(row, name, "user") if name else []).messages[:1]
    return next((message["content"] for message in opening if message["role"] == "system"), "")


def has_state(row: Row) -> bool:
    """Whether it is a FAAF row. A null state does not make it one, unless only FAAF's layouts can read its dialogue."""
    names = _state_columns(row)
    return row.has(*names) or (bool(names) and row.has(*DIALOGUE) and not row.has("prompt", "instruction"))


def _state_columns(row: Row) -> list[str]:
    return [name for name in row.fields if name.endswith(("frictive_state", *STATE_PARTS))]


def intervention(row: Row, side: str) -> Intervention:
    """`side` is "chosen" or "rejected"."""
    said = reply(row, side)
    state = _state(row, side)
    if not state:
        raise UnusableRow("the frictive state is empty")
    return Intervention(state.join(STATE), said)


def reply(row: Row, side: str) -> Message:
    name = column(row, side, f"{side}_friction", f"{side}_friction_statement")
    turn = _turn(row, name)
    if not (said := turn["content"]):
        raise UnusableRow("a reply is empty")
    names = [f"{name}_rationale", f"{side}_friction_rationale", f"{side}_rationale"]
    rationale = text(row, *names).strip() if row.fields.keys() & names else ""
    return turn | {"content": f"{rationale.join(RATIONALE)}\n{said}" if rationale else said}


def gold(row: Row) -> str:
    """The chosen intervention as the group would hear it, if the row has one."""
    names = ("chosen", "chosen_friction", "chosen_friction_statement")
    return spoken(_turn(row, column(row, *names))["content"]) if row.fields.keys() & names else ""


def spoken(written: str) -> str:
    """What the group hears of a model's reply: neither φ nor the rationale, whether or not their tags are whole."""
    outside = re.sub(rf"<({_ASIDE})>.*?(?:</\1>|\Z)", "", written, flags=re.DOTALL)
    return re.split(rf"</{_ASIDE}>", outside)[-1].strip()


def _turn(row: Row, name: str) -> Message:
    """With any reasoning in its own field, so that it stays ahead of φ."""
    turns = messages(row, name, "assistant")
    if [turn["role"] for turn in turns] != ["assistant"]:
        raise UserError(f"{row.where}: {name!r} must be text, or one message from the assistant.")
    reasoning, said = THINK.split(turns[0]["content"])
    return with_reasoning(turns[0], turns[0].get(REASONING, reasoning), said.strip())


def _state(row: Row, side: str) -> str:
    """A side's own columns come before shared ones, and a whole state before its parts."""
    for parts in (("frictive_state",), STATE_PARTS):
        owned = [(text(row, name).strip() for name in (f"{side}_{part}", part) if name in row.fields) for part in parts]
        if state := "\n".join(filter(None, (next(filter(None, texts), "") for texts in owned))):
            return state
    return "" if _state_columns(row) else text(row, "frictive_state", "belief_state")  # names what is missing
