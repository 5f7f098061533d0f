"""However a run is stopped, running the same command again ends as an unbroken run does."""

import json
import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launch
import tiny

SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0}


@pytest.fixture
def flags(llama, friction_file):
    common = {"max_steps": 4, "batch_size": 3, "learning_rate": 1e-3, "warmup_steps": 1, "cache_dir": "cache"}
    return {"model": llama, "data": friction_file, **common}


def with_zero(flags, zero, **rest):
    Path("ds.json").write_text(json.dumps({"zero_optimization": zero} | rest))
    return flags | {"ds": "ds.json"}


def one_step(**flags):
    """The time limit has passed by the first step's end. The reference must be in the cache."""
    with pytest.raises(SystemExit) as ending:
        launch.train(**flags, time_limit=0.001)
    assert ending.value.code == 0


def assert_same(run, unbroken, tolerance=0.0):
    assert launch.curve(run, "step") == launch.curve(unbroken, "step")
    for name in ("loss", "learning_rate", "eval_loss"):
        assert launch.curve(run, name) == pytest.approx(launch.curve(unbroken, name), rel=tolerance, abs=0)
    weights = [load_file(next(Path(folder, "model").glob("*.safetensors"))) for folder in (run, unbroken)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("zero", "more"),
    [
        ({"stage": 3}, {}),
        ({"stage": 3}, {"precision": "bf16", "lora_r": 2}),
        (SHARDED, {"precision": "bf16"}),
        ({"stage": 2}, {}),
        ({"stage": 1}, {"precision": "bf16"}),
        ({"stage": 0}, {}),
        ({"stage": 0}, {"precision": "bf16"}),
    ],
)
def test_resuming_changes_no_bit(flags, zero, more):
    flags = with_zero(flags, zero) | more | {"eval_data": flags["data"], "eval_every": 2, "eval_sample_tokens": 2}
    unbroken = launch.train(**flags, output_dir="unbroken")
    for _ in range(2):
        one_step(**flags)
    assert launch.record(launch.train(**flags))["resumed_after_step"] == 2
    assert_same("run", unbroken)


def test_resuming_follows_a_schedule_from_the_deepspeed_file(flags):
    params = {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "total_num_steps": "auto"}
    flags = with_zero(flags | {"warmup_steps": 2}, {"stage": 3}, scheduler={"type": "WarmupDecayLR", "params": params})
    unbroken = launch.train(**flags, output_dir="unbroken")
    one_step(**flags)
    assert_same(launch.train(**flags), unbroken)


@pytest.mark.slow
def test_resuming_on_other_ranks_with_fewer_tokens_and_no_cache_keeps_the_first_reference(flags):
    odd = tiny.save(
        "odd", tiny.model(hidden_size=33, intermediate_size=47, num_attention_heads=3, num_key_value_heads=1)
    )
    flags |= {"model": odd}
    unbroken = launch.train(**flags, output_dir="unbroken")
    one_step(**flags)
    again = launch.words("train", "faaf", **with_zero(flags, SHARDED), output_dir="run", time_limit=0.001)
    launch.commands_on_two_ranks([again, again])
    assert (launch.record("run")["ranks"], launch.record("run")["reference_tokens_computed"]) == (2, 0)
    launch.train(**flags | {"cache_dir": "empty"}, max_tokens=1)
    assert launch.record("run")["resumed_after_step"] == 3
    assert_same("run", unbroken, 1e-4)


def test_an_interrupted_reference_pass_keeps_what_it_computed(flags):
    flags |= {"max_tokens": 600}
    whole = launch.record(launch.train(**flags | {"cache_dir": "other"}, output_dir="unbroken"))
    one_step(**flags)
    assert 0 < launch.record(launch.train(**flags))["reference_tokens_computed"] < whole["reference_tokens_computed"]


@pytest.mark.parametrize("name", ["state-0-0.safetensors", "model/config.json", "checkpoint.json"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(flags, capsys, name):
    unbroken = launch.train(**flags, output_dir="unbroken")
    for _ in range(3):
        one_step(**flags)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-2", "step-3"]
    path = Path("run/checkpoints/step-3", name)
    content = path.read_bytes()
    path.write_bytes(
        content.replace(b'"updates": 3', b'"updates": 7') if "check" in name else content[:-64] + bytes(64)
    )
    assert launch.record(launch.train(**flags))["resumed_after_step"] == 2
    assert "step-3 is damaged" in capsys.readouterr().out
    assert_same("run", unbroken)


def test_a_newer_format_is_refused_and_left_alone(flags, capsys):
    launch.train(**flags, output_dir="unbroken")
    one_step(**flags)
    path = Path("run/checkpoints/step-1/checkpoint.json")
    path.write_text(path.read_text().replace('"format": 2', '"format": 99'))
    assert "newer Frictive" in launch.refusal(capsys, "train", "faaf", **flags, output_dir="run")
    assert path.exists()


def test_a_full_disk_leaves_the_last_checkpoint_good(flags, capsys):
    unbroken = launch.train(**flags, output_dir="unbroken")
    one_step(**flags)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, limits[1]))  # room for the model, but not for the state
    try:
        message = launch.refusal(capsys, "train", "faaf", **flags, output_dir="run", save_every=1, keep_checkpoints=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Cannot write run/checkpoints/step-2" in message
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-1"]
    assert_same(launch.train(**flags), unbroken)
