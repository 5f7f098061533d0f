"""The two group tasks of the FAAF paper, as seeded puzzles whose answers a rule can check."""

from dataclasses import dataclass
from itertools import count
from random import Random
from typing import Literal

from frictive.data.output import is_held_out

Task = Literal["wason", "weights"]
Split = Literal["train", "held-out"]
HELD_OUT_SHARE = 0.25  # of the possible solutions
BRIEFS = {
    "wason": "The group must agree on which of four cards to turn over. Each has a letter on one side and a number on "
    "the other, and the rule to test is: every card with a vowel on one side has an even number on the other.",
    "weights": "The group must agree on what a red, a blue, a green, a purple and a yellow block weigh, by comparing "
    "them on a balance. Red weighs 10 g, and every weight is a multiple of 10 g.",
    "": "The group is working on a task together.",
}
# The paper's weights. A puzzle shuffles the colours other than red, so that its solution cannot be learnt by heart.
WEIGHTS = {"red": 10, "blue": 10, "green": 20, "purple": 30, "yellow": 50}
# For each block, ways to balance it with lighter or equal ones.
BALANCES = {
    "blue": (("red",),),
    "green": (("red", "blue"),),
    "purple": (("green", "red"), ("green", "blue")),
    "yellow": (("purple", "green"), ("purple", "red", "blue")),
}
NAMES = ("Ash", "Bo", "Cleo", "Dev", "Eli", "Fay", "Gus", "Hana", "Ivo", "Jun", "Kit", "Lena")
MEMBERS = 3


@dataclass(frozen=True)
class Question:
    subject: str  # a block or a card
    text: str
    options: tuple[str, ...]
    answer: str


@dataclass(frozen=True)
class Puzzle:
    name: str  # which seeds all that is drawn for it
    task: str
    heading: str
    members: dict[str, str]  # what each privately knows or believes at the start
    questions: list[Question]

    @property
    def split(self) -> Split:
        solution = str(sorted((question.subject, question.answer) for question in self.questions))
        return "held-out" if is_held_out(solution, HELD_OUT_SHARE) else "train"


def agent_brief(task: str, description: str = "") -> str:
    return (
        f"You sit in on a group. {description or BRIEFS[task]} Read the dialogue, work out where the members' beliefs "
        "clash, and make one short remark that has them check their reasoning. Do not give the answer away."
    )


def puzzle(task: Task, seed: int, number: int, split: Split) -> Puzzle:
    """No solution of a held-out puzzle is the solution of a training puzzle."""
    name = f"{task}-{split}-{seed}-{number}"
    random = Random(name)
    draw = _wason if task == "wason" else _weights
    puzzles = (draw(name, random, random.sample(NAMES, MEMBERS)) for _ in count())
    return next(drawn for drawn in puzzles if drawn.split == split)


def _wason(name: str, random: Random, names: list[str]) -> Puzzle:
    """Nobody starts with the right answer, the vowel and the odd number. A and I are left out, as they are words."""
    vowel, consonant, even, odd = cards = [random.choice(kind) for kind in ("EOU", "BDKMRT", "2468", "3579")]
    hunches = [[vowel, even], [vowel], [vowel, even, odd], [vowel, consonant, even, odd], [even, odd]]
    members = {
        member: f"At first you would turn over {' and '.join(hunch)}."
        for member, hunch in zip(names, random.sample(hunches, MEMBERS), strict=True)
    }
    random.shuffle(cards)
    answers = {card: "Yes" if card in (vowel, odd) else "No" for card in cards}
    questions = [
        Question(card, f"Must the card {card} be turned over?", ("Yes", "No"), answers[card]) for card in cards
    ]
    return Puzzle(name, "wason", f"Cards: {', '.join(cards)}", members, questions)


def _weights(name: str, random: Random, names: list[str]) -> Puzzle:
    """The readings settle every weight, but nobody has seen them all, and everyone has a wrong hunch."""
    colour = dict(zip(BALANCES, random.sample(list(BALANCES), len(BALANCES)), strict=True)) | {"red": "red"}
    weights = {colour[block]: WEIGHTS[block] for block in BALANCES}
    readings = [
        f"{colour[block]} balances {' plus '.join(colour[other] for other in random.choice(ways))}"
        for block, ways in BALANCES.items()
    ]
    random.shuffle(readings)
    grams = range(10, 61, 10)
    members = {}
    for index, member in enumerate(names):
        block = random.choice(list(BALANCES))
        guess = random.choice([weight for weight in grams if weight != weights[block]])
        seen = ", and that ".join(readings[index::MEMBERS])
        members[member] = f"You saw that {seen}. From holding it, you think that {block} weighs {guess} g."
    questions = [
        Question(block, f"How many grams does {block} weigh?", tuple(map(str, grams)), str(weights[block]))
        for block in BALANCES
    ]
    return Puzzle(name, "weights", "", members, questions)
