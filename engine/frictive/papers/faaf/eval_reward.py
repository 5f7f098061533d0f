"""`frictive eval reward`"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from frictive.evaluation.report import Report
from frictive.inference.access import Access
from frictive.inference.requests import Rate, usable
from frictive.papers.faaf.contest import Contest, failures_of, results_of


@dataclass(frozen=True, kw_only=True)
class EvalReward(Contest):
    """A reward model compares two models' interventions in the same dialogues."""

    reward: str
    """The reward model, such as one from `frictive train reward`."""

    def report(self, access: Access) -> Report:
        unusable: Counter[str] = Counter()
        dialogues = self.dialogues()
        rater = access.rater(self.reward)
        models = {"model": self.model, "against": self.against, "reward": self.reward}
        overlap = self.overlap([dialogue.chat for dialogue in dialogues.values()], models)
        bouts = self.bouts(dialogues, access)
        rows: list[dict[str, Any]] = []
        requests = [[Rate(bout.dialogue.chat, said) for said in bout.said if bout.forfeit is None] for bout in bouts]
        for bout, pair in zip(bouts, rater.ask_each(requests, "reward"), strict=True):
            if not pair or not usable(pair, "reward model", unusable):
                rows.append(bout.record(bout.forfeit) | {"scores": {}})
                continue
            ours, theirs = (answer.scores[0] for answer in pair)
            rows.append(bout.record((ours > theirs) + (ours == theirs) / 2) | {"scores": {"reward": [ours, theirs]}})
        title = f"{self.model} against {self.against}, by {self.reward}"
        return Report(title, results_of(bouts, rows), unusable, rows, failures=failures_of(bouts), overlap=overlap)
