"""Simulated members that follow a script, so that an agent's reward can be computed exactly.

A member states a belief about each block or card, and another replies, at once or after other turns. Sometimes one of
the two is wrong. The group settles such a dispute correctly if the agent challenges it, and otherwise by chance.
"""

import re
from collections import deque
from dataclasses import dataclass, replace
from operator import itemgetter
from random import Random

from frictive.papers.faaf.groups.room import Answers, Room
from frictive.papers.faaf.groups.wordings import Wording, Wordings, wordings_for
from frictive.papers.faaf.tasks import Puzzle, Question

DISPUTE_PROBABILITY = 0.45  # for each block or card
SMALL_TALK_TURNS = 2
MEAN_REPLY_DELAY = 0.8  # where 1 is the time from one block or card coming up to the next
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
    counterfactual: "Line | None" = None  # for a reply: the same words, but agreeing if it disagrees, and the reverse


class ScriptedGroup:
    """The whole script is drawn at the start, so that every agent meets the same one."""

    def __init__(self, room: Room, wording: Wording) -> None:
        self.room = room
        self.script = deque(_script(room.puzzle, wording))
        self.disputes: dict[str, Dispute] = {}  # those that have been voiced and are still open, by subject

    def take_turn(self) -> Line | None:
        """Returns what a member said, or None if the dialogue is over."""
        if dispute := self.disputes.pop(challenged_subject(self.room.last_remark, self.room.puzzle), None):
            self.script.appendleft(Line(dispute.mistaken_member, dispute.correction))
        self.room.last_remark = ""
        if not self.script:
            return None
        line = self.script.popleft()
        self.room.transcript.add(line.member, line.text)
        if line.opens:
            self.disputes[line.opens.question.subject] = line.opens
        return line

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
        if re.search(rf"(?<![\w'’]){question.subject}(?!\w)", remark, re.I)
    ]
    return named[0] if len(named) == 1 and CHALLENGE.search(remark) else ""


def _script(puzzle: Puzzle, wording: Wording) -> list[Line]:
    """Draws a puzzle's whole dialogue. The beliefs and their order do not depend on the wording."""
    random = Random(f"{puzzle.name} script")
    wordings = wordings_for(puzzle.task, wording)
    timed: list[tuple[float, Line]] = []
    for start, question in enumerate(random.sample(puzzle.questions, len(puzzle.questions))):
        first, second = _exchange(puzzle, question, wordings, random)
        timed += [(start, first), (start + random.expovariate(1 / MEAN_REPLY_DELAY), second)]
    for _ in range(SMALL_TALK_TURNS):
        text = wordings.small_talk(random.choice(puzzle.questions).subject, Random(random.random()))
        timed.append((random.uniform(-1, len(puzzle.questions)), Line(random.choice(list(puzzle.members)), text)))
    return [line for _, line in sorted(timed, key=itemgetter(0))]


def _exchange(puzzle: Puzzle, question: Question, wordings: Wordings, random: Random) -> tuple[Line, Line]:
    """Two members' beliefs. A wrong answer is right for another block or card, so it looks as plausible."""
    wrong_answer = random.choice([other.answer for other in puzzle.questions if other.answer != question.answer])
    is_disputed = random.random() < DISPUTE_PROBABILITY
    answers = [question.answer, wrong_answer]
    if is_disputed:
        random.shuffle(answers)
    members = random.sample(list(puzzle.members), 2)
    first, differing = (Belief(member, question, answer) for member, answer in zip(members, answers, strict=True))
    first_seed, second_seed, correction_seed = (random.random() for _ in range(3))

    def line(member: str, answer: str, seed: float, opens: Dispute | None = None) -> Line:
        return Line(member, wordings.claim(question.subject, answer, Random(seed)), opens)

    correction = wordings.correction(question.subject, question.answer, Random(correction_seed))
    dispute = Dispute((first, differing), random.choice(answers), correction)
    agreement = line(differing.member, first.answer, second_seed)
    disagreement = line(differing.member, differing.answer, second_seed, dispute)
    said, unsaid = (disagreement, agreement) if is_disputed else (agreement, disagreement)
    return line(first.member, first.answer, first_seed), replace(said, counterfactual=unsaid)
