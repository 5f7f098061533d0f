"""Two models reply to the same dialogues, and a judge or a reward model says whose reply is better."""

import json
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import Any

from frictive.data import forms, friction, samples
from frictive.data.chat.messages import Chat, optional
from frictive.data.reading.transcripts import DIALOGUE_ID
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.evaluation import dialogues
from frictive.evaluation.evaluation import OnRows
from frictive.evaluation.intervals import Estimate, mean
from frictive.inference.access import Access
from frictive.options import Sources
from frictive.papers.faaf.agent import OfFrictionAgents

SIDES = ("model", "against")


@dataclass(frozen=True)
class Dialogue:
    chat: Chat
    group: str
    gold: str


@dataclass(frozen=True)
class Bout:
    row: int
    dialogue: Dialogue
    said: tuple[str, str]  # by SIDES
    faults: tuple[str, str]  # why each is no answer, such as being empty or cut off

    @property
    def forfeit(self) -> float | None:
        """The model's result if either side failed to answer: 1 for a win, 0 for a loss, and 0.5 if both failed."""
        ours, theirs = map(bool, self.faults)
        return (1 + theirs - ours) / 2 if ours or theirs else None

    def record(self, win: float | None) -> dict[str, Any]:
        shown = {"row": self.row, "prompt": self.dialogue.chat.messages, **dict(zip(SIDES, self.said, strict=True))}
        return shown | {"win": win, "failed": {side: why for side, why in zip(SIDES, self.faults, strict=True) if why}}

    def blind(self) -> dict[str, Any]:
        """The two replies in a random order and without the models' names, for a person to label."""
        a, b = Random(self.row).sample(self.said, 2)
        return {"row": self.row, "label": "", "a": a, "b": b, "prompt": self.dialogue.chat.messages}


@dataclass(frozen=True, kw_only=True)
class Contest(OfFrictionAgents, OnRows):
    data: Sources = samples.HELD_OUT
    """Held-out dialogues. By default, a small packaged sample."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.against:
            raise UserError("Name the model to compare with, as --against.")

    def dialogues(self) -> dict[int, Dialogue]:
        seen: set[str] = set()

        def dialogue(row: Row) -> Dialogue:
            friction.skip_if_silent(row)
            chat = dialogues.dialogue(row)
            if (content := json.dumps(chat.messages)) in seen:
                raise UnusableRow("an earlier row has the same dialogue")
            seen.add(content)
            gold = "" if forms.conversation_in_chosen(row) else friction.gold(row)
            return Dialogue(chat, optional(row, *DIALOGUE_ID) or content, gold)

        return self.read(dialogues.COLUMNS | {*DIALOGUE_ID}, dialogue)

    def bouts(self, numbered: dict[int, Dialogue], access: Access) -> list[Bout]:
        chats = [dialogue.chat for dialogue in numbered.values()]
        replies = [self.interventions(agent, chats, side, may_wait=False) for side, agent in self.agents(access)]
        return [
            Bout(row, dialogue, (ours.text, theirs.text), (ours.fault, theirs.fault))
            for (row, dialogue), ours, theirs in zip(numbered.items(), *replies, strict=True)
        ]


def failures_of(bouts: list[Bout]) -> Counter[str]:
    return Counter(
        f"{side}: {fault}" for bout in bouts for side, fault in zip(SIDES, bout.faults, strict=True) if fault
    )


def results_of(bouts: list[Bout], rows: list[dict[str, Any]]) -> dict[str, dict[str, Estimate]]:
    groups = [bout.dialogue.group for bout in bouts]
    wins = [row["win"] for row in rows]
    results = {
        "model": {
            "win_rate": mean(wins, groups),
            "ties": mean([None if w is None else w == 0.5 for w in wins], groups),
        },
        "against": {"win_rate": mean([None if win is None else 1 - win for win in wins], groups)},
    }
    for index, side in enumerate(SIDES):
        results[side]["reply_length"] = mean([len(bout.said[index]) for bout in bouts], groups)
        results[side]["failed"] = mean([bool(bout.faults[index]) for bout in bouts], groups)
    for name in dict.fromkeys(name for row in rows for name in row["scores"]):
        pairs = [row["scores"].get(name) for row in rows]
        for index, side in enumerate(SIDES):
            results[side][name] = mean([pair and pair[index] for pair in pairs], groups)
        results.setdefault("difference", {})[name] = mean([pair and pair[0] - pair[1] for pair in pairs], groups)
    return results
