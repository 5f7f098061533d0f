"""The file formats: JSON Lines, JSON, CSV, TSV, Parquet and Arrow."""

import gzip
import json
import re
import reprlib
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, TextIO

from frictive.data.reading.tables import MAX_ROW_SIZE, TOO_LARGE, read_table
from frictive.data.row import Row
from frictive.errors import UserError

MAX_ARRAY_SIZE = 500_000_000  # characters of a JSON array, which is parsed whole
EXTENSION = re.compile(r"\.(?:(jsonl|ndjson|json|csv|tsv)(\.gz)?|(parquet|arrow))$", re.IGNORECASE)
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_STRUCTURE = {"role", "content", "from", "function", "parameters"}  # keys of a message or a tool
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]\s*:""")


def read_file(path: Path, columns: Collection[str], kind: str = "") -> Iterator[Row]:
    """The rows, with their columns as the file spells them.

    `kind` stands in for the extension. "text" gives {"line": …}, and "object" is JSON that may be one object.
    """
    file = str(path)
    extension = EXTENSION.search(path.name.lower())
    if not (kind := kind or (extension[1] or extension[3] if extension else "")):
        raise UserError(
            f"{file}: unknown extension. Use .jsonl, .json, .csv or .tsv, gzipped or not, .parquet or .arrow."
        )
    if kind in ("parquet", "arrow"):
        from frictive.data.reading.arrow import read_columnar

        yield from read_columnar(file, kind)
        return
    # surrogateescape puts off a decoding error until _check_text, which knows the line.
    opener: Any = gzip.open if extension and extension[2] else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            if kind == "text":
                yield from (Row(f"{file}, line {n}", {"line": line}) for n, line in enumerate(_lines(file, stream), 1))
            elif kind in ("csv", "tsv"):
                for where, cells in read_table(file, _lines(file, stream), columns, "," if kind == "csv" else "\t"):
                    yield Row(where, {name: _cell(f"{where}, column {name!r}", cell) for name, cell in cells.items()})
            else:
                start = stream.read(4096).lstrip()
                is_whole = start.startswith("[") or (kind == "object" and re.match(r"\{ *\n", start))
                stream.seek(0)
                yield from _read_array(file, stream) if is_whole else _read_json_lines(file, stream)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{file}: the gzip file is damaged or cut short ({error}).") from error
    except OSError as error:
        raise UserError(f"{file}: cannot be read ({error.strerror or error}).") from error


def _lines(file: str, stream: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_SIZE + 1), ""), 1):
        _check_text(file, number, line)
        if len(line) > MAX_ROW_SIZE:
            raise UserError(f"{file}, line {number}: {TOO_LARGE}.")
        yield line


def _check_text(file: str, line: int, text: str) -> None:
    bad = text.find("\0")
    cause = "there is a NUL character, as in UTF-16. Remove it, or save the file as UTF-8."
    try:
        text.encode()
    except UnicodeEncodeError as error:
        bad = error.start
        cause = "this is not UTF-8 text. Save the file as UTF-8."
    if bad >= 0:
        line += text.count("\n", 0, bad)
        raise UserError(f"{file}, line {line}: {cause}")


def _read_json_lines(file: str, stream: TextIO) -> Iterator[Row]:
    for number, line in enumerate(_lines(file, stream), 1):
        if line.isspace():
            continue
        where = f"{file}, line {number}"
        try:
            value = _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            raise UserError(
                f"{where}: {_json_fault(error)}. Write one object a line, or one array of objects."
            ) from error
        if _SURROGATE_ESCAPE.search(line):
            _check_value(where, value)
        yield _row(where, value)


def _read_array(file: str, stream: TextIO) -> Iterator[Row]:
    text = stream.read(MAX_ARRAY_SIZE + 1)
    if len(text) > MAX_ARRAY_SIZE:
        raise UserError(f"{file}: a JSON array may hold {MAX_ARRAY_SIZE:,} characters. Save it as JSON Lines.")
    _check_text(file, 1, text)
    try:
        values = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        where = f"{file}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else file
        raise UserError(f"{where}: {_json_fault(error)}. Write one object a line, or one array of objects.") from error
    for number, value in enumerate(values if isinstance(values, list) else [values], 1):
        where = f"{file}, row {number}"
        _check_value(where, value)
        yield _row(where, value)


def _cell(where: str, text: str) -> Any:
    """The text, or the JSON array of messages or tools that it holds."""
    if not text.lstrip().startswith("["):
        return text
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        if _MESSAGES.match(text):  # pandas writes Python's repr, and a model must not be trained on that
            raise UserError(f"{where}: the messages are {_json_fault(error)}. Write them with json.dumps.") from error
        return text
    if not value or not all(isinstance(item, dict) and item.keys() & _STRUCTURE for item in value):
        return text
    _check_value(where, value)
    return value


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} appears twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=unique_keys)


def _json_fault(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return (
            f"not valid JSON ({error.msg.removesuffix(' at')} at {error.doc[error.pos :][:30].strip() or 'the end'!r})"
        )
    return f"not valid JSON ({'nested too deeply' if isinstance(error, RecursionError) else error})"


def _check_value(where: str, value: Any) -> None:
    try:
        text = json.dumps(value, ensure_ascii=False)
        text.encode()
    except UnicodeEncodeError as error:
        escape = ascii(error.object[error.start]).strip("'")
        raise UserError(f"{where}: {escape} is half of a surrogate pair, as in a cut emoji. Remove it.") from error
    except RecursionError as error:
        raise UserError(f"{where}: {_json_fault(error)}.") from error
    if len(text) > MAX_ROW_SIZE:
        raise UserError(f"{where}: {TOO_LARGE}.")


def _row(where: str, value: Any) -> Row:
    if not isinstance(value, dict):
        raise UserError(f"{where}: a row must be a JSON object, and this is {reprlib.repr(value)}.")
    return Row(where, value)
