"""Two models intervene in the same dialogues, and a judge or a reward model says whose intervention is better."""

import json
from collections import Counter
from dataclasses import dataclass
from random import Random
from typing import Any

from frictive.data import friction, samples
from frictive.data.messages import Chat, optional, text
from frictive.data.row import Row
from frictive.data.sources import read_rows
from frictive.data.transcripts import DIALOGUE_ID
from frictive.errors import UnusableRow, UserError
from frictive.evaluation.evaluation import OfAgents, OnRows
from frictive.evaluation.intervals import Estimate, kappa, mean
from frictive.evaluation.report import SHEET, Report
from frictive.friction.agent import interventions
from frictive.teacher.access import Access
from frictive.teacher.requests import Choose, Rate, asking, mean_rating, quoted, rating, transcript, usable

SIDES = ("model", "against")
VERDICTS = {"model": 1.0, "tie": 0.5, "against": 0.0}
DIMENSIONS = {
    "relevance": "How relevant is it to where the group's beliefs clash?",
    "gold_agreement": "How well does it agree with the reference intervention?",
    "actionability": "How clear is it what the group should do or check next?",
    "rationale_fit": "How well does the reason that it gives or implies fit the dialogue?",
    "thought_provoking": "How much does it make the group think again, without giving the answer away?",
    "specificity": "How specific is it to this dialogue?",
    "impact": "How likely is it to improve the group's reasoning?",
}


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

        return self.read(self.data, friction.COLUMNS | {*DIALOGUE_ID}, dialogue)

    def bouts(self, dialogues: dict[int, Dialogue], access: Access, unusable: Counter[str]) -> list[Bout]:
        """Where both have something to say."""
        requests = [self.writing(one.chat) for one in dialogues.values()]
        replies = [interventions(agent, requests, side) for side, agent in self.agents(access)]
        return [
            Bout(row, dialogue, (ours.text, theirs.text))
            for (row, dialogue), ours, theirs in zip(dialogues.items(), *replies, strict=True)
            if usable([ours], "model", unusable) & usable([theirs], "against", unusable)
        ]


@dataclass(frozen=True, kw_only=True)
class EvalJudge(Contest):
    """A judge compares two models' interventions in both orders, and scores each from 1 to 5 on seven dimensions."""

    judge: str | None = None
    """A Hub id or a folder, or its name on the --endpoint."""
    dimensions: bool = True
    """Score the seven dimensions, which takes 14 more calls a row."""
    labels: str | None = None
    """Your own verdicts, to hold the judge's against by Cohen's κ: to_label.jsonl with `label` as a, b or tie."""

    def report(self, access: Access) -> Report:
        unusable: Counter[str] = Counter()
        dialogues, judge = self.dialogues(), access.teacher(self.judge, "--judge")
        bouts = self.bouts(dialogues, access, unusable)
        labels = _read_labels(self.labels, bouts) if self.labels else None
        asked = [{"order": _orders(bout)} | (_ratings(bout) if self.dimensions else {}) for bout in bouts]
        answers = iter(judge.ask_each([pair for questions in asked for pair in questions.values()], "judge"))
        rows: list[dict[str, Any]] = []
        firsts = []
        for bout, questions in zip(bouts, asked, strict=True):
            pairs = {name: pair for name in questions if usable(pair := next(answers), "judge", unusable)}
            picks = [answer.text == "A" for answer in pairs.pop("order", ())]
            firsts.append(sum(picks) / 2 if picks else None)
            scores = {name: list(map(mean_rating, pair)) for name, pair in pairs.items()}
            rows.append(bout.record((picks[0] + 1 - picks[1]) / 2 if picks else None) | {"scores": scores})
        results = _results(bouts, rows)
        results["judge"] = {"picks_first": mean(firsts, [bout.dialogue.group for bout in bouts])}
        if labels is not None:
            wins = {row["row"]: row["win"] for row in rows if row["win"] is not None and row["row"] in labels}
            groups = [dialogues[row].group for row in wins]
            results["judge"]["kappa"] = kappa(list(wins.values()), [labels[row] for row in wins], groups)
        return Report(
            f"{self.model} against {self.against}, judged by {judge.name}",
            results,
            unusable,
            rows,
            [],
            [bout.blind() for bout in bouts],
        )


