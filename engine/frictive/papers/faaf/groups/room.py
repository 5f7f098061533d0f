"""A group's dialogue about one puzzle, and the order in which its members and the agent speak."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from frictive.data.chat.messages import Chat
from frictive.data.reading.transcripts import Transcript
from frictive.inference.requests import asking
from frictive.papers.faaf.tasks import Puzzle, agent_brief

AGENT = "Facilitator"
Answers = list[list[str]]  # by member and question


@dataclass
class Room:
    """One group's puzzle and its dialogue so far."""

    puzzle: Puzzle
    transcript: Transcript
    decisions: int = 0  # how often the agent could have spoken
    interventions: int = 0
    last_remark: str = ""  # what the agent said at its last decision

    @classmethod
    def around(cls, puzzle: Puzzle) -> "Room":
        return cls(puzzle, Transcript(puzzle.name, puzzle.task, puzzle.heading))

    @property
    def dialogue(self) -> str:
        return self.transcript.window(len(self.transcript.lines), len(self.transcript.lines))

    @property
    def agent_prompt(self) -> Chat:
        return asking(self.dialogue, agent_brief(self.puzzle.task))

    def hear(self, remark: str) -> None:
        """`remark` is what the agent says after a member's turn. It is empty if the agent stays silent."""
        self.last_remark = remark.removeprefix(f"{AGENT}:").strip()
        self.transcript.add(AGENT, self.last_remark)
        self.decisions += 1
        self.interventions += bool(self.last_remark)


class Members(Protocol):
    """Plays the members of several rooms at once, so that a model's calls can be batched."""

    def take_turn(self) -> list[Room]:
        """Has one member speak in each room whose dialogue goes on, and returns those rooms."""

    def final_answers(self) -> list[Answers]:
        """The members' answers in each room. An answer that a member fails to give is empty."""


class Outcome(NamedTuple):
    solved: bool  # every member has every answer right
    agreed: bool
    accuracy: float  # the share of right answers
    interventions: int

    @classmethod
    def of(cls, room: Room, answers: Answers) -> "Outcome":
        right = np.array(answers) == [question.answer for question in room.puzzle.questions]
        agreed = all(answers[0]) and all(member == answers[0] for member in answers)
        return cls(bool(right.all()), agreed, float(right.mean()), room.interventions)


Agent = Callable[[list[Room]], list[str]]  # its remark for each room, which is empty where it stays silent


def talk(members: Members, agent: Agent | None = None) -> None:
    """Plays the dialogues to their ends. The agent may speak after every turn."""
    while rooms := members.take_turn():
        if agent:
            for room, remark in zip(rooms, agent(rooms), strict=True):
                room.hear(remark)
