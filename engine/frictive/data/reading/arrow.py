"""Reads Parquet and Arrow, and removes the nulls that they add to give all rows of a column one type."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from frictive.data.reading.tables import MAX_ROW_SIZE, TOO_LARGE, column_names
from frictive.data.row import Row
from frictive.errors import UserError

BATCH_SIZE = 128


def read_columnar(file: str, kind: str) -> Iterator[Row]:
    """`kind` is "parquet" or "arrow"."""
    try:
        if kind == "parquet":
            # Without these two options pyarrow reads a whole row group, which may be the whole file.
            with pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
                yield from _rows(file, parquet.schema_arrow, parquet.iter_batches(BATCH_SIZE, use_threads=False))
        else:
            with pa.memory_map(file) as mapped:
                open_table = pa.ipc.open_file if mapped.read_at(6, 0) == b"ARROW1" else pa.ipc.open_stream
                mapped.seek(0)
                table = open_table(mapped).read_all()
                yield from _rows(file, table.schema, table.to_batches(BATCH_SIZE))
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise UserError(f"{file}: cannot be read as {kind.title()} ({' '.join(str(error).split())}).") from error


def _rows(file: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[Row]:
    column_names(file, schema.names)
    types = types_to_restore(schema)
    number = 0
    decode = dict
    if "arrow.json" in str(schema):  # how `datasets` stores messages whose keys vary
        from datasets import Features

        decode = Features.from_arrow_schema(schema).decode_example
    for batch in batches:
        is_large = batch.nbytes > MAX_ROW_SIZE
        for value in batch.to_pylist():
            number += 1
            if is_large and len(str(value)) > MAX_ROW_SIZE:
                raise UserError(f"{file}, row {number}: {TOO_LARGE}.")
            yield Row(f"{file}, row {number}", decode(value), types)


@dataclass(frozen=True)
class Nesting:
    """What an Arrow type holds. It is worked out once, since asking pyarrow about each value is slow."""

    keys: dict[str, "Nesting"] | None = None  # of a struct
    item: "Nesting | None" = None  # of a list or a map
    is_map: bool = False

    @classmethod
    def of(cls, kind: pa.DataType) -> "Nesting":
        if isinstance(kind, pa.StructType):
            return cls(keys={key.name: cls.of(key.type) for key in kind})
        if isinstance(kind, pa.MapType):
            return cls(item=cls.of(kind.item_type), is_map=True)
        return cls(item=cls.of(kind.value_type)) if hasattr(kind, "value_type") else cls()


def types_to_restore(schema: pa.Schema) -> dict[str, Nesting]:
    """The types of the columns whose values may differ from what JSON would hold."""
    plain = (pa.types.is_string, pa.types.is_large_string, pa.types.is_integer, pa.types.is_floating)
    return {field.name: Nesting.of(field.type) for field in schema if not any(test(field.type) for test in plain)}


def as_json(value: Any, kind: Nesting) -> Any:
    """The value as JSON Lines would hold it.

    A struct has every key that any row has, and null where this row had none. A null in a list, in a map or in a value
    that is stored as JSON was put there on purpose, and stays.
    """
    if isinstance(value, dict) and kind.keys is not None:
        return {key: as_json(item, inner) for key, inner in kind.keys.items() if (item := value.get(key)) is not None}
    if isinstance(value, list) and kind.item and kind.is_map:
        return {key: as_json(item, kind.item) for key, item in value}
    if isinstance(value, list) and kind.item:
        return [as_json(item, kind.item) for item in value]
    if isinstance(value, date):  # Arrow's reader of JSON makes a timestamp of any text such as "2024-03-12"
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, bytes):  # some writers do not mark text as such
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value
