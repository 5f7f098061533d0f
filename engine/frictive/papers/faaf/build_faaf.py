"""`frictive build faaf`: a teacher writes a frictive state and scored interventions for each window of a dialogue."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from frictive.console import console, progress
from frictive.data.chunks import chunks
from frictive.data.reading.transcripts import Transcript, read_transcripts, summary
from frictive.errors import UserError
from frictive.inference.access import Access
from frictive.inference.building import Build, Built
from frictive.inference.prompts import Prompted
from frictive.inference.requests import (
    END_OF_QUOTE,
    Write,
    asking,
    mean_rating,
    quoted,
    rating,
    remark,
    usable,
    yes_or_no,
)
from frictive.inference.teacher import Teacher
from frictive.options import NonNegativeFloat, PositiveInt, Sources, each_source
from frictive.papers.faaf.groups.played import PlayedMembers
from frictive.papers.faaf.groups.room import Room, talk
from frictive.papers.faaf.tasks import BRIEFS, agent_brief, puzzle
from frictive.plurals import counted

WINDOWS_AT_ONCE = 64
SIMULATED_ROUNDS = 4
OPENING = "{task}\n\nDialogue:\n{dialogue}\n\n"
WITH_STATE = OPENING + "The clash:\n{state}\n\n"
# Each candidate has its own, so that they differ even from a server that does not sample.
ANGLES = {
    "angle_1": "Ask for the evidence behind a belief.",
    "angle_2": "Ask what would follow if a belief were wrong.",
    "angle_3": "Point out the disagreement.",
    "angle_4": "Suggest a next step.",
}
PROMPTS = {
    "clash": OPENING + "Do the members hold clashing beliefs that hinder the task?",
    "state": OPENING + "Say who believes what, and where those beliefs clash. Reply with one short sentence.",
    "intervention": WITH_STATE
    + "Make one short remark to the group that has them check their reasoning. Do not give the answer away. {angle}",
    **ANGLES,
    "score": WITH_STATE
    + "A remark:\n{remark}\n\n"
    + "How well would the remark make the group examine the clash, without giving the answer away?",
}


@dataclass(frozen=True)
class Window:
    number: int
    transcript: Transcript
    text: str
    description: str

    @property
    def parts(self) -> dict[str, str]:
        """The values of the prompts' placeholders."""
        return {"task": self.description or BRIEFS[self.transcript.task], "dialogue": quoted(self.text)}


