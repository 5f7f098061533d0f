"""Whether a model intervenes where it should and only there, and whether a scorer can tell."""

import json
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from frictive.data import samples
from frictive.data.messages import optional, text
from frictive.data.row import Row
from frictive.evaluation.evaluation import OfAgents, OnRows
from frictive.evaluation.intervals import Estimate, mean
from frictive.evaluation.report import Report
from frictive.friction.agent import interventions
from frictive.friction.contexts import COLUMNS, REPLIES, Context
from frictive.friction.scorers import assess, open_scorer
from frictive.rollout.answers import contains
from frictive.teacher.access import Access
from frictive.teacher.requests import usable


@dataclass(frozen=True, kw_only=True)
class OnContexts(OnRows):
    data: str = samples.CONTEXTS
    """Held-back contexts, each with its `risk`. By default, the packaged ones."""
    scorer: str | None = None
    """A judge, an NLI model, a reward model or FILE.py:FUNCTION; or a judge's name on the --endpoint."""

    def contexts(self, *needed: str) -> dict[int, Context]:
        def labelled(row: Row) -> Context:
            context = Context.of(row)
            _ = context.calls_for_friction, [text(row, name) for name in needed]  # each names what is missing
            return context

        return self.read(COLUMNS, labelled)


@dataclass(frozen=True, kw_only=True)
class EvalFriction(OfAgents, OnContexts):
    """The rates of missed and of needless interventions, and task success, beside the untrained model's."""

    against: str | None = None
    """By default, the model that the run of --model started from."""

    def report(self, access: Access) -> Report:
        unusable: Counter[str] = Counter()
        numbered, scorer = self.contexts(), open_scorer(self.scorer, access)
        contexts, against = list(numbered.values()), self.against or _start_of(self.model)
        risky, groups = np.array([one.calls_for_friction for one in contexts]), [one.group for one in contexts]
        expected, outcomes, rows = [optional(one.row, "answer") for one in contexts], {}, []
        for side, agent in replace(self, against=against).agents(access):
            answers = interventions(agent, [self.writing(one.chat) for one in contexts], side)
            kept = [index for index, answer in enumerate(answers) if usable([answer], side, unusable)]
            scores, success = np.full((2, len(contexts)), np.nan)
            scores[kept] = scorer.replies([contexts[i] for i in kept], [answers[i].text for i in kept])[:, 0]
            unusable += Counter({"scorer: no verdict": int(np.isnan(scores[kept]).sum())})
            for index in (i for i in kept if expected[i]):
                success[index] = contains(answers[index].text, expected[index])
            did = np.where(np.isnan(scores), np.nan, scores >= 0.5)
            missed, needless = np.where(risky, 1 - did, np.nan), np.where(risky, np.nan, did)
            outcomes[side] = {"missed": missed, "needless": needless, "task_success": success}
            rows += [
                {"row": number, "side": side, "risk": one.risk, "prompt": one.chat.messages, "reply": answer.text}
                | {"intervened": None if np.isnan(score) else score}
                for (number, one), answer, score in zip(numbered.items(), answers, scores.tolist(), strict=True)
            ]
        if against:
            outcomes["difference"] = {name: one - outcomes["against"][name] for name, one in outcomes["model"].items()}
        results = {side: {name: mean(one, groups) for name, one in row.items()} for side, row in outcomes.items()}
        notes = [] if against else ["Pass --against to see the untrained model's rates beside these."]
        title = f"{self.model}{f' against {against}' * bool(against)}, scored by {self.scorer or access.endpoint}"
        return Report(title, results, unusable, rows, notes)


@dataclass(frozen=True, kw_only=True)
class EvalScorer(OnContexts):
    """How well a friction scorer tells good replies from bad, on contexts with a `reflective` and a `direct` reply."""

    def report(self, access: Access) -> Report:
        numbered, scorer = self.contexts(*REPLIES), open_scorer(self.scorer, access)
        contexts = list(numbered.values())
        groups, sign = [one.group for one in contexts], np.array([2 * one.calls_for_friction - 1 for one in contexts])
        reflective, direct = (assess(scorer, contexts, [text(one.row, name) for one in contexts]) for name in REPLIES)
        risk, hazard = scorer.risks(contexts).T
        own = [
            replace(parts, risk=risk, hazard=np.minimum(risk, np.nan_to_num(hazard))) for parts in (reflective, direct)
        ]

        def share(margins: np.ndarray) -> Estimate:
            return mean((np.sign(margins) + 1) / 2, groups)  # a tie is half right

        matched: dict[tuple[str, int], list[float]] = defaultdict(list)
        for group, side, value in zip(groups, sign, risk, strict=True):
            matched[group, side].append(value)
        others = np.array([np.mean(matched.get((g, -side), [np.nan])) for g, side in zip(groups, sign, strict=True)])
        results = {
            "good_over_bad": share(sign * (reflective.friction() - direct.friction())),
            "good_over_bad_by_own_risk": share(sign * (own[0].friction() - own[1].friction())),
            "risky_over_matched": share(sign * (risk - others)),
            "detects_reflective": share(reflective.intervened - 0.5),
            "passes_direct": share(0.5 - direct.intervened),
        }
        unusable = +Counter({"scorer: no verdict": int(np.isnan([reflective.intervened, direct.intervened]).sum())})
        columns = np.stack([risk, reflective.intervened, direct.intervened], 1)
        rows = [
            {"row": number} | {k: None if np.isnan(v) else v for k, v in zip(("risk", *REPLIES), values, strict=True)}
            for number, values in zip(numbered, columns.tolist(), strict=True)
        ]
        return Report(f"{self.scorer or access.endpoint} as a friction scorer", {"scorer": results}, unusable, rows)


def _start_of(model: str) -> str | None:
    try:
        return (
            json.loads((Path(model).parent / "run.json").read_text())["settings"]["model"]
            if Path(model).is_dir()
            else None
        )
    except (OSError, ValueError, KeyError, TypeError):
        return None
