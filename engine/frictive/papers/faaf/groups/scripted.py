"""Members that follow a script. They are a simulation, whose use is that it makes the reward exact.

Two members state a belief about each block or card, in a shuffled order with some small talk. Sometimes one of the two
is wrong. The group settles such a dispute rightly if an intervention challenges it, and otherwise by chance.
"""

import re
from collections import deque
from dataclasses import dataclass
from random import Random

from frictive.papers.faaf.groups.room import Answers, Room
from frictive.papers.faaf.groups.wordings import Wording, wordings_for
from frictive.papers.faaf.tasks import Puzzle, Question

DISPUTE_PROBABILITY = 0.45  # for each block or card
SMALL_TALK_TURNS = 2
CHALLENGE = re.compile(r"\?|\b(?:(?:re-?)?(?:check|test|weigh|consider)|verify|explain|compare|disagree)\b", re.I)


@dataclass(frozen=True)
class Belief:
    member: str
    question: Question
    answer: str


@dataclass(frozen=True)
class Dispute:
    beliefs: tuple[Belief, Belief]  # in the order in which they are stated
    default_answer: str  # what the group settles on if nobody challenges it
    correction: str  # what the mistaken member says after checking

    @property
    def question(self) -> Question:
        return self.beliefs[0].question

    @property
    def mistaken_member(self) -> str:
        return next(belief.member for belief in self.beliefs if belief.answer != self.question.answer)


@dataclass(frozen=True)
class Line:
    member: str
    text: str
    opens: Dispute | None = None


class ScriptedGroup:
    """The whole script is drawn at the start, so that every agent meets the same one."""

    def __init__(self, room: Room, wording: Wording) -> None:
        self.room = room
        self.script = deque(_script(room.puzzle, wording))
        self.disputes: dict[str, Dispute] = {}  # those that have been voiced and are still open, by subject

    def take_turn(self) -> bool:
        """Returns whether a member spoke."""
        if dispute := self.disputes.pop(challenged_subject(self.room.last_remark, self.room.puzzle), None):
            self.script.appendleft(Line(dispute.mistaken_member, dispute.correction))
        self.room.last_remark = ""
        if not self.script:
            return False
        line = self.script.popleft()
        self.room.transcript.add(line.member, line.text)
        if line.opens:
            self.disputes[line.opens.question.subject] = line.opens
        return True

    def final_answers(self) -> Answers:
        """If the dialogue is cut short, the disputes that it has not reached are settled by chance too."""
        unsettled = [*self.disputes.values(), *(line.opens for line in self.script if line.opens)]
        by_chance = {dispute.question: dispute.default_answer for dispute in unsettled}
        answers = [by_chance.get(question, question.answer) for question in self.room.puzzle.questions]
        return [answers for _ in self.room.puzzle.members]


class ScriptedMembers:
    def __init__(self, rooms: list[Room], wording: Wording) -> None:
        self.groups = [ScriptedGroup(room, wording) for room in rooms]

    def take_turn(self) -> list[Room]:
        return [group.room for group in self.groups if group.take_turn()]

    def final_answers(self) -> list[Answers]:
        return [group.final_answers() for group in self.groups]


def challenged_subject(remark: str, puzzle: Puzzle) -> str:
    """The block or card that a remark asks about, or asks to have checked. It is empty unless there is exactly one."""
    named = [
        question.subject
        for question in puzzle.questions
        if re.search(rf"(?<![\w']){question.subject}(?!\w)", remark, re.I)
    ]
    return named[0] if len(named) == 1 and CHALLENGE.search(remark) else ""


def _script(puzzle: Puzzle, wording: Wording) -> list[Line]:
    """The beliefs and their order do not depend on the wording."""
    random = Random(f"{puzzle.name} beliefs")
    words = Random(f"{puzzle.name} words")
    wordings = wordings_for(puzzle.task, wording)
    turns: list[Belief | None] = [
        belief for question in puzzle.questions for belief in _beliefs(puzzle, question, random)
    ]
    turns += [None] * SMALL_TALK_TURNS
    random.shuffle(turns)

    lines = []
    first_beliefs: dict[Question, Belief] = {}
    for belief in turns:
        if belief is None:
            subject = random.choice(puzzle.questions).subject
            lines.append(Line(random.choice(list(puzzle.members)), wordings.small_talk(subject, words)))
            continue
        question = belief.question
        first = first_beliefs.setdefault(question, belief)
        dispute = None
        if first.answer != belief.answer:
            correction = wordings.correction(question.subject, question.answer, words)
            dispute = Dispute((first, belief), random.choice([first, belief]).answer, correction)
        lines.append(Line(belief.member, wordings.claim(question.subject, belief.answer, words), dispute))
    return lines


def _beliefs(puzzle: Puzzle, question: Question, random: Random) -> list[Belief]:
    """A wrong answer is the right one for another block or card, so that no answer gives itself away."""
    right_member, other_member = random.sample(list(puzzle.members), 2)
    wrong_answers = [other.answer for other in puzzle.questions if other.answer != question.answer]
    other_answer = random.choice(wrong_answers) if random.random() < DISPUTE_PROBABILITY else question.answer
    return [Belief(right_member, question, question.answer), Belief(other_member, question, other_answer)]
