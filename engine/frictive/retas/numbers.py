"""FinQA's answers: numbers as people write them, and its programs, which are interpreted."""

import math
import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean

UNITS = {"thousand": 1e3, "million": 1e6, "billion": 1e9, "trillion": 1e12}
SHORT_UNITS = {"k": 1e3, "m": 1e6, "mm": 1e6, "mn": 1e6, "b": 1e9, "bn": 1e9}
NUMBER = re.compile(
    r"(?<![\w.#])(?P<open>\$?\s?\(\s?)?(?P<minus>\$?[-−]\s?)?\$?\s?(?P<digits>(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)"
    rf"(?:e(?P<power>[-+]?\d\d?))?\s?(?:(?P<percent>%|per ?cent)|(?P<unit>{'|'.join([*UNITS, *SHORT_UNITS])})s?\b)?"
)
OF_PERCENTAGES = re.compile(r"percent|%|portion|\brat(e|io)\b|growth|return|margin|\broi\b|share of")
ON_PAIRS: dict[str, Callable] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "exp": math.pow,
    "greater": lambda a, b: "yes" if a > b else "no",
}
ON_ROWS: dict[str, Callable] = {"table_sum": math.fsum, "table_average": fmean, "table_max": max, "table_min": min}
STEP = re.compile(rf"\b({'|'.join([*ON_PAIRS, *ON_ROWS])})\(((?:[^()]|\([^()]*\))*)\)")
GOLD_ROUNDING = 5e-6  # FinQA rounds to five places
WIDEST_ROUNDING = 0.15  # of the value: 0 is no rounding of 0.4
LONGEST = 2000  # characters of an answer that are read


@dataclass(frozen=True)
class Number:
    value: float
    rounding: float = 0.0  # half its last digit
    percent: bool = False
    unit: float = 0.0


def agrees(answer: str, gold: str, question: str, report: str, table: list[list[str]]) -> bool:
    text = answer[-LONGEST:].lower()
    given = run(text, table) if STEP.search(text) else None
    if gold in ("yes", "no"):
        return {given} == {gold} if given is not None else set(re.findall(r"\b(?:yes|no)\b", text)) == {gold}
    number = Number(given) if isinstance(given, float) else None if given else _final(STEP.sub("", text))
    if number is None:
        return False
    scales = {1.0}  # from the gold's unit to the answer's
    if number.unit:  # the gold is in whichever unit the report uses
        used = [size for word, size in UNITS.items() if word in f"{question} {report}".lower()]
        scales = {size / number.unit for size in (1.0, *(used or UNITS.values()))}
    elif number.percent:  # the gold is a fraction, or in points
        scales = {1.0, 100.0}
    elif OF_PERCENTAGES.search(question.lower()):
        scales = {1.0, 100.0, 0.01}
    return any(
        abs(number.value - (wanted := float(gold) * scale))
        <= min(number.rounding, WIDEST_ROUNDING * abs(wanted)) + GOLD_ROUNDING * scale + 1e-9 * abs(wanted)
        for scale in scales
    )


def run(program: str, table: list[list[str]]) -> float | str | None:
    """The last step's result, or None if any step is not FinQA's."""
    results: list = []

    def value(argument: str) -> float:
        if (argument := argument.strip()).startswith("#"):
            return float(results[int(argument[1:])])
        if STEP.fullmatch(argument):  # models nest steps, though FinQA does not
            return float(step(*STEP.findall(argument)[0]))
        plain = re.sub(r"const_|[$,\s]", "", argument.replace("const_m", "-")).partition("(")[0]
        return float(plain.rstrip("%")) / (100 if plain.endswith("%") else 1)

    def step(name: str, arguments: str) -> float | str:
        if name in ON_ROWS:
            rows = {row[0].strip().lower(): row[1:] for row in table if row}
            return ON_ROWS[name](list(map(value, rows[arguments.rpartition(",")[0].strip()])))
        return ON_PAIRS[name](*map(value, re.split(r",(?![^()]*\))" + r"\s" * (", " in arguments), arguments)))

    try:
        for name, arguments in STEP.findall(program.lower()):
            results.append(step(name, arguments))
        return results[-1]
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None


def _final(text: str) -> Number | None:
    """The last number after the last `=` or "answer", and a year only if there is no other."""
    tail = next((part for part in reversed(re.split(r"=|≈|answer", text)) if NUMBER.search(part)), "")
    found = list(NUMBER.finditer(tail))
    if not (found := [one for one in found if not re.fullmatch(r"(19|20)\d\d", one[0].strip())] or found):
        return None
    last = found[-1]
    digits, power = last["digits"].replace(",", ""), 10.0 ** int(last["power"] or 0)
    bracketed = last["open"] and len(found) == 1 and tail[last.end() :].lstrip().startswith(")")  # as accountants do
    value = float(digits) * power * (-1 if last["minus"] or bracketed else 1)
    rounding = 0.5 * 10.0 ** -len(digits.partition(".")[2]) * power
    return Number(value, rounding, bool(last["percent"]), (UNITS | SHORT_UNITS).get(last["unit"], 0.0))
