"""Running a model's SQL where it can only read, and comparing its rows with the gold query's."""

import re
import sqlite3
import time
from collections import Counter
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from frictive.errors import UserError

SECONDS, MAX_ROWS, MAX_BYTES = 5.0, 100_000, 2**26
LIMITS = {
    sqlite3.SQLITE_LIMIT_ATTACHED: 0,
    sqlite3.SQLITE_LIMIT_LENGTH: 2**17,
    sqlite3.SQLITE_LIMIT_SQL_LENGTH: 2**15,
    sqlite3.SQLITE_LIMIT_LIKE_PATTERN_LENGTH: 256,
}
ALLOWED = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}


class Failed(Exception):
    """The query is wrong, is not allowed, or passes a limit."""


def check(database: str) -> None:
    if not Path(database).is_file():
        raise UserError(f"{database}: no such database. Put it back, or build the cases again from where it now is.")


def execute(database: str, query: str) -> list[tuple]:
    deadline, rows, size = time.monotonic() + SECONDS, [], 0
    try:
        with closing(
            sqlite3.connect(f"{Path(database).resolve().as_uri()}?mode=ro&immutable=1", uri=True)
        ) as connection:
            # Sorting would otherwise spill into files.
            connection.executescript(f"PRAGMA temp_store = MEMORY; PRAGMA hard_heap_limit = {8 * MAX_BYTES}")
            for limit in LIMITS.items():
                connection.setlimit(*limit)
            connection.text_factory = lambda text: text.decode(errors="replace")
            connection.set_authorizer(
                lambda action, *_: sqlite3.SQLITE_OK if action in ALLOWED else sqlite3.SQLITE_DENY
            )
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 100)
            cursor = connection.execute(query)
            if not cursor.description:
                raise Failed("it is no query")
            for row in cursor:
                rows.append(row)
                size += len(repr(row))
                if len(rows) > MAX_ROWS or size > MAX_BYTES:
                    raise Failed(f"it gives over {MAX_ROWS:,} rows or {MAX_BYTES // 2**20} MiB")
    except (sqlite3.Error, MemoryError, ValueError) as error:
        raise Failed(str(error) or "it needs too much memory") from None
    return rows


@lru_cache(maxsize=4096)
def compare(database: str, answer: str, gold: str) -> tuple[bool, float]:
    """Whether the rows are the same, and their F1. Columns may be in any order, and rows unless the gold sorts."""
    import sqlglot

    try:
        given, wanted = (_canonical(execute(database, query)) for query in (query_in(answer), gold))
    except Failed:
        return False, 0.0
    shared = (Counter(given) & Counter(wanted)).total()
    if given != wanted and sqlglot.parse_one(gold, "sqlite").args.get("order"):
        return False, 2 * shared / (len(given) + len(wanted))
    return shared == len(given) == len(wanted), 2 * shared / (len(given) + len(wanted)) if given or wanted else 1.0


def query_in(answer: str) -> str:
    fenced = re.search(r"```(?:sql\w*)?(.*?)(?:```|\Z)", answer, re.DOTALL | re.IGNORECASE)
    return (fenced[1] if fenced else answer).strip()


def _canonical(rows: list[tuple]) -> list[tuple]:
    """Numbers to ten digits, and the columns in the order of their contents."""
    columns = [
        [f"{value:.10g}" if isinstance(value, float) else repr(value) for value in column]
        for column in zip(*rows, strict=True)
    ]
    return list(zip(*sorted(columns, key=sorted), strict=True))
