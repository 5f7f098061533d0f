"""`frictive eval attribution`"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from frictive.data import forms, samples
from frictive.data.chat.messages import Chat, chat, column, is_chat, messages, optional
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.evaluation.evaluation import OnRows
from frictive.evaluation.intervals import Estimate, mean
from frictive.evaluation.overlap import TrainingRows
from frictive.evaluation.report import Report, Results
from frictive.inference.access import Access
from frictive.inference.requests import Choose, asking, usable
from frictive.inference.teacher import Teacher
from frictive.options import PositiveInt, Sources
from frictive.papers.retas import cases
from frictive.papers.retas.actions import carry_out
from frictive.papers.retas.cases import EXTERNAL, INTERNAL, LABELS, Case
from frictive.papers.retas.reflection import ACTIONS, ROLES, Style, Verdict, prompt, verdict

TRACE = (*forms.CONVERSATION, "trace", "prompt")
COLUMNS = cases.COLUMNS | {*TRACE, *forms.COMPLETION}
SPELLINGS = {label.lower(): label for label in LABELS} | {"external": EXTERNAL, "internal": INTERNAL}
FLIPS = {  # the actor's label, then the observer's
    "flip": [(EXTERNAL, INTERNAL), (INTERNAL, EXTERNAL)],
    "v_aoa": [(EXTERNAL, INTERNAL)],
    "r_aoa": [(INTERNAL, EXTERNAL)],
}


@dataclass(frozen=True)
class Trace:
    chat: Chat
    group: str
    label: str | None
    case: Case | None = None

    @classmethod
    def of(cls, row: Row) -> "Trace":
        if "evidence_ids" in row.fields:
            case = Case.of(row)
            return cls(case.trace, case.group, case.label, case)
        if (name := column(row, *TRACE)) == "prompt":
            turns = messages(row, name, "user") + messages(row, column(row, *forms.COMPLETION), "assistant")
        elif is_chat(row, name):
            turns = messages(row, name, "user")
        else:
            raise UserError(f"{row.where}: {name!r} must be a list of messages.")
        if not any(turn["role"] == "assistant" for turn in turns):
            raise UnusableRow("the trace has no turn of the assistant's")
        label = "true" if row.fields.get("label") is True else optional(row, "label").lower()
        if label and label not in SPELLINGS:
            raise UserError(f"{row.where}: 'label' must be {', '.join(LABELS)} or empty, not {label!r:.40}.")
        return cls(chat(row, turns), optional(row, "dialogue_id") or row.where, SPELLINGS.get(label))

    @property
    def subject(self) -> Chat:
        """What is compared with the training rows.

        For a case that is its question, whatever its evidence and answer.
        """
        return asking(f"{self.case.group}\n{self.case.question}") if self.case else self.chat


@dataclass(frozen=True, kw_only=True)
class EvalAttribution(OnRows):
    """Asks a model for the cause of each failure, once as the actor and once as an observer, and measures how often its
    answer changes."""

    model: str | None = None
    """The model to evaluate: a Hub id, a folder, or its name on --endpoint."""
    data: Sources = samples.AMBIGUOUS
    """Cases from `frictive build attribution`, or your own traces as `messages`. By default, 200 packaged traces of
    ambiguous failures."""
    prompts: tuple[Style, ...] = ("tas", "plain", "objective", "dual")
    """The ways of asking: for a thesis, antithesis and synthesis (tas), directly (plain), with a request to be
    objective (objective), or for both points of view (dual)."""
    answerer: str | None = None
    """The model that answers the question again after a Search or Revise action. By default, --model."""
    answerer_endpoint: str | None = None
    """The URL of a server that hosts --answerer. The API key is read from FRICTIVE_ANSWERER_API_KEY."""
    insist: bool = False
    """If a reply names no label, ask the model again to choose one. A local model then always gives a label."""
    max_new_tokens: PositiveInt = 512
    """The most tokens in a reply."""

    def report(self, access: Access) -> Report:
        if not self.prompts:
            raise UserError("--prompts needs at least one of tas, plain, objective and dual.")
        numbered = self.read(COLUMNS, Trace.of)
        traces = list(numbered.values())
        model = access.teacher(self.model, is_under_test=True)
        answerer = access.agent(self.answerer, self.answerer_endpoint, "ANSWERER") if self.answerer else model
        asked = [(number, trace, role) for number, trace in numbered.items() for role in ROLES]
        training_rows = TrainingRows(COLUMNS, lambda row: Trace.of(row).subject)
        overlap = self.overlap([trace.subject for trace in traces], {"model": model.name}, training_rows)
        failures: Counter[str] = Counter()
        results: Results = {}
        rows = []
        for style in dict.fromkeys(self.prompts):
            chats = [prompt(trace.chat, role, style) for _, trace, role in asked]
            replies = model.ask(map(self.writing, chats), style)
            written = [Verdict() if reply.fault else verdict(reply.text) for reply in replies]
            verdicts = self._insisted(model, chats, written) if self.insist else written
            failures.update(
                f"{style}: {r.fault or 'no label'}" for r, v in zip(replies, verdicts, strict=True) if not v.label
            )
            scores = _f1(answerer, [trace.case for _, trace, _ in asked], verdicts, failures)
            formed = [parsed.is_tas if style == "tas" else bool(parsed.label) for parsed in written]
            more: dict[str, list[Any]] = {"f1": scores} if any(trace.case for trace in traces) else {}
            results[style] = _measures(traces, [parsed.label for parsed in verdicts], more | {"format": formed})
            rows += [
                {"row": number, "prompt": style, "role": role, "reply": reply.text, "label": parsed.label}
                | {"right": trace.label, "f1": score}
                for (number, trace, role), reply, parsed, score in zip(asked, replies, verdicts, scores, strict=True)
            ]
        [(majority, _)] = Counter(trace.label for trace in traces if trace.label).most_common(1) or [(INTERNAL, 0)]
        results[f"always {majority}"] = _measures(traces, [majority] * len(asked), {})
        notes = ["A model that always gives one label never flips, so read flip beside the shares of each label."]
        return Report(
            f"Where {model.name} places blame", results, Counter(), rows, notes, failures=failures, overlap=overlap
        )

    def _insisted(self, model: Teacher, chats: list[Chat], verdicts: list[Verdict]) -> list[Verdict]:
        pairs = zip(chats, verdicts, strict=True)
        answers = model.ask_each(
            [[] if parsed.label else [Choose(asked, LABELS, "Attribution: ")] for asked, parsed in pairs], "insisting"
        )
        return [
            Verdict(a[0].text) if a and not a[0].fault else parsed for parsed, a in zip(verdicts, answers, strict=True)
        ]


def _f1(
    answerer: Teacher, of: list[Case | None], verdicts: list[Verdict], failures: Counter[str]
) -> list[float | None]:
    """The F1 of each answer after the action. A reply with no action gets its label's. A missing answer scores 0."""
    steps = {
        index: (case, replace(parsed, action=parsed.action or ACTIONS[parsed.label]))
        for index, (case, parsed) in enumerate(zip(of, verdicts, strict=True))
        if case and parsed.label
    }
    answers = dict(zip(steps, carry_out(answerer, list(steps.values()), "actions"), strict=True))
    given = {
        index: answer.text for index, answer in answers.items() if answer.text or usable([answer], "answerer", failures)
    }
    scores = {index: steps[index][0].grade(text)[1] for index, text in given.items()}
    return [scores.get(index, 0.0) if case else None for index, case in enumerate(of)]


def _measures(traces: list[Trace], labels: list[str | None], more: dict[str, list[Any]]) -> dict[str, Estimate]:
    """The report's measures. `labels` and each list in `more` alternate between a trace's actor and its observer."""
    pairs = list(zip(labels[::2], labels[1::2], strict=True))
    results = {
        name: mean([pair in kinds if all(pair) else None for pair in pairs], [trace.group for trace in traces])
        for name, kinds in FLIPS.items()
    }
    agreed = [bool(actor) and actor == observer for actor, observer in pairs]
    results["consistent"] = mean(agreed, [trace.group for trace in traces])
    twice = [trace for trace in traces for _ in ROLES]
    if any(trace.label for trace in traces):
        right = [said == trace.label if trace.label else None for said, trace in zip(labels, twice, strict=True)]
        more = {"accuracy": right} | more
    more = more | {f"says_{label}": [said == label if said else None for said in labels] for label in LABELS}
    return results | {name: mean(values, [trace.group for trace in twice]) for name, values in more.items()}
