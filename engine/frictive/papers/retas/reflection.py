"""The prompts that ask the actor or an observer where the fault lies, and the parsing of their replies."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from frictive.data.chat.messages import Chat
from frictive.inference.requests import THINKING, asking, transcript
from frictive.papers.retas.cases import LABELS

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
# Each takes the rest of its sentence.
_ATTRIBUTION, _ACTION = (
    re.compile(rf"\b{name}[*` ]*:\s*(.*?)(?=[.(<—\n]| - |\baction\b|\Z)", re.IGNORECASE)
    for name in ("attribution", "action")
)


@dataclass(frozen=True)
class Verdict:
    label: str | None = None  # None if the reply does not commit to one
    action: str | None = None
    reason: str = ""
    is_tas: bool = False  # each stage once and in order, nothing outside them, and a label with its action at the end


def prompt(trace: Chat, role: str, style: Style) -> Chat:
    system, agent = ROLES[role]
    return asking(f"{transcript(trace, {'assistant': agent})}\n\n{question(style)}", system)


def question(style: Style) -> str:
    part = "the synthesis" if style == "tas" else "your reply"
    return f"{QUESTION}\n\n{STYLES[style]} End {part} with the lines `Attribution: LABEL` and `Action: ACTION`."


def verdict(reply: str) -> Verdict:
    """Parses a reply. The label comes from the last `Attribution:` line, or from a reply that is only a label."""
    reply = THINKING.sub("", reply)
    if any(reply.count(tag) > 1 for stage in STAGES for tag in (f"<{stage}>", f"</{stage}>")):
        return Verdict()
    stages = {stage: reply.partition(f"<{stage}>")[2].partition(f"</{stage}>")[0].strip() for stage in STAGES}
    marks = list(_ATTRIBUTION.finditer(reply))
    said = marks[-1][1] if marks else (stages["synthesis"] or reply).strip("*`. \n")
    if not (label := _only(LABELS, said)) or not (marks or said.lower() == label.lower()):
        return Verdict()
    action = _only(tuple(ACTIONS.values()), "".join(_ACTION.findall(reply)[-1:]))
    reason = stages["antithesis"] or reply[: marks[-1].start() if marks else 0].strip()
    is_concluded = action == ACTIONS[label] and all(
        pattern.search(stages["synthesis"]) for pattern in (_ATTRIBUTION, _ACTION)
    )
    return Verdict(label, action, reason, bool(is_concluded and _WHOLE.fullmatch(reply)))


def committed(reply: str) -> Verdict:
    """The stricter verdict that training rewards.

    A reply that attributes twice or lists every label gets no label. An action that does not match the label is
    dropped.
    """
    said = THINKING.sub("", reply)
    parsed = verdict(reply)
    if (
        not parsed.label
        or len(_ATTRIBUTION.findall(said)) > 1
        or all(re.search(rf"\b{name}\b", said) for name in LABELS)
    ):
        return Verdict()
    return parsed if parsed.action == ACTIONS[parsed.label] else replace(parsed, action=None)


def _only(words: tuple[str, ...], text: str) -> str | None:
    named = [word for word in words if re.search(rf"\b{word}\b", text, re.IGNORECASE)]
    return named[0] if len(named) == 1 else None
