"""`frictive eval judge`"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Literal

from frictive.data.chat.messages import optional, text
from frictive.data.reading.sources import read_rows
from frictive.errors import UserError
from frictive.evaluation.intervals import kappa, mean
from frictive.evaluation.report import SHEET, Report
from frictive.inference.access import Access
from frictive.inference.prompts import Prompted
from frictive.inference.requests import Answer, Choose, asking, mean_rating, quoted, rating, transcript, usable
from frictive.options import PositiveInt
from frictive.papers.faaf.agent import Decoding
from frictive.papers.faaf.contest import SIDES, Bout, Contest, failures_of, results_of
from frictive.papers.faaf.rubrics import NEEDS_GOLD, PROMPTS, RUBRICS

VERDICTS = {"model": 1.0, "tie": 0.5, "against": 0.0}
REPLY_TOKENS = {"friction": 256, "helpfulness": 1024}
LOWEST = 1
HIGHEST = 5


@dataclass(frozen=True, kw_only=True)
class EvalJudge(Contest, Prompted):
    """A judge model compares two models' replies, seeing each pair in both orders. It also rates each reply from 1 to 5
    on several criteria."""

    judge: str | None = None
    """The judge model: a Hub id, a folder, or its name on --endpoint."""
    rubric: Literal["friction", "helpfulness"] = "friction"
    """What to judge: interventions in a group (friction), or an assistant's plain replies (helpfulness)."""
    dimensions: bool = True
    """Also rate each reply on the rubric's criteria. Each criterion costs two more calls to the judge for each row."""
    labels: str | None = None
    """A file of your own verdicts, to measure the judge's agreement with you (Cohen's κ). Fill in `label` in the
    report's `to_label.jsonl` with a, b or tie."""
    max_new_tokens: PositiveInt | None = None  # type: ignore[assignment]
    """The most tokens in a reply. A reply that is cut off loses. By default 256, or 1024 with the helpfulness
    rubric."""

    PROMPTS = PROMPTS

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "max_new_tokens", self.max_new_tokens or REPLY_TOKENS[self.rubric])

    @property
    def inputs(self) -> list[str | None]:
        return [*super().inputs, self.labels]

    @property
    def usual_decoding(self) -> Decoding:
        return "intervene" if self.rubric == "friction" else "plain"

    def report(self, access: Access) -> Report:
        unusable: Counter[str] = Counter()
        dialogues = self.dialogues()
        judge = access.teacher(self.judge, "--judge")
        models = {"model": self.model, "against": self.against}
        overlap = self.overlap([dialogue.chat for dialogue in dialogues.values()], models)
        bouts = self.bouts(dialogues, access)
        labels = _read_labels(self.labels, bouts) if self.labels else None
        asked = [{"order": self._orders(bout)} | self._ratings(bout) for bout in bouts]
        answers = iter(judge.ask_each([pair for questions in asked for pair in questions.values()], "judge"))
        rows: list[dict[str, Any]] = []
        firsts = []
        judged = {}
        for bout, questions in zip(bouts, asked, strict=True):
            answered = {name: next(answers) for name in questions}
            pairs = {name: pair for name, pair in answered.items() if usable(pair, "judge", unusable)}
            picks = [answer.text == "A" for answer in pairs.pop("order", ())]
            firsts.append(sum(picks) / 2 if picks else None)
            if picks:
                judged[bout.row] = (picks[0] + 1 - picks[1]) / 2
            scores = {name: _scores(bout, pair) for name, pair in pairs.items()}
            rows.append(bout.record(judged.get(bout.row, bout.forfeit)) | {"scores": scores})
        results = results_of(bouts, rows)
        results["judge"] = {"picks_first": mean(firsts, [bout.dialogue.group for bout in bouts])}
        if labels is not None:
            both = [row for row in judged if row in labels]
            groups = [dialogues[row].group for row in both]
            results["judge"]["kappa"] = kappa([judged[row] for row in both], [labels[row] for row in both], groups)
        title = f"{self.model} against {self.against}, judged by {judge.name}"
        sheet = [bout.blind() for bout in bouts if bout.forfeit is None]
        return Report(title, results, unusable, rows, sheet=sheet, failures=failures_of(bouts), overlap=overlap)

    def _orders(self, bout: Bout) -> list[Choose]:
        orders = (bout.said, bout.said[::-1]) if bout.forfeit is None else ()
        return [Choose(asking(self._prompt("comparison", bout, a=a, b=b)), ("A", "B")) for a, b in orders]

    def _ratings(self, bout: Bout) -> dict[str, list[Choose]]:
        """Each reply is scored alone, so that no order can sway it."""
        gold = bout.dialogue.gold
        names = RUBRICS[self.rubric].dimensions if self.dimensions else ()
        replies = [said for said, fault in zip(bout.said, bout.faults, strict=True) if not fault]
        return {
            name: [rating(self._prompt(name, bout, reply=reply, gold=gold), HIGHEST) for reply in replies]
            for name in names
            if gold or name != NEEDS_GOLD
        }

    def _prompt(self, name: str, bout: Bout, **texts: str) -> str:
        dialogue = transcript(bout.dialogue.chat, RUBRICS[self.rubric].speakers)
        parts = {key: quoted(text) for key, text in texts.items()}
        return self.prompts.fill(f"{self.rubric}.{name}", dialogue=dialogue, **parts)


def _scores(bout: Bout, ratings: list[Answer]) -> list[float]:
    """The two scores, in the order of SIDES. A failure to answer gets the lowest score."""
    remaining = iter(ratings)
    return [LOWEST if fault else mean_rating(next(remaining)) for fault in bout.faults]


def _read_labels(source: str, bouts: list[Bout]) -> dict[int, float]:
    labels: dict[int, float] = {}
    by_number = {str(bout.row): bout for bout in bouts}
    for row in read_rows(source, ("row", "label"), split="test"):
        if not {"row", "label"} <= row.fields.keys():
            raise UserError(f"{row.where}: labels need the columns 'row' and 'label'.")
        number = text(row, "row").strip().removesuffix(".0")
        label = text(row, "label").strip().lower()
        if not label:
            continue
        if not (bout := by_number.get(number)):
            raise UserError(f"{row.where}: row {number!r:.20} is not among those compared, which rows.jsonl lists.")
        if label in ("a", "b"):
            if (said := optional(row, label) or bout.blind()[label]) not in bout.said:
                raise UserError(f"{row.where}: neither model gives this reply now. Rename {SHEET} to get a new one.")
            label = "tie" if len(set(bout.said)) == 1 else SIDES[bout.said.index(said)]
        if label not in VERDICTS:
            raise UserError(f"{row.where}: 'label' must be a, b, model, against or tie, not {label!r:.40}.")
        if labels.setdefault(bout.row, VERDICTS[label]) != VERDICTS[label]:
            raise UserError(f"{row.where}: row {number} already has a different label.")
    return labels
