"""`frictive eval roleplay`"""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np

from frictive.errors import UserError
from frictive.evaluation.intervals import mean
from frictive.evaluation.report import Report
from frictive.inference.access import Access
from frictive.options import PositiveInt
from frictive.papers.faaf.agent import OfFrictionAgents
from frictive.papers.faaf.roleplay import Play, Room
from frictive.papers.faaf.tasks import Puzzle, puzzle

MEASURES = ("solved", "agreed", "accuracy")


@dataclass(frozen=True, kw_only=True)
class EvalRoleplay(OfFrictionAgents):
    """Simulated groups finish the same puzzles with and without the agent. A rule checks their answers."""

    collaborator: str | None = None
    """Plays the group's members: a Hub id or a folder, or its name on the --endpoint."""
    task: Literal["wason", "weights"] = "wason"
    episodes: PositiveInt = 50
    """Puzzles."""
    rounds: PositiveInt = 3
    """Each member speaks once a round, and the agent between rounds."""

    def report(self, access: Access) -> Report:
        if self.rounds < 2:
            raise UserError("The agent speaks between rounds, so --rounds must be 2 or more.")
        unusable: Counter[str] = Counter()
        failures: Counter[str] = Counter()
        play = Play(
            access.teacher(self.collaborator, "--collaborator"), self.rounds, self.temperature, self.seed, unusable
        )
        puzzles = [puzzle(self.task, self.seed, number) for number in range(self.episodes)]
        outcomes = {}
        rows = []
        for arm, agent in chain(self.agents(access), [("no agent", None)]):
            rooms = [Room.around(drawn, arm) for drawn in puzzles]
            play.talk(rooms, partial(self.interventions, agent) if agent else None)
            finals = play.final_answers(rooms, failures)
            outcomes[arm] = np.array(list(map(_outcome, puzzles, finals)))
            for number, (room, answers) in enumerate(zip(rooms, finals, strict=True)):
                right = [question.answer for question in room.puzzle.questions]
                rows.append(
                    {"arm": arm, "episode": number, "dialogue": room.so_far, "answers": answers, "right": right}
                )
        outcomes["model less no agent"] = outcomes["model"] - outcomes["no agent"]
        results = {
            arm: {name: mean(column, range(self.episodes)) for name, column in zip(MEASURES, values.T, strict=True)}
            for arm, values in outcomes.items()
        }
        title = f"{self.model} with groups of {play.collaborator.name}, {self.task}"
        return Report(title, results, unusable, rows, failures=failures)


def _outcome(puzzle: Puzzle, answers: list[list[str]]) -> tuple[float, float, float]:
    """Whether all are right, whether all agree, and the share of right answers. No answer is a wrong one."""
    right = np.array(answers) == [question.answer for question in puzzle.questions]
    return right.all(), all(answers[0]) and all(member == answers[0] for member in answers), right.mean()