@dataclass(frozen=True, kw_only=True)
class BuildFAAF(Build, Prompted):
    """Has a teacher model turn transcripts into FAAF rows, each with a frictive state and a better and a worse
    intervention."""

    data: Sources | None = None
    """Transcripts, or folders of them: .txt files, tables or JSON with a speaker and a text for each turn, or
    DeliData's files."""
    simulate: PositiveInt | None = None
    """Have the teacher write this many dialogues of the Weights Task, and use those in place of --data."""
    description: str = ""
    """A sentence or two on what the groups are doing. The Wason and Weights tasks have built-in descriptions."""
    window: PositiveInt = 12
    """How many turns the teacher sees at a time. Each such window of a dialogue becomes a row's prompt."""
    stride: PositiveInt = 6
    """How many turns the window moves forward each time."""
    silent_rows: bool = True
    """Keep windows in which no beliefs conflict, as rows that teach the agent to stay silent."""
    candidates: PositiveInt = 4
    """How many interventions the teacher writes and scores for each window. The best is paired with the worst, the
    second best with the second worst, and so on."""
    min_gap: NonNegativeFloat = 0.0
    """Keep a pair only if its two scores, which run from 1 to 10, differ by more than this."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature for interventions and simulated dialogues."""
    max_new_tokens: PositiveInt = 160
    """The most tokens in a frictive state, and in an intervention. Text that is cut off is discarded."""

    PROMPTS = PROMPTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.data is None) == (self.simulate is None):
            raise UserError("Pass either --data TRANSCRIPTS or --simulate N.")
        for source in each_source(self.data or ()):
            if self.output.resolve().is_relative_to(Path(source).resolve()):
                raise UserError(f"Put --output outside {source}, or the next run would read it as a transcript.")
        if self.candidates < 2:
            raise UserError("A pair needs --candidates 2 or more.")

    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        read = list(islice(read_transcripts(self.data, self.renames), self.limit)) if self.data else None
        if read:
            console.print(summary(read))
        teacher = access.teacher(self.model)
        transcripts = self._simulated(teacher, tally) if read is None else read
        tally["dialogues"] = len(transcripts)
        ends = [(transcript, end) for transcript in transcripts for end in self._ends(transcript)]
        tally["windows"] = len(ends)
        windows = (
            Window(number, transcript, transcript.window(end, self.window), self.description)
            for number, (transcript, end) in enumerate(ends)
        )
        console.print(
            f"{teacher.name} reads {counted(len(ends), 'window')} of {counted(len(transcripts), 'dialogue')}."
        )
        with progress("window", tally["windows"]) as advance:
            for chunk in chunks(windows, WINDOWS_AT_ONCE):
                yield from self._rows_of(teacher, chunk, tally)
                advance(len(chunk), counted(teacher.calls, "call"))
        tally["teacher calls (not counting answers from the cache)"] = teacher.calls

    def _ends(self, transcript: Transcript) -> list[int]:
        count = len(transcript.lines)
        return [end for end in [*range(self.stride, count, self.stride), count] if end > 1]

    def _simulated(self, teacher: Teacher, tally: Counter[str]) -> list[Transcript]:
        numbers = range(self.simulate or 0)[: self.limit]
        rooms = [Room.around(puzzle("weights", self.seed, number, "train")) for number in numbers]
        talk(PlayedMembers(rooms, teacher, SIMULATED_ROUNDS, self.temperature, self.seed, tally))
        return [room.transcript for room in rooms]

    def _rows_of(self, teacher: Teacher, windows: list[Window], tally: Counter[str]) -> Iterator[Built]:
        """Yields the pairs and silent rows, in the order of the windows."""
        clashes = teacher.ask(yes_or_no(self.prompts.fill("clash", **window.parts)) for window in windows)
        judged = [
            (w, answer.text) for w, answer in zip(windows, clashes, strict=True) if usable([answer], "clash", tally)
        ]
        calm = [window for window, verdict in judged if verdict == "No"]
        tally["windows with no clash" + (", kept as silent rows" if self.silent_rows else "")] += len(calm)
        states = self._states(teacher, [window for window, verdict in judged if verdict == "Yes"], tally)
        replies = list(self._pairs(teacher, states, tally))
        replies += [(window, {"intervene": False}) for window in calm if self.silent_rows]
        for window, reply in sorted(replies, key=lambda item: item[0].number):
            source = window.transcript
            row = {
                "dialogue_id": source.name,
                "prompt": asking(window.text, agent_brief(source.task, self.description)).messages,
                **reply,
                "teacher": teacher.name,
                "simulated": self.data is None,
            }
            yield row, "\n".join(source.lines)

    def _states(self, teacher: Teacher, windows: list[Window], tally: Counter[str]) -> list[tuple[Window, str]]:
        states = teacher.ask(
            Write(
                asking(self.prompts.fill("state", **window.parts)),
                self.max_new_tokens,
                start='In short: "',
                stop=END_OF_QUOTE,
            )
            for window in windows
        )
        return [(w, answer.text) for w, answer in zip(windows, states, strict=True) if usable([answer], "state", tally)]

    def _pairs(
        self, teacher: Teacher, states: list[tuple[Window, str]], tally: Counter[str]
    ) -> Iterator[tuple[Window, dict[str, Any]]]:
        fill = self.prompts.fill
        shown = [window.parts | {"state": quoted(state)} for window, state in states]
        seeds = range(self.seed * self.candidates, (self.seed + 1) * self.candidates)
        angles = list(zip(cycle(map(fill, ANGLES)), seeds))
        proposed = teacher.ask_each(
            [
                [
                    remark(fill("intervention", angle=angle, **parts), self.max_new_tokens, self.temperature, seed)
                    for angle, seed in angles
                ]
                for parts in shown
            ]
        )
        candidates = [
            list({a.text: None for a in answers if usable([a], "intervention", tally)}) for answers in proposed
        ]
        tally["states with fewer than two different interventions"] += sum(len(texts) < 2 for texts in candidates)
        ratings = teacher.ask_each(
            [
                [rating(fill("score", remark=quoted(text), **parts), 10) for text in texts if len(texts) > 1]
                for parts, texts in zip(shown, candidates, strict=True)
            ]
        )
        for (window, state), texts, answers in zip(states, candidates, ratings, strict=True):
            scored = [
                (mean_rating(a), text) for text, a in zip(texts, answers, strict=False) if usable([a], "score", tally)
            ]
            ranked = sorted(scored)
            for (low, rejected), (high, chosen) in zip(ranked[: len(ranked) // 2], reversed(ranked), strict=False):
                if round(high - low, 2) <= self.min_gap:
                    tally["ties"] += 1
                    continue
                pair = {
                    "intervene": True,
                    "frictive_state": state,
                    "chosen": chosen,
                    "rejected": rejected,
                    "chosen_score": high,
                    "rejected_score": low,
                }
                yield window, pair
