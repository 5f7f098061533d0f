import csv
import gzip
import io
import json
import subprocess
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from frictive.data.reading import files
from frictive.data.reading.sources import read_rows
from frictive.errors import UserError

COLUMNS = {"prompt", "chosen", "rejected", "messages"}
ROWS = [
    {"prompt": "Which card, and why?", "chosen": 'Turn "A";\n\nthen 7. 🙂', "rejected": " Zoë's\tcard"},
    {"prompt": "NA", "chosen": "007", "rejected": ""},
    {"prompt": "null", "chosen": "1e5", "rejected": "[1, 2]"},
]
MESSAGES = [{"role": "user", "content": "Hi"}]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)
HEADER = "prompt,chosen,rejected\n"


def table(separator=",", header=("prompt", "chosen", "rejected"), before=(), after=()):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerows([*before, *cells, *after] for cells in [header, *(row.values() for row in ROWS)])
    return text.getvalue()


def parquet(data):
    sink = io.BytesIO()
    pq.write_table(data, sink)
    return sink.getvalue()


def read(folder, name, content):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_rows(str(path), COLUMNS))


SAME_ROWS = {
    "a.jsonl": JSONL,
    "A.JSONL.GZ": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "empty-rows.jsonl": "\n{}\n" + JSONL + ' \n{"prompt": null}',
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n"),
    "array.jsonl": json.dumps(ROWS),
    "pretty.json": "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "a.Parquet": parquet(pa.Table.from_pylist(ROWS)),
    "a.csv": table(),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.tsv": table("\t"),
    "tabs.csv": table("\t"),
    "semicolons.csv": table(";"),
    "windows.csv": "\ufeff" + table().replace("\n", "\r\n"),
    "mac.csv": table().replace("\n", "\r"),
    "declared.csv": "sep=^\n" + table("^"),
    "header.csv": table(header=(" Prompt", "CHOSEN ", "Rejected")),
    "empty-rows.csv": "\n,,\n" + table() + ",,\n\n \n",
    "title.csv": "Prompt;;\nPairs, round 2, final\n\n" + table(";"),
    "empty-columns.csv": table(before=[""], after=["", ""]),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_way_of_saving_gives_the_same_fields(tmp_path, name):
    assert [row.fields for row in read(tmp_path, name, SAME_ROWS[name])] == ROWS


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("empty-rows.jsonl", ["line 3", "line 4", "line 5"]),
        ("title.csv", ["line 5", "line 8", "line 9"]),
        ("pretty.json", ["row 1", "row 2", "row 3"]),
        ("a.Parquet", ["row 1", "row 2", "row 3"]),
    ],
)
def test_a_row_knows_where_it_starts(tmp_path, name, places):
    assert [row.where for row in read(tmp_path, name, SAME_ROWS[name])] == [f"{tmp_path / name}, {p}" for p in places]


def test_names_are_normalised(tmp_path):
    [row] = read(tmp_path, "a.jsonl", '{" Frictive State": "s", "Chosen-Score": 0, "context": null}')
    assert row.fields == {"frictive_state": "s", "chosen_score": 0, "context": None}


def test_a_cell_is_decoded_only_if_it_holds_an_array_of_objects(tmp_path):
    cell = json.dumps(MESSAGES).replace('"', '""')
    [row] = read(tmp_path, "a.csv", f'{HEADER}"{cell}",[],[see above]\n')
    assert row.fields == {"prompt": MESSAGES, "chosen": "[]", "rejected": "[see above]"}


def test_spaces_after_separators_are_skipped_only_if_header_and_rows_have_them(tmp_path):
    [typed] = read(tmp_path, "a.csv", 'prompt, chosen, rejected\na, "b,c", d\n')
    [replies] = read(tmp_path, "b.csv", HEADER + "a, b, c\n")
    assert typed.fields == {"prompt": "a", "chosen": "b,c", "rejected": "d"}
    assert replies.fields == {"prompt": "a", "chosen": " b", "rejected": " c"}


def test_an_index_column_without_a_name_is_kept(tmp_path):
    assert read(tmp_path, "a.csv", ",prompt\n0,a\n")[0].fields == {"column_1": "0", "prompt": "a"}


def test_a_cell_may_exceed_the_default_limit_of_the_csv_module(tmp_path):
    assert len(read(tmp_path, "a.csv", f"{HEADER}a,b,{'c' * 200_000}\n")[0].fields["rejected"]) == 200_000


def test_messages_that_datasets_stores_as_json_are_decoded(tmp_path):
    from datasets import Dataset, Features, Json, List

    Dataset.from_list([{"messages": MESSAGES}], Features(messages=List(Json()))).to_parquet(tmp_path / "a.parquet")
    assert [row.fields for row in read_rows(str(tmp_path / "a.parquet"), COLUMNS)] == [{"messages": MESSAGES}]


