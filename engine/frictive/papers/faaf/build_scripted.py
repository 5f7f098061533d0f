"""`frictive build scripted`: rows from scripted groups, with an agent that speaks exactly when a dispute opens."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random
from typing import Any

from frictive.errors import UserError
from frictive.inference.access import Access
from frictive.inference.building import Build, Built
from frictive.options import PositiveInt
from frictive.papers.faaf.groups.room import Room
from frictive.papers.faaf.groups.scripted import Belief, Dispute, Line, ScriptedGroup
from frictive.papers.faaf.groups.wordings import Wording
from frictive.papers.faaf.tasks import Puzzle, Split, Task, puzzle

CHALLENGES = (
    "Can you check {subject} again?",
    "What is your evidence for {subject}?",
    "You disagree on {subject}. Who is right?",
    "How could you be sure about {subject}?",
)
GENERIC_REMARKS = ("Can you check everything again?", "What is your evidence?", "Good work, keep going.")
ENDORSEMENT = "{member} is right about {subject}, so move on."
WASON_STANCES = {"Yes": "turn", "No": "leave"}


@dataclass(frozen=True, kw_only=True)
class BuildScripted(Build):
    """Plays scripted group dialogues, and writes a row for each turn. It needs no teacher model."""

    task: Task = "weights"
    """The puzzle that the group solves."""
    dialogues: PositiveInt = 500
    """How many dialogues to play."""
    puzzles: Split = "train"
    """Which puzzles to use. The solutions of the held-out ones never occur in training puzzles or environments."""
    wordings: Wording = "seen"
    """Which phrasings the members use: those for training (seen), or those kept for evaluation (new)."""
    counterfactuals: bool = True
    """For each turn that agrees with an earlier one, add a row in which it disagrees, and the reverse."""

    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        if self.model or access.endpoint:
            raise UserError("Scripted groups need no teacher. Leave out --model and --endpoint.")
        for number in range(self.dialogues)[: self.limit]:
            drawn = puzzle(self.task, self.seed, number, self.puzzles)
            tally["dialogues"] += 1
            for row in self._turns(drawn):
                tally["interventions" if row["intervene"] else "silences"] += 1
                yield row, drawn.name

    def _turns(self, drawn: Puzzle) -> Iterator[dict[str, Any]]:
        random = Random(f"{drawn.name} interventions")
        room = Room.around(drawn)
        group = ScriptedGroup(room, self.wordings)
        while line := group.take_turn():
            row = _row(room, line, random)
            yield row
            if self.counterfactuals and line.counterfactual:
                other_room = Room(drawn, replace(room.transcript, lines=room.transcript.lines[:-1]))
                other_room.transcript.add(line.member, line.counterfactual.text)
                yield _row(other_room, line.counterfactual, random)
            room.hear(row.get("chosen", ""))


def _row(room: Room, last_line: Line, random: Random) -> dict[str, Any]:
    row = {"dialogue_id": room.puzzle.name, "prompt": room.agent_prompt.messages, "intervene": bool(last_line.opens)}
    return row | (_pair(last_line.opens, room.puzzle, random) if last_line.opens else {}) | {"simulated": True}


def _pair(dispute: Dispute, drawn: Puzzle, random: Random) -> dict[str, str]:
    """The rejected remark is generic, challenges the wrong thing, or takes a side without a check."""
    subject = dispute.question.subject
    other_subject = random.choice([question.subject for question in drawn.questions if question != dispute.question])
    first, second = (_stance(belief, drawn.task) for belief in dispute.beliefs)
    unhelpful = [
        random.choice(GENERIC_REMARKS),
        random.choice(CHALLENGES).format(subject=other_subject),
        ENDORSEMENT.format(member=dispute.beliefs[0].member, subject=subject),
    ]
    return {
        "frictive_state": f"On {subject}, {first} but {second}.",
        "chosen": random.choice(CHALLENGES).format(subject=subject),
        "rejected": random.choice(unhelpful),
    }


def _stance(belief: Belief, task: str) -> str:
    return f"{belief.member} says {WASON_STANCES[belief.answer] if task == 'wason' else belief.answer}"
