import shutil
from itertools import count
from pathlib import Path

import pytest

import launch
import tiny


@pytest.fixture
def run(llama, friction_file):
    """Trains into a new folder; returns the reference tokens computed, and the losses."""
    numbers = count()

    def once(**flags):
        flags = {"model": llama, "data": friction_file, "max_steps": 2, "batch_size": 3, "no_shuffle": True} | flags
        folder = launch.train(output_dir=f"run{next(numbers)}", cache_dir="cache", **flags)
        return launch.record(folder)["reference_tokens_computed"], launch.curve(folder)

    return once


def test_another_beta_an_ablation_lora_or_a_moved_model_computes_nothing(run, llama):
    assert run()[0] > 0
    for change in ({"beta": 0.3}, {"terms": "conditioned"}, {"lora_r": 2}, {"model": shutil.copytree(llama, "moved")}):
        tokens, losses = run(**change)
        assert (tokens, losses[0]) == (0, pytest.approx(1, abs=1e-4))


def test_new_weights_under_the_same_path_are_scored_again(run):
    before, _ = run(model=tiny.save("model", tiny.model(seed=1)))
    tokens, losses = run(model=tiny.save("model", tiny.model(seed=2)))
    assert (tokens, losses[0]) == (before, pytest.approx(1, abs=1e-4))


def test_only_rows_that_the_run_uses_and_the_cache_lacks_are_scored(run):
    rows = tiny.friction_rows(13)
    six, _ = run(data=tiny.write("rows.jsonl", rows))
    rows[1]["chosen"], rows[12]["chosen"] = "Is that so?", "Unused."
    tokens, losses = run(data=tiny.write("rows.jsonl", rows))
    assert 0 < tokens < six / 4
    assert losses[0] == pytest.approx(1, abs=1e-4)


def test_another_precision_is_scored_again(run):
    assert run(precision="fp32")[0] == run(precision="bf16")[0] > 0


def test_a_damaged_entry_is_scored_again(run):
    first = run()
    [shard] = Path("cache").rglob("*.safetensors")
    shard.write_bytes(shard.read_bytes()[:-400] + bytes(400))
    assert run() == first
    assert run()[0] == 0
