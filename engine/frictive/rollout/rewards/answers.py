"""Finds a text's final answer and checks it. Math-Verify compares mathematics, and names are compared as text."""

import re
from functools import lru_cache

from frictive.rollout.notation import DELIMITED, normalized, searchable
from frictive.rollout.rewards.verifier import Verifier

BOX = "\\boxed{"
OTHER_BOXES = re.compile(r"\\(?:boxed |fbox ?)\{")
BETWEEN_BOXES = re.compile(r"\}[\s$]{0,8}(?:,|(?:, )?(?:and|or))[\s$]{0,8}\\boxed\{")
STATED = re.compile(r".*\banswer(?: is\b|:|\*\*:)[\s:*]*", re.IGNORECASE | re.DOTALL)
TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it)?|math(?:rm|bf))\{([^{}]*)\}")
WORD = re.compile(r"(?<![\\a-z])(?!(?:sqrt|sin|cos|tan|log|ln|pi)\b)[^\W\d_]{2,}", re.IGNORECASE)
PRODUCT = re.compile(r"\b[a-z]{2}(?= ?[+^]| - )|(?<=\+ )[a-z]{2}\b|(?<=\+)[a-z]{2}\b")  # as in ab + 1, and no word
NAME = re.compile(r"[^\W\d]+|(?=.*[^\W\d]{3})[^\W\d]+(?:[ ,.'’&-]{1,2}\w+){1,3}|\d{4}-\d\d-\d\d|\d\d?:\d\d ?[ap]m")
OPTION = re.compile(r"[$( ]*([A-Z])\**[).:](?!.*\b[A-H]\b)(?![a-z])", re.DOTALL)  # as in "B) 42", with no other option

_verifier = Verifier()


def marked(text: str) -> str | None:
    """The last \\boxed{…}, or else what follows the last ####, unless that is a Markdown heading."""
    text = BETWEEN_BOXES.sub(", ", OTHER_BOXES.sub(r"\\boxed{", text))  # a list of boxes is one answer
    if (start := text.rfind(BOX)) >= 0:
        depth = 0
        inside = text[start + len(BOX) :]
        for index, character in enumerate(inside):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if depth < 0:
                return inside[:index]
    line, _, rest = text.rpartition("####")[2].strip().partition("\n")
    return line if "####" in text and not (rest and _has_words(line)) else None


def agrees(completion: str, solution: str) -> bool | None:
    """Whether the completion's final answer equals the solution's. None if Math-Verify ran out of time."""
    completion, solution = (text.rpartition("<answer>")[2].partition("</answer>")[0] for text in (completion, solution))
    gold = _final(solution)
    given = _final(completion)
    if not _plain(given):
        return False
    if _plain(gold) == _plain(given):
        return True
    if NAME.fullmatch(_plain(gold)):  # as a product of letters, "dog" would equal "god"
        last = given.rpartition("\n")[2] if marked(completion) is None else given
        option = _option(_stated(given) or given)
        return _plain(gold) in map(_plain, [last, _stated(given).partition("\n")[0], option])
    return _equal(_for_parsing(solution), _for_parsing(completion))


def contains(completion: str, solution: str) -> bool:
    """Whether the solution occurs in the completion as whole words.

    A number does not count inside a longer number, a fraction or its own negative.
    """
    before = r"(?<!\w)(?<!\d[.,/])(?:(?<![-−])|(?<=\w[-−]))(?<!\\sqrt\{)(?<!frac\{)(?<!\d\}\{)"
    answer = re.escape((marked(solution) or solution).strip())
    return bool(re.search(rf"{before}{answer}(?!\w|[.,/]\d)", completion, re.IGNORECASE))


@lru_cache(maxsize=1024)  # a group often repeats an answer, and a hard one takes seconds
def _equal(gold: str, given: str) -> bool | None:
    return _verifier.equal(gold, given)


def _final(text: str) -> str:
    """The marked answer, or else a short stated one that ends the text, or else the whole text."""
    if (answer := marked(text)) is not None:
        return answer.strip()
    stated = _stated(text).strip().rstrip("!")  # "The answer is 5!" is no factorial
    return stated if stated and "\n" not in stated and not _has_words(stated) else text.strip()


def _stated(text: str) -> str:
    """What follows the last "answer is" or "answer:"."""
    return text[found.end() :] if (found := STATED.match(text)) else ""


def _option(text: str) -> str:
    """The letter of a multiple-choice option that the text starts with."""
    found = OPTION.match(TEXT_COMMAND.sub(r"\1", text).lstrip("*"))
    return found[1] if found else ""


def _has_words(text: str) -> bool:
    return bool(WORD.search(re.sub(r"\\[a-zA-Z]+(?:\{[a-zA-Z ]+\})?", " ", PRODUCT.sub(" ", text))))


def _plain(text: str) -> str:
    bare = " ".join(TEXT_COMMAND.sub(r"\1", text).casefold().split()).rstrip('*$". ').lstrip('*$" ')
    return bare[1] if re.fullmatch(r"\(\w\)", bare) else bare


def _for_parsing(text: str) -> str:
    """Sentences are left for Math-Verify to search. A bare answer is boxed, so that it is read whole."""
    answer = normalized(_final(text))
    if marked(text) is None and (_has_words(answer) or "\n" in answer):
        return searchable(answer)
    if re.search(DELIMITED, answer):
        return answer
    return BOX + answer.strip("* ").removesuffix(".").removeprefix("$") + "}"