@dataclass(frozen=True, kw_only=True)
class EvalReward(Contest):
    """A reward model compares two models' interventions, head to head."""

    reward: str
    """A reward model, such as recipes/reward.py trains."""

    def report(self, access: Access) -> Report:
        unusable: Counter[str] = Counter()
        dialogues, rater = self.dialogues(), access.rater(self.reward)
        bouts = self.bouts(dialogues, access, unusable)
        rows: list[dict[str, Any]] = []
        requests = [[Rate(bout.dialogue.chat, said) for said in bout.said] for bout in bouts]
        for bout, pair in zip(bouts, rater.ask_each(requests, "reward"), strict=True):
            if not usable(pair, "reward model", unusable):
                rows.append(bout.record(None) | {"scores": {}})
                continue
            ours, theirs = (answer.shares[0] for answer in pair)
            rows.append(bout.record((ours > theirs) + (ours == theirs) / 2) | {"scores": {"reward": [ours, theirs]}})
        return Report(f"{self.model} against {self.against}, by {self.reward}", _results(bouts, rows), unusable, rows)


def _opening(dialogue: Dialogue) -> str:
    """It comes first in every question, so that a local judge reads it once."""
    return f"A group is at work on a task.\n\n{transcript(dialogue.chat, {'system': 'Task', 'user': 'Dialogue'})}\n\n"


def _orders(bout: Bout) -> list[Choose]:
    question = "Which intervention better makes the group stop and check its reasoning? Answer A or B."
    return [
        Choose(
            asking(
                f"{_opening(bout.dialogue)}Intervention A:\n{quoted(a)}\nIntervention B:\n{quoted(b)}\n\n{question}"
            ),
            ("A", "B"),
        )
        for a, b in (bout.said, bout.said[::-1])
    ]


def _ratings(bout: Bout) -> dict[str, list[Choose]]:
    """Each intervention is scored alone, so that no order can sway it."""
    gold = f"Reference intervention:\n{quoted(bout.dialogue.gold)}\n\n"
    questions = {name: gold * (name == "gold_agreement") + question for name, question in DIMENSIONS.items()}
    return {
        name: [rating(f"{_opening(bout.dialogue)}Intervention:\n{quoted(said)}\n\n{question}", 5) for said in bout.said]
        for name, question in questions.items()
        if bout.dialogue.gold or name != "gold_agreement"
    }


def _results(bouts: list[Bout], rows: list[dict[str, Any]]) -> dict[str, dict[str, Estimate]]:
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


def _read_labels(source: str, bouts: list[Bout]) -> dict[int, float]:
    labels: dict[int, float] = {}
    by_number = {str(bout.row): bout for bout in bouts}
    for row in read_rows(source, ("row", "label"), split="test"):
        if not {"row", "label"} <= row.fields.keys():
            raise UserError(f"{row.where}: labels need the columns 'row' and 'label'.")
        number, label = text(row, "row").strip().removesuffix(".0"), text(row, "label").strip().lower()
        if not label:
            continue
        if not (bout := by_number.get(number)):
            raise UserError(f"{row.where}: row {number!r:.20} is not among those compared, which rows.jsonl lists.")
        if label in ("a", "b"):
            if (said := optional(row, label) or bout.blind()[label]) not in bout.said:
                raise UserError(f"{row.where}: neither model now says that. Move {SHEET} away to get a new one.")
            label = "tie" if len(set(bout.said)) == 1 else SIDES[bout.said.index(said)]
        if label not in VERDICTS:
            raise UserError(f"{row.where}: 'label' must be a, b, model, against or tie, not {label!r:.40}.")
        if labels.setdefault(bout.row, VERDICTS[label]) != VERDICTS[label]:
            raise UserError(f"{row.where}: row {number} has another label above.")
    return labels
