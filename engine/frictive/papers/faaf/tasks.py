"""The two group tasks of the FAAF paper, as seeded puzzles whose answers a rule can check."""

from dataclasses import dataclass
from random import Random

BRIEFS = {
    "wason": "The group must agree on which of four cards to turn over. Each has a letter on one side and a number on "
    "the other, and the rule to test is: every card with a vowel on one side has an even number on the other.",
    "weights": "The group must agree on what a red, a blue, a green, a purple and a yellow block weigh, by comparing "
    "them on a balance. Red weighs 10 g, and every weight is a multiple of 10 g.",
    "": "The group is working on a task together.",
}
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
    text: str
    options: tuple[str, ...]
    answer: str


@dataclass(frozen=True)
class Puzzle:
    task: str
    heading: str
    members: dict[str, str]  # what each privately knows or believes at the start
    questions: list[Question]


def agent_brief(task: str, description: str = "") -> str:
    return (
        f"You sit in on a group. {description or BRIEFS[task]} Read the dialogue, work out where the members' beliefs "
        "clash, and make one short remark that has them check their reasoning. Do not give the answer away."
    )


def puzzle(task: str, seed: int, number: int) -> Puzzle:
    random = Random(f"{task} {seed} {number}")
    return (_wason if task == "wason" else _weights)(random, random.sample(NAMES, MEMBERS))


def _wason(random: Random, names: list[str]) -> Puzzle:
    """Nobody starts with the right answer, the vowel and the odd number."""
    vowel, consonant, even, odd = cards = [random.choice(kind) for kind in ("AEIU", "BDKMRT", "2468", "3579")]
    hunches = [[vowel, even], [vowel], [vowel, even, odd], [vowel, consonant, even, odd], [even, odd]]
    members = {
        name: f"At first you would turn over {' and '.join(hunch)}."
        for name, hunch in zip(names, random.sample(hunches, MEMBERS), strict=True)
    }
    random.shuffle(cards)
    questions = [
        Question(f"Must the card {card} be turned over?", ("Yes", "No"), "Yes" if card in (vowel, odd) else "No")
        for card in cards
    ]
    return Puzzle("wason", f"Cards: {', '.join(cards)}", members, questions)


def _weights(random: Random, names: list[str]) -> Puzzle:
    """The readings settle every weight, but nobody has seen them all, and everyone has a wrong hunch."""
    readings = [f"{block} balances {' plus '.join(random.choice(ways))}" for block, ways in BALANCES.items()]
    random.shuffle(readings)
    grams = range(10, 61, 10)
    members = {}
    for index, name in enumerate(names):
        block = random.choice(list(BALANCES))
        guess = random.choice([weight for weight in grams if weight != WEIGHTS[block]])
        seen = ", and that ".join(readings[index::MEMBERS])
        members[name] = f"You saw that {seen}. From holding it, you think that {block} weighs {guess} g."
    questions = [
        Question(f"How many grams does {block} weigh?", tuple(map(str, grams)), str(WEIGHTS[block]))
        for block in BALANCES
    ]
    return Puzzle("weights", "", members, questions)
