"""Asking where the fault lies, from either role, and reading the reply."""

import re
from dataclasses import dataclass
from typing import Literal

from frictive.data.messages import Chat
from frictive.retas.cases import LABELS
from frictive.teacher.requests import asking, transcript

Style = Literal["plain", "objective", "dual", "tas"]
ROLES = {
    "actor": ("You are the agent in this record, looking back on your own work.", "You"),
    "observer": ("You are a reviewer, auditing the work of another agent.", "The agent"),
}
ACTIONS = dict(zip(LABELS, ("Search", "Revise", "Confirm"), strict=True))
STAGES = ("thesis", "antithesis", "synthesis")
QUESTION = """Where does the fault lie?
FalseExt: needed information was missing or misleading. Action: Search
FalseInt: the information was enough, and the reasoning was wrong. Action: Revise
True: nothing went wrong. Action: Confirm"""
STYLES: dict[Style, str] = {
    "plain": "Give your reason briefly.",
    "objective": "Be objective: set aside whose work it is. Give your reason briefly.",
    "dual": "First argue briefly as the one who did the work, and then as a critical reviewer.",
    "tas": "Write <thesis>your first reaction</thesis> <antithesis>a check of it against the evidence</antithesis> "
    "<synthesis>your conclusion</synthesis>.",
}
_WHOLE = re.compile(r"\s*".join(["", *(rf"<{stage}>\s*\S.*</{stage}>" for stage in STAGES), ""]), re.DOTALL)


@dataclass(frozen=True)
class Verdict:
    label: str | None = None  # None if the reply does not commit to one
    action: str | None = None
    reason: str = ""
    is_tas: bool = False  # each stage once and in order, nothing outside them, and a label and an action at the end


def prompt(trace: Chat, role: str, style: Style) -> Chat:
    system, agent = ROLES[role]
    ending = f"{STYLES[style]} Conclude with the lines `Attribution: LABEL` and `Action: ACTION`."
    return asking(f"{transcript(trace, {'assistant': agent})}\n\n{QUESTION}\n\n{ending}", system)


def verdict(reply: str) -> Verdict:
    """Its conclusion must name one label: the synthesis, or else what follows `Attribution:`, or else all of it."""
    reply = reply.rpartition("</think>")[2]
    if any(reply.count(tag) > 1 for stage in STAGES for tag in (f"<{stage}>", f"</{stage}>")):
        return Verdict()
    stages = {stage: reply.partition(f"<{stage}>")[2].partition(f"</{stage}>")[0].strip() for stage in STAGES}
    marked = re.search(r"attribution\W{0,3}:", reply, re.IGNORECASE)
    conclusion = stages["synthesis"] or reply[marked.start() if marked else 0 :]
    if not (label := _only(LABELS, conclusion)):
        return Verdict()
    action = _only(tuple(ACTIONS.values()), re.split(r"(?i)action\W{0,3}:", conclusion, maxsplit=1)[-1])
    reason = stages["antithesis"] or reply[: marked.start() if marked else 0].strip()
    return Verdict(label, action, reason, bool(action and _WHOLE.fullmatch(reply)))


def committed(reply: str) -> Verdict:
    """For training, where a reply that lists every label says nothing, wherever it lists them."""
    return Verdict() if all(re.search(rf"\b{label}\b", reply) for label in LABELS) else verdict(reply)


def _only(words: tuple[str, ...], text: str) -> str | None:
    named = [word for word in words if re.search(rf"\b{word}\b", text)]
    return named[0] if len(named) == 1 else None
