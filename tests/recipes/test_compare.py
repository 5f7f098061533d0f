import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

import launch
import tiny

SCRIPT = runpy.run_path(str(launch.ROOT / "recipes/compare.py"))


@pytest.mark.slow
def test_the_comparison_trains_every_method_on_one_reference_and_tabulates_them(llama, monkeypatch):
    def in_this_process(command):
        launch.main(["train", Path(command[1]).stem, *command[2:]])
        return SimpleNamespace(returncode=0)

    monkeypatch.setitem(SCRIPT["compare"].__globals__, "subprocess", SimpleNamespace(run=in_this_process))
    monkeypatch.setattr("frictive.evaluation.report.plot", lambda *_: None)
    data = tiny.write("rows.jsonl", tiny.friction_rows(2))
    flags = {"train": "--max-steps 1", "ppo": "--max-new-tokens 2 --group-size 2", "evaluate": "--max-new-tokens 4"}
    SCRIPT["compare"](
        SCRIPT["Comparison"](llama, data, (data,), llama, Path("out"), judging="--no-dimensions", episodes=0, **flags)
    )
    computed = {name: launch.record(f"out/{name}")["reference_tokens_computed"] for name in SCRIPT["OFFLINE"]}
    assert computed.pop("faaf") > 0 and set(computed.values()) == {0}
    names = [line.split("|")[1].strip() for line in Path("out/comparison.md").read_text().splitlines()[4:]]
    assert names == ["faaf", "faaf-conditioned", "faaf-unconditioned", "dpo", "ipo", "ppo", "untrained", "sft"]


def test_a_mistake_in_an_evaluation_is_found_before_training(llama, friction_file):
    with pytest.raises(SystemExit, match="2"):
        SCRIPT["compare"](SCRIPT["Comparison"](llama, friction_file, ("absent.jsonl",), llama, Path("out")))
    assert not Path("out").exists()
