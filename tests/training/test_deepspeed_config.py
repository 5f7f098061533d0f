import json
from pathlib import Path

import pytest

import launch
from frictive.errors import UserError
from frictive.training import deepspeed_config
from frictive.training.settings import Settings


def test_the_top_level_file_is_the_packaged_one():
    assert deepspeed_config.read(launch.ROOT / "zero3.json") == deepspeed_config.read(None)


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        ({"train_batch_size": 12}, "batch_size", 12),
        ({"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 4}, "batch_size", 24),
        ({"gradient_clipping": 0.5}, "max_grad_norm", 0.5),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.25}}}, "learning_rate", 0.25),
        ({"bf16": {"enabled": True}}, "precision", "bf16"),
    ],
)
def test_an_explicit_value_applies_unless_a_flag_contradicts_it(config, name, value):
    assert getattr(deepspeed_config.reconcile(Settings(), [], config, 2), name) == value
    assert getattr(deepspeed_config.reconcile(Settings(**{name: value}), [name], config, 2), name) == value
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} is"):
        deepspeed_config.reconcile(Settings(), [name], config, 2)


@pytest.mark.parametrize(
    "option",
    [
        {"zero_hpz_partition_size": 2},
        {"zero_quantized_nontrainable_weights": True},
        {"offload_param": {"device": "nvme"}},
    ],
)
def test_what_would_bypass_the_sharded_loading_is_refused(llama, friction_file, capsys, option):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0} | option
    Path("ds.json").write_text(json.dumps({"zero_optimization": zero}))
    message = launch.refusal(capsys, "train", "faaf", model=llama, data=friction_file, ds="ds.json")
    assert f"sets {next(iter(option))}" in message


def test_a_scheduler_in_the_file_sets_the_rate(llama, friction_file):
    params = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 2, "warmup_type": "linear"}
    Path("ds.json").write_text(json.dumps({"scheduler": {"type": "WarmupLR", "params": params}}))
    run = launch.train(model=llama, data=friction_file, ds="ds.json", learning_rate=1e-3, max_steps=5, batch_size=1)
    rates = launch.curve(run, "learning_rate")
    assert (rates[0], rates[-1]) == (0, 1e-3)


def test_a_trainers_file_with_an_automatic_warm_up_and_overlap(llama, friction_file):
    scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto"}}
    Path("ds.json").write_text(
        json.dumps({"scheduler": scheduler, "zero_optimization": {"stage": 1, "overlap_comm": True}})
    )
    assert launch.record(launch.train(model=llama, data=friction_file, ds="ds.json"))["finished"]


def test_a_norm_of_zero_turns_clipping_off(llama, friction_file):
    flags = {"model": llama, "data": friction_file, "learning_rate": 1e-2, "max_steps": 3, "batch_size": 2, "beta": 5}
    off, high, on = (launch.curve(launch.train(output_dir=f"{n}", max_grad_norm=n, **flags)) for n in (0, 1e9, 1))
    assert off == high != on
