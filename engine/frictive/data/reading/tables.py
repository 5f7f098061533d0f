"""CSV and TSV as spreadsheets save them: the header and the separator are found by the column names."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice

from frictive.errors import UserError

MAX_ROW_SIZE = 4_000_000  # characters; a million tokens or so, which no training step holds
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_SIZE:,} characters"
HEADER_LINES = 50
QUOTING = 'Put quotes around a cell that holds a separator, a line break or a quote, and write its own quotes as "".'


def column_name(name: str) -> str:
    return re.sub(r"[\s-]", "_", name.strip().lower())


def column_names(where: str, names: Sequence[str]) -> list[str]:
    """The names in lower case with underscores. It is an error if two are then the same."""
    seen: dict[str, None] = {}
    for name in map(column_name, names):
        if name in seen:
            raise UserError(f"{where}: the column {name!r} appears twice. Rename or remove one.")
        seen[name] = None
    return list(seen)


def read_table(
    file: str, lines: Iterator[str], columns: Collection[str], usual: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's location and its cells by column. `usual` is the separator that the extension suggests."""
    head = list(islice(lines, HEADER_LINES))
    if not "".join(head).strip():
        return
    start, separator = _find_header(file, head, columns, usual)
    rows = _split(file, chain(head[start:], lines), separator, start, _is_spaced(head[start:], separator))
    where, header = next(rows)
    while not header[-1].strip():
        header.pop()
    names = column_names(where, [name.strip() or f"column_{i}" for i, name in enumerate(header, 1)])
    unnamed = [name for name, cell in zip(names, header, strict=True) if not cell.strip()]
    for where, cells in rows:
        if len(cells) < len(names) or "".join(cells[len(names) :]).strip():
            raise UserError(f"{where}: the header has {len(names)} columns and this row has {len(cells)}. {QUOTING}")
        if cells[: len(names)] == header:
            raise UserError(f"{where}: the header is repeated. Remove this line.")
        yield where, {name: cell for name, cell in zip(names, cells, strict=False) if cell or name not in unnamed}


def _find_header(file: str, head: list[str], columns: Collection[str], usual: str) -> tuple[int, str]:
    """The index and separator of the first line that names two known columns or, failing that, one."""

    def cells(start: int, separator: str) -> list[str]:
        return [column_name(cell) for cell in next(csv.reader(head[start:], delimiter=separator)) if cell.strip()]

    def known(start: int, separator: str) -> int:
        return len(set(cells(start, separator)).intersection(columns))

    # The limit is global and only 128 KiB by default. _split enforces ours.
    csv.field_size_limit(max(csv.field_size_limit(), HEADER_LINES * MAX_ROW_SIZE))
    declared = re.match(r'"?sep=([^"\n])', head[0], re.IGNORECASE)
    separators = declared[1] if declared else usual + ",;\t|"
    candidates = [(i, max(separators, key=lambda s: known(i, s))) for i in range(len(head))]
    start, separator = max(candidates, key=lambda candidate: min(known(*candidate), 2))
    if not known(start, separator):
        raise UserError(
            f"{file}, line 1: no header names any of the columns {', '.join(sorted(columns))}. The file starts with "
            f"{''.join(head).strip().splitlines()[0][:200]!r}. Add a header, or name your columns with --columns."
        )
    for i in range(start):
        if len(cells(i, separator)) >= max(len(cells(start, separator)), 2):
            raise UserError(
                f"{file}, line {i + 1}: this could be a title or a row, as it fills every column but stands above "
                f"the header on line {start + 1}. Remove it, or move the header to the top."
            )
    return start, separator


def _is_spaced(lines: list[str], separator: str) -> bool:
    """Whether the table is typed as `a, b, c`. Anywhere else a leading space is part of a reply."""
    rows = [[cell for cell in cells[1:] if cell.strip()] for cells in csv.reader(lines, delimiter=separator)]
    header, first, *_ = [*filter(None, rows), [""], [""]]
    return all(cell.startswith(" ") for cell in [*header, first[0]])


def _split(
    file: str, lines: Iterator[str], separator: str, skipped: int, is_spaced: bool
) -> Iterator[tuple[str, list[str]]]:
    """The rows that are not empty, each with the line on which it starts."""
    where = f"{file}, line {skipped + 1}"
    size = 0

    def measured() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > MAX_ROW_SIZE:
                raise UserError(f"{where}: {TOO_LARGE}, or a quote in it is never closed.")
            yield line

    reader = csv.reader(measured(), delimiter=separator, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield where, cells
            where = f"{file}, line {skipped + reader.line_num + 1}"
            size = 0
    except csv.Error as error:
        raise UserError(f"{where}: a quote is never closed, or text follows the closing quote. {QUOTING}") from error
