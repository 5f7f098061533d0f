"""`frictive eval roleplay`"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import Any

import numpy as np

from frictive.data.chunks import chunks
from frictive.evaluation.intervals import mean
from frictive.evaluation.report import Report, Results
from frictive.inference.access import Access
from frictive.inference.requests import DIALOGUES_AT_ONCE, EMPTY
from frictive.inference.teacher import Teacher
from frictive.options import PositiveInt
from frictive.papers.faaf.agent import OfFrictionAgents
from frictive.papers.faaf.groups.played import PlayedMembers
from frictive.papers.faaf.groups.room import Agent, Members, Outcome, Room, talk
from frictive.papers.faaf.groups.scripted import ScriptedMembers
from frictive.papers.faaf.groups.wordings import Wording
from frictive.papers.faaf.tasks import Puzzle, Split, Task, puzzle

NO_AGENT = "no agent"
AT_RANDOM = "as often, at random"
ALWAYS = "after every turn"


@dataclass(frozen=True, kw_only=True)
class EvalRoleplay(OfFrictionAgents):
    """Measures whether the agent helps: simulated groups solve the same puzzles with it and without it."""

    collaborator: str | None = None
    """A model that plays the group's members: a Hub id, a folder, or its name on --endpoint. By default they follow a
    script."""
    task: Task = "wason"
    """The puzzle that the group solves."""
    episodes: PositiveInt = 50
    """How many puzzles to play."""
    puzzles: Split = "held-out"
    """Which puzzles to use. The solutions of the held-out ones never occur in training puzzles or environments."""
    wordings: Wording = "new"
    """Which phrasings scripted members use: those from training (seen), or others (new)."""
    rounds: PositiveInt = 3
    """With --collaborator, how many times each member speaks."""
    controls: bool = False
    """Add two controls. In one the model speaks equally often but at random turns, and in the other after every
    turn."""

    def report(self, access: Access) -> Report:
        unusable: Counter[str] = Counter()
        failures: Counter[str] = Counter()
        seat: Callable[[list[Room]], Members]
        if self.collaborator or access.endpoint:
            teacher = access.teacher(self.collaborator, "--collaborator")
            settings = {name: getattr(self, name) for name in ("rounds", "temperature", "seed")}
            seat = partial(PlayedMembers, collaborator=teacher, unusable=unusable, failures=failures, **settings)
            groups = f"groups of {teacher.name}"
        else:
            seat = partial(ScriptedMembers, wording=self.wordings)
            groups = "scripted groups"

        trial = Trial([puzzle(self.task, self.seed, number, self.puzzles) for number in range(self.episodes)], seat)
        agents = self.agents(access, follow=True)
        unaided = trial.play(NO_AGENT, lambda rooms: [""] * len(rooms))
        for arm, model in agents:
            rooms = trial.play(arm, partial(self._remarks, model, unusable, may_wait=True))
            if self.controls and arm == "model":
                forced = partial(self._remarks, model, unusable, may_wait=False)
                trial.play(AT_RANDOM, partial(_at_turns, forced, _random_turns(rooms, unaided)))
                trial.play(ALWAYS, forced)
        title = f"{self.model} with {groups}, {self.task}"
        return Report(title, trial.results(), unusable, trial.rows, failures=failures)

    def _remarks(self, model: Teacher, unusable: Counter[str], rooms: list[Room], *, may_wait: bool) -> list[str]:
        """The group hears as much as there is of a remark that is cut off."""
        answers = self.interventions(model, [room.agent_prompt for room in rooms], may_wait=may_wait)
        unusable.update(f"agent: {answer.fault}" for answer in answers if not answer.text and answer.fault != EMPTY)
        return [answer.text for answer in answers]


@dataclass
class Trial:
    """The same puzzles, played once in each arm."""

    puzzles: list[Puzzle]
    seat: Callable[[list[Room]], Members]
    outcomes: dict[str, np.ndarray] = field(default_factory=dict)  # by arm: [puzzles, measures]
    rows: list[dict[str, Any]] = field(default_factory=list)

    def play(self, arm: str, agent: Agent) -> list[Room]:
        rooms = [Room.around(drawn) for drawn in self.puzzles]
        finals = []
        for batch in chunks(rooms, DIALOGUES_AT_ONCE):
            members = self.seat(batch)
            talk(members, agent)
            finals += members.final_answers()
        self.outcomes[arm] = np.array(list(map(Outcome.of, rooms, finals)), float)
        for number, (room, answers) in enumerate(zip(rooms, finals, strict=True)):
            right = [question.answer for question in room.puzzle.questions]
            self.rows.append(
                {"arm": arm, "episode": number, "dialogue": room.dialogue, "answers": answers, "right": right}
            )
        return rooms

    def results(self) -> Results:
        """The differences are taken puzzle by puzzle."""
        baselines = [arm for arm in (NO_AGENT, AT_RANDOM) if arm in self.outcomes]
        differences = {f"model less {arm}": self.outcomes["model"] - self.outcomes[arm] for arm in baselines}
        arms = {arm: self.outcomes[arm] for arm in sorted(self.outcomes, key=lambda arm: arm == NO_AGENT)}
        episodes = range(len(self.puzzles))
        return {
            arm: {name: mean(column, episodes) for name, column in zip(Outcome._fields, values.T, strict=True)}
            for arm, values in (arms | differences).items()
        }


def _random_turns(aided: list[Room], unaided: list[Room]) -> dict[str, list[int]]:
    """For each puzzle, as many turns as the agent spoke at. They are among those that its dialogue is sure to reach."""
    turns = {}
    for room, silent_room in zip(aided, unaided, strict=True):
        candidates = range(max(silent_room.decisions, room.interventions))
        turns[room.puzzle.name] = Random(f"{room.puzzle.name} control").sample(candidates, room.interventions)
    return turns


def _at_turns(agent: Agent, turns: dict[str, list[int]], rooms: list[Room]) -> list[str]:
    speaks = [room.decisions in turns[room.puzzle.name] for room in rooms]
    remarks = iter(agent([room for room, is_chosen in zip(rooms, speaks, strict=True) if is_chosen]))
    return [next(remarks) if is_chosen else "" for is_chosen in speaks]
