import json
import random
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

import tiny
from frictive.data.reading.sources import read_rows


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": arguments}}]}


ROWS = [
    {"Talk": [{"role": "user", "content": "Which film?"}, call(title="Up", tags=["a", None])]},
    {"Talk": [{"role": "user", "content": "Any?", "name": "Ana"}, call(year=2009, where={"city": "Oslo"}), call()]},
]


def write_arrow(path, table, new_writer):
    with new_writer(path, table.schema) as writer:
        writer.write(table)


SAVERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path),
    "stream.arrow": lambda table, path: write_arrow(path, table, pa.ipc.new_stream),
    "file.arrow": lambda table, path: write_arrow(path, table, pa.ipc.new_file),
    "saved": lambda table, path: datasets.Dataset(table).save_to_disk(path),
}


def fields(source, **renames):
    return [row.fields for row in read_rows(source, {"messages"}, renames)]


@pytest.mark.parametrize("name", SAVERS)
def test_nested_objects_have_the_keys_that_they_have_in_json_lines(name):
    SAVERS[name](pa.Table.from_pylist(ROWS), name)
    assert fields(name, messages="talk") == [{"messages": row["Talk"]} for row in ROWS]


def test_a_hub_data_set_gives_its_nested_objects_without_added_nulls(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: datasets.Dataset(pa.Table.from_pylist(ROWS)))
    assert fields("org/name:train") == [{"talk": row["Talk"]} for row in ROWS]


def test_random_nested_objects_come_back_as_they_were():
    rng = random.Random(0)

    def nested(depth):
        makers = {"n": lambda: rng.randrange(2), "s": lambda: rng.choice(["", "x"]), "b": lambda: False}
        if depth:
            makers |= {"o": lambda: nested(depth - 1), "l": lambda: [nested(depth - 1)] * rng.randrange(3)}
        return {key: make() for key, make in makers.items() if rng.random() < 0.6}

    rows = [{"id": number, "value": nested(3)} for number in range(200)]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    assert fields("a.parquet") == rows


def test_a_null_that_was_written_on_purpose_stays_where_the_format_can_tell():
    rows = [{"tools": [{"default": None}]}, {"tools": [{"title": "x"}]}]
    datasets.Dataset.from_list(rows, datasets.Features(tools=datasets.List(datasets.Json()))).to_parquet("a.parquet")
    assert fields("a.parquet") == fields(tiny.write("a.jsonl", rows)) == rows


def test_maps_are_objects_and_unmarked_text_is_text():
    arguments = pa.array([[("city", "Oslo"), ("unit", None)]], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"arguments": arguments, "prompt": ["Zoë?".encode()]}), "a.parquet")
    assert fields("a.parquet") == [{"arguments": {"city": "Oslo", "unit": None}, "prompt": "Zoë?"}]


def test_dates_that_arrow_made_timestamps_are_text_again():
    row = {"answer": "2024-03-12", "arguments": {"when": "2024-03-12T10:30:00"}}
    Path("a.jsonl").write_text(json.dumps(row))
    pq.write_table(pyarrow.json.read_json("a.jsonl"), "a.parquet")
    assert fields("a.parquet") == [row]