MISTAKES = {
    "broken.jsonl": (JSONL + '{"prompt": "a', "line 4: not valid JSON"),
    "broken.json": ('[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: not valid JSON"),
    "wrapped.json": (json.dumps({"data": ROWS}, indent=2), "line 1: .* one array of objects"),
    "number.jsonl": (JSONL + "3\n", "line 4: a row must be a JSON object"),
    "string.json": ('[{"prompt": "a"}, "b"]', "row 2: a row must be a JSON object"),
    "deep.jsonl": ('{"a":' * 100_000, "line 1: .*nested too deeply"),
    "twice.jsonl": ('{"chosen": "a", "chosen": "b"}', "line 1: .*'chosen' appears twice"),
    "case.jsonl": ('{"chosen": "a", "Chosen": "b"}', "line 1: .*'chosen' appears twice"),
    "surrogate.jsonl": (JSONL + '{"prompt": "\\ud83d"}', r"line 4: \\ud83d is half"),
    "surrogate.json": ('[{"prompt": [{"content": "\\uDE42"}]}]', r"row 1: \\ude42 is half"),
    "latin.jsonl": (JSONL.encode() + b'{"prompt": "\xe9"}', "line 4: .*Save the file as UTF-8"),
    "latin.json": (b'[\n\n{"prompt": "\xe9"}]', "line 3: .*Save the file as UTF-8"),
    "latin.csv": (HEADER.encode() + b"a,b,c\n" * 9000 + b"\xe9,b,c", "line 9002: .*Save the file as UTF-8"),
    "utf16.tsv": (table("\t").encode("utf-16"), "line 1: .*Save the file as UTF-8"),
    "unmarked-utf16.jsonl": (JSONL.encode("utf-16-le"), "line 1: .*NUL.*save the file as UTF-8"),
    "unclosed.csv": (HEADER + 'a,b,c\na,"b,c\na,b,c\n', "line 3: a quote is never closed"),
    "short.csv": (HEADER + "a,b\n", "line 2: the header has 3 columns and this row has 2"),
    "long.csv": (HEADER + "a,b,c,d\n", "line 2: the header has 3 columns and this row has 4"),
    "twice.csv": ("prompt,chosen,Chosen\na,b,c\n", "line 1: .*'chosen' appears twice"),
    "headless.csv": ("question,best\na,b\n", "no header .*'question,best'.* --columns"),
    "late-header.csv": ("a,b,c\n" + HEADER + "d,e,f\n", "line 1: this could be a title or a row"),
    "joined.csv": (HEADER + "a,b,c\n" + HEADER, "line 3: the header is repeated"),
    "repr.csv": (f'messages\n"{MESSAGES}"\n', "line 2, column 'messages': .*json.dumps"),
    "empty.jsonl": ("", "no rows"),
    "empty.json": ("[]", "no rows"),
    "empty.csv": ("\n", "no rows"),
    "header-only.csv": (HEADER, "no rows"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "gzip file is damaged"),
    "plain.csv.gz": (table(), "gzip file is damaged"),
    "cut.parquet": (SAME_ROWS["a.Parquet"][:-20], "cannot be read as Parquet"),
    "twice.parquet": (parquet(pa.table([["a"], ["b"]], names=["chosen"] * 2)), "'chosen' appears twice"),
    "a.xlsx": ("PK", "unknown extension"),
    "large.json": (json.dumps([{"prompt": "a" * 4_000_000}]), "row 1: .*4,000,000 characters"),
    "large.parquet": (parquet(pa.table({"prompt": ["a", "a" * 4_000_001]})), "row 2: .*4,000,000 characters"),
    "large.csv": (HEADER + 'a,b,"' + ("c" * 999 + "\n") * 5000, "line 2: .*4,000,000 characters"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_reported_with_its_file_place_and_cause(tmp_path, name):
    content, message = MISTAKES[name]
    with pytest.raises(UserError, match=message) as caught:
        read(tmp_path, name, content)
    assert str(caught.value).startswith(str(tmp_path / name))


def test_an_array_past_the_size_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_ARRAY_SIZE", 100)
    with pytest.raises(UserError, match="Save it as JSON Lines"):
        read(tmp_path, "a.json", json.dumps(ROWS))


def test_a_giant_line_is_refused_without_being_read(tmp_path):
    path = tmp_path / "a.jsonl.gz"
    path.write_bytes(gzip.compress(b"a" * 1_000_000) * 200)
    tracemalloc.start()
    with pytest.raises(UserError, match=r"line 1: .*4,000,000 characters"):
        list(read_rows(str(path), COLUMNS))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 20_000_000


def test_text_files_are_read_without_the_slow_imports(tmp_path):
    (tmp_path / "a.csv").write_bytes(table().encode())
    script = (
        "import sys; from frictive.data.reading.sources import read_rows; list(read_rows(sys.argv[1], ['prompt']));"
        "assert not {'datasets', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
