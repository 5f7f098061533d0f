"""Reads the text-to-SQL set Spider (Yu et al., 2018): questions, `tables.json` and `database/NAME/NAME.sqlite`."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from pathlib import Path

import sqlglot
from sqlglot import exp
from sqlglot.optimizer.scope import Scope, traverse_scope

from frictive.data.chat.messages import text
from frictive.data.reading.sources import read_rows
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.papers.retas.cases import Case
from frictive.papers.retas.tasks import sql

COLUMNS = ("db_id", "question", "query")


class Spider:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._numbers = count()

    def case(self, row: Row) -> Case:
        number = next(self._numbers)
        name = text(row, "db_id")
        query = text(row, "query")
        if name not in self._pools:
            raise UserError(f"{row.where}: {self._folder / 'tables.json'} has no database {name!r}.")
        database = str((self._folder / "database" / name / f"{name}.sqlite").resolve())
        sql.check(database)
        try:
            sql.execute(database, query)
            gold_ids = used(query, self._pools[name])
        except (sql.Failed, sqlglot.errors.SqlglotError) as error:
            raise UnusableRow(f"its gold query fails: {error!s:.80}") from None
        group = f"{name}: {' '.join(query.lower().split())}"  # Spider asks most queries in two wordings
        return Case(
            f"{name}-{number}", "spider", group, text(row, "question"), self._pools[name], gold_ids, query, [], database
        )

    @cached_property
    def _pools(self) -> dict[str, dict[str, str]]:
        return {text(row, "db_id"): _pool(row) for row in read_rows(str(self._folder / "tables.json"), ())}


def used(query: str, pool: dict[str, str]) -> list[str]:
    """The tables and columns that a query names. As in SQLite, a quoted name that matches no column is a string."""
    names = set()
    for scope in traverse_scope(sqlglot.parse_one(query, "sqlite")):
        names |= {table for _, table in _tables(scope)}
        for column in scope.find_all(exp.Column):
            owners = (table for alias, table in _visible(scope) if column.table.lower() in ("", alias))
            names.add(next(filter(pool.__contains__, (f"{table}.{column.name.lower()}" for table in owners)), ""))
        for join in scope.find_all(exp.Join):
            names |= {
                f"{table}.{column.name.lower()}"
                for column in join.args.get("using") or ()
                for _, table in _tables(scope)
            }
    return [name for name in pool if name in names]


def _tables(scope: Scope) -> list[tuple[str, str]]:
    """The alias and the name of each table in the scope."""
    return [
        (alias.lower(), source.name.lower()) for alias, source in scope.sources.items() if isinstance(source, exp.Table)
    ]


def _visible(scope: Scope | None) -> Iterator[tuple[str, str]]:
    while scope:
        yield from _tables(scope)
        scope = scope.parent


def _pool(row: Row) -> dict[str, str]:
    """One item for each table, and one for each column."""
    try:
        tables = row.fields["table_names_original"]
        columns = row.fields["column_names_original"]
        full = [f"{tables[table]}.{name}" for table, name in columns]
        links = {source: f", refers to {full[target]}" for source, target in row.fields["foreign_keys"]}
        pool = {}
        for number, table in enumerate(tables):
            pool[table.lower()] = f"table {table}"
            for i in (i for i, (owner, _) in enumerate(columns) if owner == number):
                pool[full[i].lower()] = f"column {full[i]} ({row.fields['column_types'][i]}{links.get(i, '')})"
    except (KeyError, TypeError, IndexError, ValueError) as error:
        raise UserError(f"{row.where}: not in the layout of Spider's tables.json ({error!r}).") from None
    return pool
