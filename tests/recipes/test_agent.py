import runpy
from pathlib import Path

import pytest

import launch

SCRIPT = runpy.run_path(str(launch.ROOT / "recipes/agent.py"))


@pytest.mark.slow
def test_the_recipe_trains_each_stage_and_tabulates_it_beside_the_baselines(llama, monkeypatch):
    monkeypatch.setattr("frictive.evaluation.report.plot", lambda *_: None)
    monkeypatch.setattr("frictive.evaluation.detection.plot", lambda *_: None)
    sizes = {"sft_dialogues": (1, 1), "preference_dialogues": 1, "grpo_steps": 1, "test_dialogues": 2, "episodes": 1}
    SCRIPT["main"](SCRIPT["Experiment"](Path("out"), llama, **sizes))
    names = [cell.strip() for cell in Path("out/results.md").read_text().split("|")]
    assert [names.count(name) for name in ("SFT", "DPO", "FAAF", "GRPO", "untrained")] == [3, 1, 1, 3, 2]
    assert {"no agent", "as often, at random", "after every turn"} <= set(names)
    assert launch.record("out/grpo")["settings"]["model"].endswith("faaf/model")
    assert launch.record("out/faaf")["settings"]["model"].endswith("sft-2/model")
