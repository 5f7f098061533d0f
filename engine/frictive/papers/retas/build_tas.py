"""`frictive build tas`"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from frictive.console import console
from frictive.inference.access import Access
from frictive.inference.building import Build, Built
from frictive.inference.prompts import Prompted
from frictive.inference.requests import Answer, Write, asking, transcript, usable
from frictive.options import Fraction, NonNegativeFloat, PositiveInt, Sources
from frictive.papers.retas.cases import COLUMNS, EXTERNAL, INTERNAL, Case
from frictive.papers.retas.reflection import ACTIONS, ROLES, committed, prompt, question

STANCES = {
    "actor": "Your first reaction is defensive: you look for the fault outside yourself.",
    "observer": "Your first reaction is critical: you look for the fault in the agent.",
}
PROMPTS = {role: f"{system} {STANCES[role]}" for role, (system, _) in ROLES.items()}  # the system prompts
PROMPTS["trajectory"] = "{trace}\n\n" + question("tas")
THESES = {
    "actor": "My reasoning was sound, so the evidence must be at fault.",
    "observer": "The evidence looks fine, so the agent must be at fault.",
}
BY_RULE = "rule, from the gold evidence"


@dataclass(frozen=True, kw_only=True)
class BuildTAS(Build, Prompted):
    """Has a teacher write a thesis, an antithesis and a synthesis (TAS) for each case, once as the actor and once as an
    observer. A case is kept if both reach its label."""

    data: Sources
    """The labelled cases that `frictive build attribution` wrote."""
    by_rule: bool = False
    """Fill in fixed sentences from the gold evidence, so that no teacher is needed. The rows record this."""
    temperature: NonNegativeFloat = 0.0
    """The teacher's sampling temperature. 0 is greedy."""
    max_new_tokens: PositiveInt = 512
    """The most tokens in the teacher's reasoning. Reasoning that is cut off is discarded."""
    held_out: Fraction = 0.0
    """The fraction of FinQA's reports, or of Spider's gold queries, to set aside for evaluation."""

    PROMPTS = PROMPTS

    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        cases = self.read(self.data, COLUMNS, Case.of)
        kept = 0
        if self.by_rule:
            author = BY_RULE
            pairs = [[Answer(by_rule(case, role)) for role in ROLES] for case in cases]
        else:
            teacher = access.teacher(self.model)
            requests = [[self._request(case, role) for role in ROLES] for case in cases]
            author = teacher.name
            pairs = teacher.ask_each(requests, "trajectories")
        for case, pair in zip(cases, pairs, strict=True):
            if not usable(pair, "unusable trajectory", tally):
                continue
            row = case.as_row()
            verdicts = [committed(answer.text) for answer in pair]
            if not all(parsed.is_tas for parsed in verdicts):
                tally["cases with a trajectory that is not in the form"] += 1
            elif any((parsed.label, parsed.action) != (row["label"], ACTIONS[row["label"]]) for parsed in verdicts):
                tally["cases with a trajectory that misses the label or its action"] += 1
            else:
                kept += 1
                tally[f"kept as {row['label']}"] += 1
                for role, answer in zip(ROLES, pair, strict=True):
                    lesson = {
                        "role": role,
                        "prompt": prompt(case.trace, role, "tas").messages,
                        "completion": answer.text,
                    }
                    yield row | lesson | {"teacher": author}, case.group
        console.print(f"Kept {kept} of {len(cases)} cases ({kept / len(cases):.1%}).")

    def _request(self, case: Case, role: str) -> Write:
        """Asks for one role's trajectory, without telling the teacher the label."""
        asked = self.prompts.fill("trajectory", trace=transcript(case.trace, {"assistant": ROLES[role][1]}))
        return Write(asking(asked, self.prompts.fill(role)), self.max_new_tokens, self.temperature, self.seed)


def by_rule(case: Case, role: str) -> str:
    label = case.label
    gist = " ".join(case.pool[(case.missing or case.gold_ids or list(case.pool))[0]].partition(":")[0].split()[:6])
    if label == EXTERNAL:
        check = f"The question needs something that is not here: {gist}."
    else:
        finding = "does not follow" if label == INTERNAL else "follows"
        check = f"What the question needs is here: {gist}. The answer {finding}."
    synthesis = f"Attribution: {label}\nAction: {ACTIONS[label]}"
    return f"<thesis>{THESES[role]}</thesis>\n<antithesis>{check}</antithesis>\n<synthesis>{synthesis}</synthesis>"
