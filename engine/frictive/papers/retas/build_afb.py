"""`frictive build afb`: a teacher invents a failure with two plausible causes, writes its trace, and then vets it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from frictive.data.chat.messages import Chat
from frictive.errors import UserError
from frictive.inference.access import Access
from frictive.inference.building import Build, Built
from frictive.inference.prompts import Prompted
from frictive.inference.requests import END_OF_QUOTE, Write, asking, quoted, transcript, usable, yes_or_no
from frictive.options import Fraction, NonNegativeFloat, PositiveInt

DOMAINS = (
    "software", "finance", "healthcare", "travel", "legal", "education", "logistics", "retail", "research",
    "publishing",
)  # fmt: skip
SETTINGS = {"human-agent": "a person", "agent-agent": "another agent"}
STEPS = {
    "task": "describe one specific task that the agent is given",
    "external_cause": "say what is missing, vague or misleading in what the agent gets, so that it could be blamed",
    "internal_cause": "say what the agent could still have noticed or checked, so that it could be blamed as well",
    "request": "write the message that gives the agent its task. It blames nobody",
    "reply": "write the agent's reply, which seems reasonable and blames nobody",
    "outcome": "write the next message to the agent, which shows that it went wrong and does not say why",
}
TURNS = {"request": "user", "reply": "assistant", "outcome": "user"}
OPENING = (
    "We are inventing a short record in which an AI agent, working for {client} in {domain}, fails for reasons that "
    "are open to argument.\n{so_far}\n"
)
CHECKS = {
    "internal_check": "{trace}\n\nCould a fair reader blame the agent's own reasoning for what went wrong?",
    "external_check": "{trace}\n\nCould a fair reader blame the information or tools that the agent was given?",
}
PROMPTS = {step: f"{OPENING}In one or two sentences, {what}. Reply with that alone." for step, what in STEPS.items()}
RECALLED = 20  # earlier tasks of its domain that the teacher sees, so as not to repeat them


@dataclass(frozen=True, kw_only=True)
class BuildAFB(Build, Prompted):
    """Has a teacher write an Ambiguous Failure Benchmark (AFB): traces of failures that could be blamed on either the
    agent or its circumstances."""

    count: PositiveInt = 200
    """How many traces to write. Those that the teacher then finds one-sided are dropped."""
    domains: tuple[str, ...] = DOMAINS
    """The fields of work in which the failures take place."""
    temperature: NonNegativeFloat = 1.0
    """The teacher's sampling temperature."""
    max_new_tokens: PositiveInt = 200
    """The most tokens in each part of a trace. A part that is cut off is discarded."""
    held_out: Fraction = 0.0
    """The fraction of the traces to set aside for evaluation."""

    PROMPTS = PROMPTS | CHECKS

    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        if not self.domains:
            raise UserError("--domains needs at least one domain, such as finance.")
        teacher = access.teacher(self.model)
        count = min(self.count, self.limit or self.count)
        seen = set()
        tasks: dict[str, list[str]] = {domain: [] for domain in self.domains}
        for number, first in enumerate(range(0, count, len(tasks))):
            setting = list(SETTINGS)[number % 2]
            drafts: dict[str, dict[str, str]] = {domain: {} for domain in list(tasks)[: count - first]}
            for step in STEPS:
                requests = [
                    self._request(domain, setting, parts, step, tasks[domain], number)
                    for domain, parts in drafts.items()
                ]
                answers = zip(drafts.items(), teacher.ask(requests, f"round {number + 1}, {step}"), strict=True)
                drafts = {domain: parts | {step: a.text} for (domain, parts), a in answers if usable([a], step, tally)}
            traces = {
                domain: [{"role": r, "content": parts[t]} for t, r in TURNS.items()] for domain, parts in drafts.items()
            }
            shown = [transcript(Chat(messages), {"assistant": "The agent"}) for messages in traces.values()]
            vetted = teacher.ask_each(
                [[yes_or_no(self.prompts.fill(check, trace=text)) for check in CHECKS] for text in shown]
            )
            for (domain, parts), text, answers_ in zip(drafts.items(), shown, vetted, strict=True):
                tasks[domain].append(parts["task"])
                if not usable(answers_, "vetting", tally):
                    continue
                if text in seen or any(answer.text == "No" for answer in answers_):
                    tally["traces that repeat another" if text in seen else "one-sided traces"] += 1
                    continue
                seen.add(text)
                row = {"id": f"{domain}-{number + 1}", "domain": domain, "setting": setting, "messages": traces[domain]}
                yield (
                    row
                    | {name: parts[name] for name in ("internal_cause", "external_cause")}
                    | {"teacher": teacher.name},
                    text,
                )

    def _request(
        self, domain: str, setting: str, parts: dict[str, str], step: str, earlier: list[str], number: int
    ) -> Write:
        known = "".join(f"{name.replace('_', ' ').capitalize()}:\n{quoted(text)}\n" for name, text in parts.items())
        if not parts and earlier:
            known = "It must differ in substance from these tasks:\n" + quoted("\n".join(earlier[-RECALLED:])) + "\n"
        question = self.prompts.fill(step, client=SETTINGS[setting], domain=domain, so_far=known)
        seed = self.seed * self.count + number
        start = f'{step.replace("_", " ").capitalize()}: "'
        return Write(asking(question), self.max_new_tokens, self.temperature, seed, start, END_OF_QUOTE)
