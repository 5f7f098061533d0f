"""Two models intervene in the same dialogues, and a judge or a reward model says whose intervention is better."""

import json
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import Any

from frictive.data import friction, samples
from frictive.data.messages import Chat, optional
from frictive.data.row import Row
from frictive.data.transcripts import DIALOGUE_ID
from frictive.errors import UnusableRow, UserError
from frictive.evaluation.evaluation import OfAgents, OnRows
from frictive.evaluation.intervals import Estimate, mean
from frictive.friction.agent import interventions
from frictive.teacher.access import Access
from frictive.teacher.requests import usable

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

    def record(self, win: float | None) -> dict[str, Any]:
        shown = {"row": self.row, "prompt": self.dialogue.chat.messages, **dict(zip(SIDES, self.said, strict=True))}
        return shown | {"win": win}

    def blind(self) -> dict[str, Any]:
        """With no sign of who said which."""
        a, b = Random(self.row).sample(self.said, 2)
        return {"row": self.row, "label": "", "a": a, "b": b, "prompt": self.dialogue.chat.messages}


@dataclass(frozen=True, kw_only=True)
class Contest(OfAgents, OnRows):
    data: str = samples.HELD_OUT
    """Held-back dialogues. By default, a small packaged sample."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.against:
            raise UserError("Name the model to compare with, as --against.")

    def dialogues(self) -> dict[int, Dialogue]:
        seen: set[str] = set()

        def dialogue(row: Row) -> Dialogue:
            chat = friction.dialogue(row)
            if (content := json.dumps(chat.messages)) in seen:
                raise UnusableRow("an earlier row has the same dialogue")
            seen.add(content)
            return Dialogue(chat, optional(row, *DIALOGUE_ID) or content, friction.gold(row))

        return self.read(friction.COLUMNS | {*DIALOGUE_ID}, dialogue)

    def bouts(self, dialogues: dict[int, Dialogue], access: Access, unusable: Counter[str]) -> list[Bout]:
        """Where both have something to say."""
        requests = [self.writing(one.chat) for one in dialogues.values()]
        replies = [interventions(agent, requests, side) for side, agent in self.agents(access)]
        return [
            Bout(row, dialogue, (ours.text, theirs.text))
            for (row, dialogue), ours, theirs in zip(dialogues.items(), *replies, strict=True)
            if usable([ours], "model", unusable) & usable([theirs], "against", unusable)
        ]


def results_of(bouts: list[Bout], rows: list[dict[str, Any]]) -> dict[str, dict[str, Estimate]]:
    groups, wins = [bout.dialogue.group for bout in bouts], [row["win"] for row in rows]
    results = {
        "model": {
            "win_rate": mean(wins, groups),
            "ties": mean([None if w is None else w == 0.5 for w in wins], groups),
        },
        "against": {"win_rate": mean([None if win is None else 1 - win for win in wins], groups)},
    }
    for name in dict.fromkeys(name for row in rows for name in row["scores"]):
        pairs = [row["scores"].get(name) for row in rows]
        for index, side in enumerate(SIDES):
            results[side][name] = mean([pair and pair[index] for pair in pairs], groups)
        results.setdefault("difference", {})[name] = mean([pair and pair[0] - pair[1] for pair in pairs], groups)
    return results
