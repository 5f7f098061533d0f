"""Reads rows from the sources that `--data` names: files, folders, saved data sets, Hub ids and Python objects."""

import json
import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import chain, islice
from numbers import Real
from pathlib import Path
from typing import Any

from frictive.data.reading.files import EXTENSION, read_file
from frictive.data.reading.folders import pick_split, split_files
from frictive.data.reading.tables import MAX_ROW_SIZE, TOO_LARGE, column_name, column_names
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.options import InMemory, Sources, each_source, nearest
from frictive.servers.addresses import without_login

SourceReader = Callable[[Collection[str]], Iterable[Row]]  # given the names by which a table's header is found
# Each form of row starts from one of these. Where rows of several forms share a table, the others are null.
_ALTERNATIVES = ("prompt", "messages", "conversations", "instruction", "text")


def as_sources(setting: str, value: Any) -> Sources:
    """From what a Python caller may pass: a path, a Hub id, a data set, a list of rows, or a list of any of those.

    A pair of a source and a number gives the source that weight.
    """
    if isinstance(value, list | tuple) and value and not isinstance(value[0], Mapping) and not _is_weighted(value):
        return tuple(_as_source(f"{setting}[{index}]", source) for index, source in enumerate(value))
    return _as_source(setting, value)


def _is_weighted(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and isinstance(value[1], Real)


def _as_source(setting: str, value: Any) -> str:
    if _is_weighted(value):
        source = _as_source(setting, value[0])
        weighted = f"{source}={float(value[1])}"
        return InMemory.named(weighted, source.value) if isinstance(source, InMemory) else weighted
    if isinstance(value, str | os.PathLike) and value:
        return os.fspath(value)
    datasets = sys.modules.get("datasets")  # whoever holds one of its objects has imported it
    if isinstance(value, list | tuple) or (datasets and isinstance(value, datasets.Dataset | datasets.DatasetDict)):
        return InMemory.named(f"<{setting} in memory>", value)
    found = "an empty value" if isinstance(value, str) else type(value).__name__
    raise UserError(f"{setting} takes a path, a Hub id, a datasets.Dataset or a list of dictionaries, not {found}.")


def read_rows(
    sources: Sources, columns: Collection[str], renames: Mapping[str, str] = {}, split: str = "train"
) -> Iterator[Row]:
    """The rows of one source or of several in turn, read as they are asked for.

    `columns` are the names by which a table's header is found, `renames` maps our names to the user's, and `split`
    applies unless a source names its own.
    """
    return map(restored, read_stored_rows(sources, columns, renames, split))


def read_stored_rows(
    sources: Sources, columns: Collection[str], renames: Mapping[str, str], split: str
) -> Iterator[Row]:
    """As `read_rows`, but not yet `restored`. A run's identity is a hash of these."""
    readers = [partial(_read_source, source, default=split) for source in each_source(sources)]
    return under_our_names(readers, columns, renames)


def row_content(row: Row) -> bytes:
    """What a stored row adds to the digest of its data."""
    return json.dumps(row.fields, sort_keys=True, default=str).encode()


def restored(row: Row) -> Row:
    """The row as JSON Lines would give it, without the nulls with which a table of one shape fills its gaps."""
    fields = dict(row.fields)
    if row.arrow_types:
        from frictive.data.reading.arrow import as_json

        fields |= {name: as_json(fields[name], kind) for name, kind in row.arrow_types.items()}
    if any(fields.get(name) is not None for name in _ALTERNATIVES):
        fields = {name: value for name, value in fields.items() if value is not None or name not in _ALTERNATIVES}
    return Row(row.where, fields, source=row.source)


def under_our_names(
    readers: Sequence[SourceReader], columns: Collection[str], renames: Mapping[str, str]
) -> Iterator[Row]:
    """The rows of each reader in turn. One of several may lack a renamed column, as it may be of another form."""
    renames = {column_name(ours): column_name(theirs) for ours, theirs in renames.items()}
    if unknown := sorted(renames.keys() - set(columns)):
        advice = nearest(unknown[0], columns)
        raise UserError(f"--columns takes OURS=YOURS, and {unknown[0]!r} is not a column that is read.{advice}")
    sources = [read({*columns, *renames.values()}) for read in readers]  # so that a mistyped name is found at once
    found: set[str] = set()
    for number, rows in enumerate(sources, 1):
        applied: dict[str, str] = {}
        for row in _normalized(rows):
            applied |= {ours: theirs for ours, theirs in renames.items() if theirs in row.fields}
            found.update(applied.values())
            if number == len(sources) and (missing := [name for name in renames.values() if name not in found]):
                raise UserError(
                    f"{row.where}: there is no column {missing[0]!r}. The columns are: {', '.join(row.fields)}."
                )
            renamed = _renamed(row, {ours: renames[ours] for ours in renames if ours in applied}) if applied else row
            yield replace(renamed, source=number - 1)


def _normalized(rows: Iterable[Row]) -> Iterator[Row]:
    names: dict[str, str] = {}
    for row in rows:
        if list(row.fields) != list(names):
            names = dict(zip(row.fields, column_names(row.where, list(row.fields)), strict=True))
        fields = dict(zip(names.values(), row.fields.values(), strict=True))
        yield Row(row.where, fields, {names[name]: kind for name, kind in row.arrow_types.items()})


def _renamed(row: Row, renames: Mapping[str, str]) -> Row:
    origins = {name: name for name in row.fields if name not in renames.values()} | dict(renames)
    return Row(
        row.where,
        {name: row.fields.get(origin) for name, origin in origins.items()},
        {name: row.arrow_types[origin] for name, origin in origins.items() if origin in row.arrow_types},
    )


def _read_source(source: str, columns: Collection[str], default: str) -> Iterator[Row]:
    if isinstance(source, InMemory):
        return _filled(source, _read_in_memory(str(source), source.value, default))
    try:
        # A colon inside brackets belongs to a slice.
        name, *options = [source] if Path(source).exists() else re.split(r":(?![^\[]*\])", source)
        path = Path(name).expanduser()
        if name and path.is_dir() and len(options) <= 1:
            return _read_folder(path, columns, "".join(options), default)
        if name and path.exists():
            if options:
                raise UserError(f"{source}: a file takes no split, and a folder takes only one, as in FOLDER:test.")
            return _filled(name, read_file(path, columns))
        is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not EXTENSION.search(name) and not path.parent.exists()
    except (OSError, RuntimeError) as error:  # RuntimeError: an unknown ~user
        raise UserError(f"{source}: cannot be read ({error}).") from error
    if not is_hub_id or len(options) > 2:
        raise UserError(f"{without_login(source)}: no such file or folder.")
    return _filled(source, _read_hub(name, options, default))


def _filled(name: str, rows: Iterable[Row]) -> Iterator[Row]:
    """Skips rows in which every value is null. It is an error if no row is left."""
    is_empty = True
    for row in rows:
        if any(value is not None for value in row.fields.values()):
            is_empty = False
            yield row
    if is_empty:
        raise UserError(f"{name}: there are no rows in it.")


def _read_folder(folder: Path, columns: Collection[str], option: str, default: str) -> Iterator[Row]:
    parsed = re.fullmatch(r"([\w.]*)(?:\[(\d{0,18}):(\d{0,18})\])?", option)
    if not parsed:
        raise UserError(f"{folder}:{option}: a folder's split is written as train, train[:100] or train[100:200].")
    named, start, stop = parsed.groups()
    paths = split_files(folder, named, default)
    parts = (_filled(str(path), _read_saved(path) if path.is_dir() else read_file(path, columns)) for path in paths)
    rows = islice(chain.from_iterable(parts), int(start or 0), int(stop) if stop else None)
    return _filled(f"{folder}:{option}", rows) if start or stop else rows


def _read_in_memory(name: str, rows: Any, split: str) -> Iterator[Row]:
    if isinstance(rows, Mapping):  # a DatasetDict
        rows = rows[pick_split(name, rows, "", split)]
    if isinstance(rows, list | tuple) or rows.format["type"] == "custom":  # a transform gives plain dictionaries
        return (_json_row(f"{name}, row {number}", record) for number, record in enumerate(rows, 1))
    return _read_dataset(name, rows)


def _json_row(where: str, record: Any) -> Row:
    """A copy of the record, as if it had been written to JSON and read back."""
    if not isinstance(record, Mapping):
        raise UserError(f"{where}: a row is a dictionary, not {type(record).__name__}.")
    try:
        line = json.dumps(dict(record), default=_json_value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{where}: {error}.") from None
    if len(line) > MAX_ROW_SIZE:
        raise UserError(f"{where}: {TOO_LARGE}.")
    return Row(where, json.loads(line))


def _json_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's and torch's
        return value.tolist()
    if isinstance(value, date | Path):
        return str(value)
    raise TypeError(f"a row holds text, numbers, lists and dictionaries, not {type(value).__name__}")


def _read_saved(path: Path) -> Iterator[Row]:
    from datasets import load_from_disk

    try:
        dataset = load_from_disk(str(path))
    except Exception as error:  # `datasets` has no common base for its errors
        raise UserError(f"{path}: cannot be read as a saved data set ({error}).") from error
    return _read_dataset(str(path), dataset)


def _read_hub(name: str, options: list[str], default: str) -> Iterator[Row]:
    from datasets import load_dataset

    config, split = ["", "", *options][-2:]
    try:
        dataset = load_dataset(name, config or None, split=split or None)
    except Exception as error:
        raise UserError(f"{name}: no such file or folder, and loading it from the Hub failed: {error}") from error
    if not split:
        split = pick_split(f"{name}:{config}" if config else name, dataset, "", default)
        dataset = dataset[split]
    return _read_dataset(f"{name}:{split}", dataset)


def _read_dataset(name: str, dataset: Any) -> Iterator[Row]:
    from frictive.data.reading.arrow import types_to_restore

    types = types_to_restore(dataset.data.schema)
    try:
        for number, record in enumerate(dataset.with_format(None), 1):
            if len(str(record)) > MAX_ROW_SIZE:
                raise UserError(f"{name}, row {number}: {TOO_LARGE}.")
            yield Row(f"{name}, row {number}", record, types)
    except (OSError, ValueError, ImportError) as error:  # ImportError: a column of images or sound
        raise UserError(f"{name}: cannot be read ({error}).") from error
