"""The process in which Math-Verify compares answers: a JSON line of [gold, answer] in, and true or false out.

Math-Verify's own time limits take over SIGALRM, work in the main thread only, and cannot interrupt arithmetic on huge
numbers. Here the system ends the process once a comparison has used its processor time.
"""

import json
import logging
import math
import re
import resource
import signal
import sys
from dataclasses import replace
from typing import Any

import psutil
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

SECONDS = 3.0
MEMORY = 2**30
KEEPING_UNITS = replace(LatexExtractionConfig().normalization_config, units=False)  # or else 3t would equal 3
EXTRACTION = (LatexExtractionConfig(normalization_config=KEEPING_UNITS), ExprExtractionConfig())
HARMLESS = re.compile(r"[\d\s.+*/()-]+(?:[eE][-+]?\d+)?|[a-zA-Z]+")  # SymPy reads its own units' names this way too


def agree(gold: str, answer: str) -> bool:
    wanted = _parsed(gold)
    given = _parsed(answer)
    return verify(wanted, given, float_rounding=_decimals(wanted), timeout_seconds=None)


def _parsed(text: str) -> list[Any]:
    # A boxed answer that cannot be parsed must not be replaced by some number within it.
    mode = "first_match" if text.startswith("\\boxed") else "any_match"
    return parse(text, EXTRACTION, fallback_mode="no_fallback", extraction_mode=mode, parsing_timeout=None)


def _decimals(gold: list[Any]) -> int:
    """The decimal places to compare: six, or enough to keep three digits of a number that would round to 0."""
    try:
        return max(6, 2 - math.floor(math.log10(abs(float(gold[0])))))
    except (ArithmeticError, IndexError, TypeError, ValueError):
        return 6


def _evaluate_only_arithmetic() -> None:
    """SymPy reads a string by running it as Python, so only digits and operators, or a lone word, may get that far."""
    translate = sympy_parser.stringify_expr

    def guarded(text: str, *arguments: Any) -> str:
        if not HARMLESS.fullmatch(text):
            raise ValueError("not arithmetic")
        return translate(text, *arguments)

    sympy_parser.stringify_expr = guarded


def main() -> None:
    replies = sys.stdout
    sys.stdout = sys.stderr
    logging.disable()
    _evaluate_only_arithmetic()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the run finishes its step; we end with our input
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _, ceiling = resource.getrlimit(resource.RLIMIT_AS)
    if ceiling == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY, ceiling))
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        print(json.dumps(bool(agree(*json.loads(line)))), file=replies, flush=True)


if __name__ == "__main__":
    main()
