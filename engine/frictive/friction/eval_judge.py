"""`frictive eval judge`"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from frictive.data.messages import optional, text
from frictive.data.sources import read_rows
from frictive.errors import UserError
from frictive.evaluation.intervals import kappa, mean
from frictive.evaluation.report import SHEET, Report
from frictive.friction.contest import SIDES, Bout, Contest, Dialogue, results_of
from frictive.teacher.access import Access
from frictive.teacher.requests import Choose, asking, mean_rating, quoted, rating, transcript, usable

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


@dataclass(frozen=True, kw_only=True)
class EvalJudge(Contest):
    """A judge compares two models' interventions in both orders, and scores each from 1 to 5 on seven dimensions."""

    judge: str | None = None
    """A Hub id or a folder, or its name on the --endpoint."""
    dimensions: bool = True
    """Score the seven dimensions, which takes 14 more calls a row."""
    labels: str | None = None
    """Your own verdicts, to hold the judge's against by Cohen's κ: to_label.jsonl with `label` as a, b or tie."""

    @property
    def inputs(self) -> list[str | None]:
        return [self.data, self.labels]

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
        results = results_of(bouts, rows)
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
