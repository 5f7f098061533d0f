"""Members that a language model plays, locally or on a server."""

from collections import Counter
from dataclasses import dataclass, field

from frictive.data.chunks import chunks
from frictive.inference.requests import Choose, asking, quoted, remark, usable
from frictive.inference.teacher import Teacher
from frictive.papers.faaf.groups.room import Answers, Room
from frictive.papers.faaf.tasks import BRIEFS, MEMBERS

TURN_TOKENS = 96


@dataclass
class PlayedMembers:
    """Each member speaks once in a round. If the model's reply is unusable, that member says nothing."""

    rooms: list[Room]
    collaborator: Teacher
    rounds: int = 3
    temperature: float = 0.0
    seed: int = 0
    unusable: Counter[str] = field(default_factory=Counter)  # turns, by cause
    failures: Counter[str] = field(default_factory=Counter)  # final answers, by cause
    show_progress: bool = True
    turns_taken: int = 0

    def take_turn(self) -> list[Room]:
        round_index, member = divmod(self.turns_taken, MEMBERS)
        if round_index == self.rounds:
            return []
        self.turns_taken += 1
        names = [list(room.puzzle.members)[member] for room in self.rooms]
        question = "What do you say next, in one or two sentences?"
        requests = [
            remark(f"{_seen_by(name, room)} {question}", TURN_TOKENS, self.temperature, self.seed + round_index)
            for room, name in zip(self.rooms, names, strict=True)
        ]
        title = f"round {round_index + 1}, member {member + 1}" if self.show_progress else ""
        for room, name, answer in zip(self.rooms, names, self.collaborator.ask(requests, title), strict=True):
            if usable([answer], "collaborator", self.unusable):
                room.transcript.add(name, answer.text.removeprefix(f"{name}:"))
        return self.rooms

    def final_answers(self) -> list[Answers]:
        """Each member is asked in private."""
        requests = [
            [
                Choose(
                    asking(
                        f"{_seen_by(name, room)} {question.text} Answer with one of: {', '.join(question.options)}."
                    ),
                    question.options,
                )
                for name in room.puzzle.members
                for question in room.puzzle.questions
            ]
            for room in self.rooms
        ]
        results = []
        for answers in self.collaborator.ask_each(requests, "final answers" if self.show_progress else ""):
            texts = [answer.text if usable([answer], "final answer", self.failures) else "" for answer in answers]
            results.append(list(chunks(texts, len(answers) // MEMBERS)))
        return results


def _seen_by(member: str, room: Room) -> str:
    """A member's view of the puzzle. The text that all members share comes first, so a local model reads it once."""
    dialogue = f"The dialogue so far:\n{quoted(room.dialogue)}\n\n" if room.dialogue else ""
    return f"{BRIEFS[room.puzzle.task]}\n\n{dialogue}You are {member}, one of the group. {room.puzzle.members[member]}"
