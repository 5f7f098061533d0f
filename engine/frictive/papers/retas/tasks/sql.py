"""Runs a model's SQL on a read-only connection, and compares its rows with the gold query's."""

import re
import sqlite3
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice, product
from pathlib import Path

from frictive.errors import UserError

SECONDS = 5.0
MAX_ROWS = 100_000
MAX_BYTES = 2**26
MAX_MEMORY = 2**29
MAX_ORDERS = 50_000  # of columns, that are looked at
LIMITS = {
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
    sqlite3.SQLITE_LIMIT_LENGTH: 2**16,
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 2**15,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 256,
}
ALLOWED = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
DENIED = {"load_extension", "printf", "format"}  # one call of printf can outlast any time limit


class Failed(Exception):
    """The query is wrong, is not allowed, or passes a limit."""


def check(database: str) -> None:
    if not Path(database).is_file():
        raise UserError(f"{database}: no such database. Put it back, or build the cases again from where it now is.")


def _authorize(action: int, _: str | None, name: str | None, *__: str | None) -> int:
    is_denied = action not in ALLOWED or (action == sqlite3.SQLITE_FUNCTION and name in DENIED)
    return sqlite3.SQLITE_DENY if is_denied else sqlite3.SQLITE_OK


def execute(database: str, query: str) -> list[tuple]:
    deadline = time.monotonic() + SECONDS
    rows = []
    size = 0
    try:
        with closing(
            sqlite3.connect(f"{Path(database).resolve().as_uri()}?mode=ro&immutable=1", uri=True)
        ) as connection:
            # Sorting would otherwise spill into files.
            connection.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA hard_heap_limit = {MAX_MEMORY}")
            for limit in LIMITS.items():
                connection.setlimit(*limit)
            connection.text_factory = lambda text: text.decode(errors="replace")
            connection.set_authorizer(_authorize)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 20)
            cursor = connection.execute(query)
            if not cursor.description:
                raise Failed("it is not a query")
            for row in cursor:
                rows.append(row)
                size += len(repr(row))
                if len(rows) > MAX_ROWS or size > MAX_BYTES:
                    raise Failed(f"it gives over {MAX_ROWS:,} rows or {MAX_BYTES // 2**20} MiB")
    except (sqlite3.Error, MemoryError, ValueError) as error:
        raise Failed(str(error) or "it needs too much memory") from None
    if time.monotonic() > deadline:
        raise Failed(f"it takes over {SECONDS:g} seconds")
    return rows


@lru_cache(maxsize=4096)
def compare(database: str, answer: str, gold: str) -> tuple[bool, float]:
    """Whether the two queries give the same rows, and the rows' F1.

    Columns may be in any order, and so may rows that the gold query leaves unsorted or tied.
    """
    try:
        given, wanted = (list(map(_plain, execute(database, query))) for query in (query_in(answer), gold))
    except Failed:
        return False, 0.0
    if not given or not wanted or len(given[0]) != len(wanted[0]):
        return given == wanted, float(given == wanted)
    ranks = _ranks(database, gold, len(wanted))
    best = 0
    for rows in _rearranged(given, wanted):
        if len(rows) == len(wanted) and Counter(zip(ranks, rows, strict=True)) == Counter(
            zip(ranks, wanted, strict=True)
        ):
            return True, 1.0
        best = max(best, (Counter(rows) & Counter(wanted)).total())
    return False, 2 * best / (len(given) + len(wanted))


def query_in(answer: str) -> str:
    """The first SQL statement in the answer, without any code fence or prose around it."""
    fenced = re.search(r"```(?:sql\w*)?(.*?)(?:```|\Z)|`((?:select|with)\s[^`]*)`", answer, re.DOTALL | re.IGNORECASE)
    text = fenced[1] or fenced[2] or "" if fenced else answer
    if start := re.search(r"\bselect\b|\bwith\s+(?:recursive\s+)?\w+\s*(?:\(|as\s*\()", text, re.IGNORECASE):
        text = text[start.start() :][: LIMITS[sqlite3.SQLITE_LIMIT_SQL_LENGTH]]
    ends = (semicolon.end() for semicolon in re.finditer(";", text))
    return text[: next((end for end in ends if sqlite3.complete_statement(text[:end].replace("\0", ""))), None)]


def _plain(row: tuple) -> tuple[str, ...]:
    """The row as text, with floats rounded to ten significant digits."""
    return tuple(f"{value:.10g}" if isinstance(value, float) else repr(value) for value in row)


def _rearranged(given: list[tuple], wanted: list[tuple]) -> Iterator[list[tuple]]:
    """Yields the rows under each order of columns that could match, judging by the values in each column."""
    ours, theirs = (list(map(set, zip(*rows, strict=True))) for rows in (given, wanted))
    candidates = [[index for index, values in enumerate(ours) if values & column] for column in theirs]
    for order in islice(product(*candidates), MAX_ORDERS):
        if len(set(order)) == len(order):
            yield [tuple(row[index] for index in order) for row in given]


def _ranks(database: str, gold: str, count: int) -> list:
    """What each of the gold's rows is sorted by. Rows of one rank may come in any order."""
    import sqlglot

    query = sqlglot.parse_one(gold, "sqlite")
    if not (order := query.args.get("order")):
        return [0] * count
    with suppress(Failed):
        if isinstance(query, sqlglot.exp.Select) and not any(key.this.is_number for key in order.expressions):
            keyed = execute(database, query.select(*(key.this for key in order.expressions)).sql("sqlite"))
            if len(keyed) == count:
                return [row[-len(order.expressions) :] for row in keyed]
    return list(range(count))
