"""FinQA's programs, flat or nested, and plain arithmetic. They are interpreted, and never run as code."""

import ast
import math
import operator
import re
from collections.abc import Callable
from itertools import accumulate, pairwise
from statistics import fmean

ON_NUMBERS: dict[str, Callable] = {
    "add": lambda *terms: math.fsum(terms),
    "subtract": operator.sub,
    "multiply": lambda *factors: math.prod(factors),
    "divide": operator.truediv,
    "exp": math.pow,
    "greater": lambda a, b: "yes" if a > b else "no",
}
ON_ROWS: dict[str, Callable] = {"table_sum": math.fsum, "table_average": fmean, "table_max": max, "table_min": min}
OPERATORS = {ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide"}
STEP = re.compile(rf"\b({'|'.join([*ON_NUMBERS, *ON_ROWS])})\(")
_WRONG = (ArithmeticError, LookupError, RecursionError, SyntaxError, TypeError, ValueError)


def run(program: str, table: list[list[str]]) -> float | str | None:
    """The last step's result, or None if any step is not FinQA's."""
    rows = {row[0].strip().lower(): row[1:] for row in table if row}
    results: list = []

    def value(argument: str) -> float:
        argument = argument.strip()
        if nested := STEP.match(argument):
            return float(step(nested[1], _inside(argument, nested.end())))
        return float(results[int(argument[1:])]) if argument.startswith("#") else _number(argument)

    def step(name: str, arguments: str) -> float | str:
        if name in ON_ROWS:
            return ON_ROWS[name](list(map(_number, rows[arguments.rpartition(",")[0].strip()])))
        return ON_NUMBERS[name](*map(value, _split(arguments)))

    try:
        program = program.lower()
        end = 0
        while found := STEP.search(program, end):
            arguments = _inside(program, found.end())
            results.append(step(found[1], arguments))
            end = found.end() + len(arguments)
        return results[-1]
    except _WRONG:
        return None


def arithmetic(text: str) -> float | None:
    """The value of an expression such as (303 - 189) / 189, or None if the text is anything else."""

    def value(node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as number):
                return float(number)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, sign, right):
                return ON_NUMBERS[OPERATORS[type(sign)]](value(left), value(right))
        raise ValueError

    plain = re.sub(r"\$|,(?=\d{3})", "", text).replace("×", "*").strip().removesuffix(".")
    try:
        tree = ast.parse(plain, mode="eval").body if re.fullmatch(r"[\d\s.+*/()-]+", plain) else None
        return value(tree) if isinstance(tree, ast.BinOp) else None
    except (*_WRONG, MemoryError):  # the parser's way of refusing deep brackets
        return None


def _depths(text: str) -> list[int]:
    """The depth of brackets after each character."""
    return list(accumulate((character == "(") - (character == ")") for character in text))


def _inside(text: str, start: int) -> str:
    """From `start` to the bracket that closes the one before it."""
    return text[start : start + _depths(text[start:]).index(-1)]


def _split(arguments: str) -> list[str]:
    """Splits at the commas outside brackets. If some have a space after them, the others separate thousands."""
    commas = [i for i, depth in enumerate(_depths(arguments)) if not depth and arguments[i] == ","]
    commas = [i for i in commas if arguments[i + 1 : i + 2] == " "] or commas
    return [arguments[start + 1 : end] for start, end in pairwise([-1, *commas, len(arguments)])]


def _number(text: str) -> float:
    """An argument or a cell, such as const_m1, $ 1,200, 25% or -300 ( 300 )."""
    plain = re.sub(r"const_|[$,\s]|(?:thousand|[mb]illion)s?", "", text.replace("const_m", "-")).partition("(")[0]
    return float(plain.removesuffix("%")) / (100 if plain.endswith("%") else 1)
