import shutil
from pathlib import Path

import pytest

import launch
import tiny

STORED = Path(__file__).parents[1] / "stored/0.3.0"


def compared(capsys, *arguments):
    capsys.readouterr()
    launch.main(["compare", *arguments])
    table, _, notes = capsys.readouterr().out.partition("\n\n")
    header, *rows = ([cell.strip() for cell in line.split("  ") if cell] for line in table.splitlines())
    return [dict(zip(header, row, strict=True)) for row in rows], notes


@pytest.mark.draws
def test_the_table_has_the_settings_that_differ_and_each_runs_results(llama, capsys):
    flags = {"model": llama, "data": "rows.jsonl", "held_out": 0.25, "max_steps": 1, "eval_samples": 0}
    for beta, rows in ((0.1, 4), (0.5, 5)):
        tiny.write("rows.jsonl", tiny.friction_rows(rows))
        launch.train("dpo", f"sweep/$b_{beta}^$", beta=beta, **flags)
    rows, notes = compared(capsys, *map(str, sorted(Path("sweep").iterdir())), "--metrics", "loss")
    assert list(rows[0]) == ["run", "data", "beta", "step", "train_loss", "eval_loss"]
    for row in rows:
        assert row["run"] == f"$b_{row['beta']}^$"
        assert row["eval_loss"] == f"{launch.curve(Path('sweep', row['run']), 'eval_loss')[-1]:.4g}"
    assert "different rows" in notes and Path("compare.png").read_bytes().startswith(b"\x89PNG")


def test_runs_of_release_0_3_0_are_compared_and_left_as_they_are(capsys):
    runs = [STORED / "lora", *sorted((STORED / "stopped").iterdir())]
    copies = [str(shutil.copytree(run, run.name)) for run in runs]
    rows, _ = compared(capsys, *copies)
    assert [row["method"] for row in rows] == [launch.record(run)["method"] for run in runs]
    assert ["unfinished" in row["step"] for row in rows] == [False, True, True]
    assert "a-private-value" not in str(rows)
    assert [launch.record(copy) for copy in copies] == list(map(launch.record, runs))
    assert "has no run.json" in launch.refusal(capsys, "compare", ".")
    assert "Did you mean loss?" in launch.refusal(capsys, "compare", *copies, metrics="los")
