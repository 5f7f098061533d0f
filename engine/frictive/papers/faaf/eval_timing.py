"""`frictive eval timing`"""

import json
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from frictive.data import friction
from frictive.data.chat.messages import Chat, optional
from frictive.data.held_out import dialogue_names
from frictive.data.reading.transcripts import DIALOGUE_ID, Transcript, holds_transcripts, read_transcripts, summary
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.evaluation import detection, dialogues
from frictive.evaluation.detection import Detection
from frictive.evaluation.evaluation import OfAgents, OnRows
from frictive.evaluation.report import Report
from frictive.evaluation.runs import runs_behind
from frictive.inference.access import Access
from frictive.inference.requests import Decide, usable
from frictive.inference.teacher import Teacher
from frictive.options import PositiveInt, Probability, Sources
from frictive.papers.faaf.conversation import ContextWindow, Conversation, system_prompt
from frictive.papers.faaf.intervene import Responder
from frictive.papers.faaf.timing_baselines import baselines


@dataclass(frozen=True)
class Moment:
    """A point in a dialogue at which the agent decides."""

    chat: Chat
    should_speak: bool
    dialogue: Hashable
    turn: int  # how many turns there have been
    row: int | None = None


@dataclass(frozen=True, kw_only=True)
class EvalTiming(OfAgents, OnRows):
    """Measures whether a friction agent speaks at the right moments, compared with the untrained model and with simple
    baselines."""

    data: Sources
    """Held-out rows, where "intervene": false marks a moment to stay silent. DeliData's own files work too: there, the
    right moment is just before a turn that is labelled as probing."""
    against: str | None = None
    """A second model to compare with. By default, the model from which the agent's first training run started."""
    untrained: bool = True
    """Evaluate the untrained model too. This doubles the time."""
    threshold: Probability = 0.5
    """The probability of speaking from which the agent speaks. It sets the rates of missed and needless
    interventions."""
    limit: PositiveInt | None = None
    """Use only N dialogues. They are chosen at random, and are the same each time."""
    system: str | None = None
    """The system prompt for DeliData's files. By default, the one that the model was trained with."""
    max_length: PositiveInt | None = None
    """For DeliData's files, the most tokens in the context. Older turns are dropped to fit. By default 2048."""
    max_new_tokens: PositiveInt | None = None  # type: ignore[assignment]
    """For DeliData's files, the tokens to reserve for a reply, as `frictive intervene` would. No reply is generated."""

    def report(self, access: Access) -> Report:
        unusable: Counter[str] = Counter()
        notes: list[str] = []
        against = self.against or (self._start(notes) if self.untrained else None)
        moments: list[Moment] = []
        probabilities = {}
        for side, agent in replace(self, against=against).agents(access):
            moments = moments or self._moments(agent, notes)
            name = side if side == "model" or self.against else "untrained"
            answers = agent.ask((Decide(moment.chat) for moment in moments), name)
            probabilities[name] = np.array([a.scores[0] if usable([a], name, unusable) else np.nan for a in answers])
            if side == "model" and np.isnan(probabilities[name]).all():
                raise UserError(f"{self.model} gave no decision that can be used: {answers[0].fault}.")

        labels = np.array([moment.should_speak for moment in moments])
        groups = [moment.dialogue for moment in moments]
        simple = baselines([_lines(m.chat) for m in moments], [m.turn for m in moments], labels, groups)
        probabilities |= simple
        systems = {
            name: Detection.of_known(values, labels, groups)
            for name, values in probabilities.items()
            if not np.isnan(values).all()
        }
        results = {name: system.estimates(self.threshold) for name, system in systems.items()}
        notes += self._notes(labels, len(set(groups)), results["model"]["suggested_threshold"].value, bool(simple))
        rows = [
            {"row": moment.row, "dialogue": moment.dialogue, "turn": moment.turn, "intervene": moment.should_speak}
            | {name: None if np.isnan(values[index]) else values[index] for name, values in probabilities.items()}
            | {"last_turn": _lines(moment.chat)[-1]}
            for index, moment in enumerate(moments)
        ]
        title = f"When {self.model} speaks"
        overlap = self.overlap([moment.chat for moment in moments], {"model": self.model, "against": self.against})
        draw = partial(detection.plot, systems, self.threshold, title)
        return Report(title, results, unusable, rows, notes, overlap=overlap, draw=draw)

    def _start(self, notes: list[str]) -> str | None:
        """The model that training started from, if it is still there."""
        from frictive.models.source import Source

        starts = [run.start for run in runs_behind(self.model)]
        try:
            if starts:
                Source.find(starts[-1])
                return starts[-1]
            if not self.model_endpoint and (source := Source.find(self.model)).adapter:
                return source.base
        except UserError as mistake:
            notes.append(f"The untrained model is left out: {mistake}")
            return None
        notes.append(f"The model that {self.model} was trained from is not known. To score it, pass it as --against.")
        return None

    def _moments(self, agent: Teacher, notes: list[str]) -> list[Moment]:
        """Every model gets the prompts of the one under test."""
        responder = Responder.of(agent).with_named_profile(agent.name)
        if agent.is_local and not responder.profile.decides:
            notes.append(
                f"{self.model} has not learnt to stay silent. In use it always speaks, whatever these odds are."
            )
        if holds_transcripts(self.data, self.renames):
            return list(self._in_transcripts(responder, notes))
        if self.system is not None:
            raise UserError("--system is for DeliData's files. A row holds its own prompt.")
        moments = self._in_rows()
        kept = set(self.drawn(list(dict.fromkeys(moment.dialogue for moment in moments))))
        return [
            replace(moment, chat=responder.as_trained(moment.chat)) for moment in moments if moment.dialogue in kept
        ]

    def _in_rows(self) -> list[Moment]:
        """Rows that name no dialogue are grouped by their text, as `--held-out` does."""
        seen: set[str] = set()

        def interpret(row: Row) -> tuple[Row, Moment]:
            chat = dialogues.dialogue(row)
            moment = Moment(chat, not friction.is_silent(row), optional(row, *DIALOGUE_ID), len(_lines(chat)))
            if (content := json.dumps([chat.messages, moment.should_speak, moment.dialogue])) in seen:
                raise UnusableRow("an earlier row has the same moment of the same dialogue")
            seen.add(content)
            return row, moment

        numbered = replace(self, limit=None).read(dialogues.COLUMNS | {*DIALOGUE_ID}, interpret)
        unnamed = {number: row for number, (row, moment) in numbered.items() if not moment.dialogue}
        names = dict(zip(unnamed, dialogue_names(unnamed.values()), strict=True))
        return [
            replace(moment, row=number, dialogue=moment.dialogue or f"{names[number]:x}")
            for number, (_, moment) in numbered.items()
        ]

    def _in_transcripts(self, responder: Responder, notes: list[str]) -> Iterator[Moment]:
        """The moment after each turn but the last. It is right to speak if a member's next turn probes."""
        transcripts = self.drawn(list(read_transcripts(self.data, self.renames)))
        _check_labels(transcripts)
        print(summary(transcripts), file=sys.stderr)
        context = ContextWindow.of(responder.backend, self.max_length, self.max_new_tokens)
        shortened = 0
        for transcript in transcripts:
            system = system_prompt(responder.profile, transcript.task) if self.system is None else self.system
            conversation = Conversation(context, system, transcript.heading)
            for turn, line in enumerate(transcript.lines[:-1], 1):
                conversation.add(line)
                yield Moment(conversation.chat, transcript.probing[turn], transcript.name, turn)
            shortened += conversation.dropped > 0
        if shortened:
            notes.append(f"{shortened} dialogue(s) outgrew the context, so their later moments lack the oldest turns.")

    def _notes(
        self, labels: np.ndarray, dialogue_count: int, suggested: float | None, has_baselines: bool
    ) -> list[str]:
        notes = [
            f"It is right to speak at {labels.sum()} of {len(labels)} moments, in {dialogue_count} dialogue(s). "
            f"missed and needless are at --threshold {self.threshold:g}."
        ]
        if suggested is None:
            notes.append('auroc needs moments of both kinds. A row marks silence with "intervene": false.')
        else:
            notes.append(
                f"--threshold {suggested:.6g} gives the lowest sum of missed and needless. It was chosen on these "
                "dialogues, so expect somewhat higher rates on others."
            )
        if not has_baselines:
            notes.append("There are too few dialogues with each kind of moment to fit the baselines.")
        return notes


def _lines(chat: Chat) -> list[str]:
    said = "\n".join(turn["content"] for turn in chat.messages if turn["role"] not in ("system", "developer"))
    return [line for line in said.splitlines() if line.strip()] or [""]


def _check_labels(transcripts: list[Transcript]) -> None:
    for transcript in transcripts:
        if len(transcript.probing) != len(transcript.lines):
            raise UserError(
                f"{transcript.name} does not say when to speak. Pass DeliData's files with their column "
                "annotation_type, or rows such as `frictive build faaf` makes from transcripts."
            )
    if all(len(transcript.lines) < 2 for transcript in transcripts):
        raise UserError("No dialogue has two turns, so there is no moment to decide at.")
