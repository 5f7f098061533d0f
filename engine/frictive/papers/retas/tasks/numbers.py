"""Checks a free-text answer against FinQA's gold answer, allowing for rounding, units and percentages."""

import re
from dataclasses import dataclass

from frictive.papers.retas.tasks import programs
from frictive.rollout.rewards.answers import marked

UNITS = {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
SHORT_UNITS = {"k": 1e3, "m": 1e6, "mm": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9}
NUMBER = re.compile(
    r"(?<![\w.#])(?P<minus>\$?-\s?)?\$?\s?(?P<digits>(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
    rf"(?:e(?P<power>[-+]?\d\d?))?\s?(?:(?P<percent>%|per ?cent)|(?P<unit>{'|'.join([*UNITS, *SHORT_UNITS])})s?\b)?"
)
DATE = re.compile(
    r"\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:\.|uary|ruary|ch|il|[ey]|ust|t?ember|ober)? \d\d?\b"
)
LATEX_FRACTION = re.compile(r"\\[dt]?frac(\d|\{[\d.,]+\})(\d|\{[\d.,]+\})")
FRACTION = re.compile(r"(?<![\w.,/])(?:(\d{1,3}) )?(\d[\d,]*(?:\.\d+)?) ?/ ?(\d[\d,]*(?:\.\d+)?)(?![\d/])")
OPERATOR_BEFORE = re.compile(r"(?:[\d)] ?[+*×/^]|\d - |√) ?$")
OPERATOR_AFTER = re.compile(r" ?(?:[+*×/^] ?\d|sqrt|√|pi\b)")
FALL = re.compile(r"decreas|declin|reduc|\b(?:drop|dropped|fell|fall|down|lower|loss)\b")
GOLD_ROUNDING = 5e-6  # FinQA rounds to five places
ONE_DIGIT_ROUNDING = 0.02  # of the value, or "1" would be right for any ratio near it
LONGEST = 2000  # characters of an answer that are read


@dataclass(frozen=True)
class Number:
    value: float
    rounding: float = 0.0  # half its last digit
    percent: bool = False
    unit: float = 0.0


def agrees(answer: str, gold: str, question: str, unit: float, table: list[list[str]]) -> bool:
    """`gold` is yes, no, a number in `unit`s, or a percentage in points, such as 3.8%."""
    text = LATEX_FRACTION.sub(r" \1/\2", (marked(answer) or answer)[-LONGEST:].lower())
    text = re.sub(r"\\text|\\|\*\*|[{}`]", "", text)
    text = re.sub("[−–—]", "-", text)
    question = question.lower()
    result = programs.run(text, table) if programs.STEP.search(text) else None
    if gold in ("yes", "no"):
        words = re.findall(r"\b(?:yes|no)\b", text)
        return (result or "".join(words[:1] if re.match(r"\W*(?:yes|no)[,.!]", text) else set(words))) == gold
    number = Number(result) if isinstance(result, float) else None if result else _final(text)
    if number is None:
        return False
    # A fall of 5 is a change of -5. An answer of -5 cannot become 5 by calling itself a fall.
    signs = (1, -1) if FALL.search(question) or (FALL.search(text) and number.value > 0) else (1,)
    return any(
        abs(sign * number.value - scale * (wanted := float(gold.removesuffix("%"))))
        <= number.rounding + scale * (GOLD_ROUNDING + 1e-9 * abs(wanted))
        for scale in _scales(number, gold.endswith("%"), question, unit)
        for sign in signs
    )


def unit_of(*texts: str) -> float:
    """The first unit, such as a million, that these texts name. 1 if they name none."""
    return next((UNITS[word] for text in texts for word in re.findall("|".join(UNITS), text.lower())), 1.0)


def _scales(number: Number, in_points: bool, question: str, unit: float) -> list[float]:
    """The factors by which the gold answer may be multiplied to be in this number's unit."""
    if in_points:
        return [] if number.unit else [1.0] if number.percent else [1.0, 0.01]
    if number.percent:
        return [100.0]
    if number.unit:  # a report also gives some amounts in full
        return [unit / number.unit, 1 / number.unit]
    return [1.0, 100.0] if re.search("percent|%", question) else [1.0, unit]


def _as_decimal(fraction: re.Match[str]) -> str:
    whole, top, bottom = (float((part or "0").replace(",", "")) for part in fraction.groups())
    return f"{whole + top / bottom:.10f}" if bottom else ""


def _final(text: str) -> Number | None:
    """The text's final number, from after the last `=` or "answer": the one that it opens with, or else its last.

    Years and numbers in brackets count only if there is no other.
    """
    tail = next((part for part in reversed(re.split(r"=|≈|answer(?: is)?:?", text)) if NUMBER.search(part)), "").strip()
    if (value := programs.arithmetic(tail)) is not None:
        return Number(value)
    if programs.STEP.search(tail):  # a program that does not run
        return None
    tail = DATE.sub("", tail)
    outside_brackets = re.sub(r"\([^()]*\)", "", tail)
    if NUMBER.search(outside_brackets):
        tail = outside_brackets
    tail = FRACTION.sub(_as_decimal, tail)
    found = list(NUMBER.finditer(tail))
    without_years = [match for match in found if not re.fullmatch(r"(19|20)\d\d", match[0].strip())]
    found = without_years or found
    if not found:
        return None
    pick = found[0] if found[0].start() == 0 else found[-1]
    if OPERATOR_BEFORE.search(tail, 0, pick.start("digits")) or OPERATOR_AFTER.match(tail, pick.end("digits")):
        return None  # only a part of an expression
    digits = pick["digits"].replace(",", "")
    power = 10.0 ** int(pick["power"] or 0)
    is_negative = pick["minus"] or (len(found) == 1 and "(" in tail[: pick.start()][-2:])  # as accountants write it
    size = float(digits) * power
    rounding = 0.5 * 10.0 ** -len(digits.partition(".")[2]) * power
    if len(digits.replace(".", "").lstrip("0")) < 2 and not pick["percent"]:
        rounding = min(rounding, ONE_DIGIT_ROUNDING * size)
    unit = (UNITS | SHORT_UNITS).get(pick["unit"], 0.0)
    return Number(-size if is_negative else size, rounding, bool(pick["percent"]), unit)
