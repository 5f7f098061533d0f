import json
from pathlib import Path

import hjson
import pytest

import launch
from frictive.config import Settings
from frictive.errors import UserError
from frictive.parallel import deepspeed_config
from frictive.parallel.plan import offloads


def test_the_top_level_file_is_the_packaged_one():
    assert deepspeed_config.read(launch.ROOT / "zero3.json") == deepspeed_config.read(None)


@pytest.mark.parametrize(
    ("config", "name", "value"),
    [
        ({"train_batch_size": 12}, "batch_size", 12),
        ({"train_micro_batch_size_per_gpu": 3, "gradient_accumulation_steps": 4}, "batch_size", 24),
        ({"gradient_clipping": 0.5}, "max_grad_norm", 0.5),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.25}}}, "learning_rate", 0.25),
        ({"optimizer": {"params": {"betas": [0.9, 0.95]}}}, "adam_beta2", 0.95),
        ({"optimizer": {"params": {"eps": 1e-6}}}, "adam_epsilon", 1e-6),
        ({"bf16": {"enabled": True}}, "precision", "bf16"),
    ],
)
def test_an_explicit_value_applies_unless_a_flag_contradicts_it(config, name, value):
    assert getattr(deepspeed_config.reconcile(Settings(), [], config, 2), name) == value
    assert getattr(deepspeed_config.reconcile(Settings(**{name: value}), [name], config, 2), name) == value
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} is"):
        deepspeed_config.reconcile(Settings(), [name], config, 2)


def read(text):
    Path("ds.json").write_text(text)
    return deepspeed_config.read(Path("ds.json"))


@pytest.mark.parametrize(
    "text",
    [
        '{"bfloat16": {"enabled": true}}',
        '{"fp16": {"enabled": "false"}, "bf16": {"enabled": "True"}}',
        '{"fp16": {"enabled": "no"}, "bf16": {"enabled": 1}}',
        '{"fp16": {"enabled": "on"}, "zero_optimization": {"stage": "2"}}',
        '{"zero_optimization": true}',
        '{"zero_optimization": {"stage": 2.0, "cpu_offload": true}}',
        '{"zero_optimization": {"stage": 3, "cpu_offload_param": "true", "param_persistence_threshold": 1e4}}',
        '{\n// a comment\n"bf16": {"enabled": true,}, # another\nzero_optimization: {"stage": 3},\n}',
    ],
)
def test_a_file_means_here_what_it_means_to_deepspeed(text):
    from deepspeed.runtime.precision_config import get_bfloat16_config, get_float16_config
    from deepspeed.runtime.zero.config import get_zero_config

    config, theirs = read(text), hjson.loads(text)
    zero = get_zero_config(theirs)
    precision = (
        "bf16" if get_bfloat16_config(theirs).enabled else "fp16" if get_float16_config(theirs).enabled else None
    )
    assert deepspeed_config.reconcile(Settings(), [], config, 1).precision == precision
    assert (deepspeed_config.explicit(config, "zero_optimization.stage") or 0) == zero.stage
    assert offloads(config, "optimizer") == bool(zero.offload_optimizer)
    assert offloads(config, "param") == bool(zero.offload_param)
    threshold = deepspeed_config.explicit(config, "zero_optimization.stage3_param_persistence_threshold")
    assert (threshold or 100_000) == zero.param_persistence_threshold


@pytest.mark.parametrize(
    ("text", "name", "value"),
    [
        ('{"train_batch_size": 4.0}', "batch_size", 4),
        ('{"train_micro_batch_size_per_gpu": "2", "gradient_accumulation_steps": 3.0}', "batch_size", 6),
        ('{"optimizer": {"type": "adamw", "params": {"lr": "1e-5", "betas": "Auto"}}}', "learning_rate", 1e-5),
        ('{"gradient_clipping": 2.0, "scheduler": null}', "max_grad_norm", 2.0),  # a run's folder tells 2.0 from 2
    ],
)
def test_a_number_is_read_however_it_is_written(text, name, value):
    assert repr(getattr(deepspeed_config.reconcile(Settings(), [], read(text), 1), name)) == repr(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"bf16": {"enabled": true, "enabled": false}}', "'enabled' appears twice"),
        ('{"bf16": {}, "bfloat16": {}}', "bf16 is given twice"),
        ('{"fp16": {"enabled": "maybe"}}', "enabled must be true, false"),
        ('{"train_batch_size": 4.5}', "whole number"),
        ('{"gradient_accumulation_steps": 0}', "whole number above 0"),
        ('{"zero_optimisation": {"stage": 3}}', "Did you mean zero_optimization"),
        ('{"zero_optimization": 3}', "must be an object"),
        ('{"zero_optimization": {"stage": 4}}', "0, 1, 2 or 3"),
        ('{"zero_optimization": {"offload_param": "cpu"}}', 'must name a "device"'),
        ('{"optimizer": {"type": "Adam", "params": {"adam_w_mode": "false"}}}', "Only AdamW"),
        ('{"optimizer": {"params": {"amsgrad": true}}}', "amsgrad cannot be True"),
        ('{"optimizer": {"params": {"betas": 0.9}}}', "two numbers"),
        ('{"scheduler": {"params": {"warmup_num_steps": 5}}}', "Use one of WarmupLR"),
        ("", "is not JSON"),
        ("{/* never closed", "is not JSON"),
    ],
)
def test_a_mistake_in_the_file_is_named(text, message):
    with pytest.raises(UserError, match=rf"--ds ds\.json.*{message}"):
        read(text)


def test_what_deepspeed_refuses_is_one_message():
    config = read('{"zero_optimization": {"stage": 2, "overlap": true}}')
    with pytest.raises(UserError, match=r"DeepSpeed refuses it \(overlap: Extra"):
        deepspeed_config.complete(config, Settings(), replicated=True, steps=1, ranks=1, hidden=8, device="cpu")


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
