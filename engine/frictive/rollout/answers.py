"""Finding and comparing final answers. Symbolic libraries evaluate what they parse, so model output goes to none."""

import re
from fractions import Fraction

NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:/\d+)?|-?\.\d+"
DECORATION = re.compile(r"\\(?:left|right|[,;! ]|text(?:bf)?|mathrm)|\\?[$%]|\^\{?\\circ\}?|\s")
LONGEST = 200  # characters in an answer


def marked(text: str) -> str | None:
    """The last \\boxed{…}, or else the rest of the line after the last ####."""
    if (start := text.rfind("\\boxed{")) >= 0:
        depth, inside = 0, text[start + 7 :][:LONGEST]
        for index, character in enumerate(inside):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if depth < 0:
                return inside[:index]
    return text.rpartition("####")[2].strip().partition("\n")[0] if "####" in text else None


def agrees(completion: str, solution: str) -> bool:
    """Numbers are compared by value, and anything else as text. An unmarked answer is the last number, or line."""
    gold, given = _normal(marked(solution) or solution), marked(completion)
    if (value := _value(gold)) is None:
        return _normal(given or completion.strip().rpartition("\n")[2]).lower() == gold.lower()
    if given and ("\\" in _normal(given) or "^" in _normal(given) or _value(_normal(given)) is not None):
        return _value(_normal(given)) == value
    numbers = re.findall(rf"(?<![\w)])(?:{NUMBER})", given or "") or re.findall(rf"(?<![\w)])(?:{NUMBER})", completion)
    return bool(numbers) and _value(numbers[-1]) == value


def contains(completion: str, answer: str) -> bool:
    return bool(re.search(rf"(?<!\w)(?<!\d[.,]){re.escape(answer.strip())}(?!\w|[.,]\d)", completion, re.IGNORECASE))


def _normal(text: str) -> str:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", DECORATION.sub("", text[-LONGEST:]))
    return re.sub(r"(?<![\w}])\{([^{}]*)\}|\{(\w|,)\}", r"\1\2", text.replace("\\dfrac", "\\frac")).removesuffix(".")


def _value(text: str) -> Fraction | None:
    if len(text) > LONGEST or not re.fullmatch(NUMBER, text):
        return None
    top, _, bottom = text.replace(",", "").partition("/")
    return Fraction(top) / int(bottom or 1) if int(bottom or 1) else None
