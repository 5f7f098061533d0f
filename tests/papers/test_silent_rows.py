"""A command that has no use for a silent row skips it, and counts it."""

import pyarrow
import pyarrow.parquet
import pytest

import launch
from served import serving

MODELS = ["--model=one", "--against=two", "--model-endpoint=URL", "--against-endpoint=URL", "--output-dir=report"]


@pytest.mark.parametrize("column", ["intervene", "speak"])
@pytest.mark.parametrize(
    "command",
    [
        ["eval", "judge", "--no-dimensions", *MODELS],
        ["eval", "friction", *MODELS],
        ["build", "fpp", "--output=pairs.jsonl"],
    ],
    ids=lambda command: command[1],
)
def test_no_model_is_asked_about_a_silent_row(command, column, capsys, monkeypatch):
    monkeypatch.setattr("frictive.evaluation.report.plot", lambda *_: None)
    rows = [{"prompt": text, "risk": 1, column: text == "A clash."} for text in ("Hello.", "A clash.", "Hello again.")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    with serving(lambda call: "Why?" if "Do not simply" in call["text"] else "A") as server:
        words = [word.replace("URL", server.url) for word in [*command, "--endpoint=URL", "--data=rows.parquet"]]
        launch.main([*words, "--columns", f"intervene={column}"] if column == "speak" else words)
    assert "2 skipped: it is a silent row" in capsys.readouterr().err
    assert server.calls and not any("Hello" in call["text"] for call in server.calls)
