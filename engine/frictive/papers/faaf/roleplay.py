"""Simulated collaborators talk a puzzle through, perhaps with a friction agent in the room."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from frictive.data.chat.messages import Chat
from frictive.data.chunks import chunks
from frictive.data.reading.transcripts import Transcript
from frictive.inference.requests import EMPTY, Answer, Choose, asking, quoted, remark, usable
from frictive.inference.teacher import Teacher
from frictive.papers.faaf.tasks import BRIEFS, MEMBERS, Puzzle, agent_brief

TURN_TOKENS = 96
AGENT = "Facilitator"


@dataclass(frozen=True)
class Room:
    puzzle: Puzzle
    transcript: Transcript

    @classmethod
    def around(cls, puzzle: Puzzle, name: str) -> "Room":
        return cls(puzzle, Transcript(name, puzzle.task, puzzle.heading))

    @property
    def so_far(self) -> str:
        return self.transcript.window(len(self.transcript.lines), len(self.transcript.lines))

    def seen_by(self, member: str) -> str:
        """What the members have in common comes first, so that a local model reads it once."""
        dialogue = f"The dialogue so far:\n{quoted(self.so_far)}\n\n" if self.so_far else ""
        return (
            f"{BRIEFS[self.puzzle.task]}\n\n{dialogue}You are {member}, one of the group. {self.puzzle.members[member]}"
        )


@dataclass(frozen=True)
class Play:
    collaborator: Teacher
    rounds: int
    temperature: float
    seed: int
    unusable: Counter[str]

    def talk(self, rooms: list[Room], agent: Callable[[list[Chat]], list[Answer]] | None = None) -> None:
        """Each member speaks once a round, and the agent between rounds. An unusable turn is a silence."""
        for number in range(self.rounds):
            if agent and number:
                chats = [asking(room.so_far, agent_brief(room.puzzle.task)) for room in rooms]
                for room, answer in zip(rooms, agent(chats), strict=True):
                    if answer.text:  # the group hears as much as there is of a remark that is cut off
                        room.transcript.add(AGENT, answer.text.removeprefix(f"{AGENT}:"))
                    elif answer.fault != EMPTY:  # the agent may choose to stay silent
                        self.unusable[f"agent: {answer.fault}"] += 1
            for member in range(MEMBERS):
                names = [list(room.puzzle.members)[member] for room in rooms]
                question = "What do you say next, in one or two sentences?"
                requests = [
                    remark(f"{room.seen_by(name)} {question}", TURN_TOKENS, self.temperature, self.seed + number)
                    for room, name in zip(rooms, names, strict=True)
                ]
                title = f"round {number + 1}, member {member + 1}"
                for room, name, answer in zip(rooms, names, self.collaborator.ask(requests, title), strict=True):
                    if usable([answer], "collaborator", self.unusable):
                        room.transcript.add(name, answer.text.removeprefix(f"{name}:"))

    def final_answers(self, rooms: list[Room], failures: Counter[str]) -> list[list[list[str]]]:
        """By room, member and question, asked in private. One that a member fails to give is empty."""
        requests = [
            [
                Choose(
                    asking(f"{room.seen_by(name)} {question.text} Answer with one of: {', '.join(question.options)}."),
                    question.options,
                )
                for name in room.puzzle.members
                for question in room.puzzle.questions
            ]
            for room in rooms
        ]
        results = []
        for answers in self.collaborator.ask_each(requests, "final answers"):
            texts = [answer.text if usable([answer], "final answer", failures) else "" for answer in answers]
            results.append(list(chunks(texts, len(answers) // MEMBERS)))
        return results
