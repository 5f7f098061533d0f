import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import launch
import tiny
from frictive.cli.flags import parse
from frictive.config import Settings
from frictive.methods import SFT
from frictive.trainer.job import prepare

PLAIN = [{"prompt": "One?", "completion": " Two."}]
CHATS = [{"messages": [{"role": "user", "content": "Hi", "name": "Ana"}, {"role": "assistant", "content": "Hello."}]}]


def job(model, *sources):
    (method, settings), given = parse("frictive", ["--model", str(model), "--data", *sources], SFT, Settings)
    return prepare(method, settings, given)


def tokens(data):
    return [example.sequences["chosen"].tokens.tolist() for example in data]


def test_several_sources_train_as_one_file_of_all_their_rows_would(llama):
    Path("a.csv").write_text("prompt,completion\nOne?, Two.\n")
    several = job(llama, "a.csv", tiny.write("b.jsonl", CHATS))
    joined = job(llama, tiny.write("all.jsonl", PLAIN + CHATS))
    assert several.identity == joined.identity
    assert tokens(several.data) == tokens(joined.data) and len(several.data) == 2


def test_parquet_gives_the_tokens_of_json_lines(llama, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for file in Path(llama).iterdir():
        (model / file.name).write_bytes(file.read_bytes())
    template = model / "chat_template.jinja"
    template.write_text("{{ tools | tojson }}" + template.read_text())
    rows = [CHATS[0] | {"tools": [{"name": "find", "parameters": {key: "string"}}]} for key in ("title", "year")]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    first, second = tokens(job(model, "a.parquet").data)
    assert [first, second] == tokens(job(model, tiny.write("a.jsonl", rows)).data) and first != second


def test_rows_of_several_forms_in_one_table_give_the_tokens_of_json_lines(llama):
    rows = [*PLAIN, *CHATS, {"instruction": "Add.", "output": "Four."}, {"text": "Just text."}]
    pq.write_table(pa.Table.from_struct_array(pa.array(rows)), "a.parquet")
    expected = tokens(job(llama, tiny.write("a.jsonl", rows)).data)
    assert tokens(job(llama, "a.parquet").data) == expected and len(expected) == 4


def test_parquet_rows_keep_the_digest_that_release_0_3_0_gave_them(llama):
    pq.write_table(pa.Table.from_pylist(CHATS), "a.parquet")
    assert job(llama, "a.parquet").identity["data"] == "e6ffae3a16f5cc76fe5f0c52c9e5b55b"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_full_temporary_disk_is_one_message(llama, friction_file, capsys, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    assert "set TMPDIR" in launch.refusal(capsys, "inspect", "faaf", model=llama, data=friction_file)
