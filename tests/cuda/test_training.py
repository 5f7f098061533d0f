"""Whole runs on CUDA give the losses and gradient norms that the same command gives on a CPU."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launch
import tiny
from cuda import runs
from frictive.data import samples

SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0}
OFFLOAD = SHARDED | {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
ONLINE = {"reward": runs.REWARD, "group_size": 2, "max_new_tokens": 3, "sampler": "builtin"}
FPO = ONLINE | {"scorer": runs.SCORER}
SMALL_BUCKETS = {"reduce_bucket_size": 1000}  # so that a large gradient is reduced alone, as a real model's is
EVALUATED = {"held_out": 0.3, "keep_best": "loss", "eval_samples": 1, "eval_sample_tokens": 2, "save_last": True}
# Each is in bf16 with replicated weights unless it says otherwise.
METHODS = {
    "faaf": {"method": "faaf"},
    "dpo": {"method": "dpo"},
    "ipo": {"method": "ipo"},
    "kto": {"method": "kto"},
    "simpo": {"method": "simpo"},
    "orpo": {"method": "orpo"},
    "sft": {"method": "sft"},
    "reward": {"method": "reward"},
    "fpp": {"method": "fpp"},
    "silent rows": {"method": "fpp", "max_tokens": 1},
    "grpo": {"method": "grpo", "beta": 0.1, **ONLINE},
    "episodes": {"method": "grpo", "environment": runs.DIALOGUE, "max_turns": 2, "batch_size": 1, **ONLINE},
    "ppo": {"method": "ppo", **ONLINE},
    "grfr": {"method": "grfr", **FPO},
    "far": {"method": "far", "lora_r": 2, **FPO},
    "retas": {"method": "retas", "stages": "grpo", "max_length": 48, **ONLINE},
}
LAYOUTS = {
    "fp32": {"precision": "fp32", "max_tokens": 1, "zero": {"stage": 3} | SMALL_BUCKETS},
    "fp16": {"precision": "fp16"},
    "lora": {"lora_r": 2, "max_tokens": 1},
    "qlora": {"lora_r": 2, "quantize": "nf4", "checkpointed_layers": 1, "method": "grpo", "beta": 0.1, **ONLINE},
    "sharded": {"zero": SHARDED | SMALL_BUCKETS, "checkpointed_layers": 1},
    "sharded lora": {"zero": SHARDED, "lora_r": 2, "method": "grpo", "beta": 0.1, **ONLINE},
    "offload": {"zero": OFFLOAD},
    "best step": {"zero": SHARDED, "method": "kto", **EVALUATED},
    "stage 0": {"zero": {"stage": 0}},
    "stage 2": {"zero": {"stage": 2}, "lora_r": 2},
}
CASES = METHODS | {name: {"method": "dpo"} | case for name, case in LAYOUTS.items()}
ON_TWO_GPUS = ["faaf", "ppo", "fp32", "lora", "sharded", "sharded lora", "offload", "best step"]
TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else '\\n' }}{% endfor %}"
ROWS = [
    {"prompt": [{"role": "user", "content": prompt}], "chosen": chosen, "rejected": "no"}
    for prompt, chosen in (("the", "why"), ("the block", "is it"), ("we", "how"))
]
DATA = {
    "ipo": [*ROWS[:2], {"prompt": ROWS[2]["prompt"], "completions": ["how", "why", "no"]}],
    "faaf": [row | {"frictive_state": "so"} for row in ROWS],
    "fpo": [{"prompt": row["prompt"], "risk": 1, "reflective": row["chosen"], "direct": "go"} for row in ROWS],
    "retas": [
        case | {"prompt": row["prompt"]} for case, row in zip(tiny.read(samples.TRAJECTORIES), ROWS, strict=False)
    ],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    tiny.save(folder / "model", tiny.model(num_hidden_layers=1, initializer_range=0.05), TEMPLATE)
    return folder


def command(folder, name, where, **changes):
    flags = {"precision": "bf16", "max_steps": 2, "batch_size": 3, "learning_rate": 3e-3} | CASES[name] | changes
    method, output = flags.pop("method"), folder / where / name
    rows = DATA.get("fpo" if method in ("fpp", "grfr", "far") else method, ROWS)
    if name == "silent rows":
        rows = [*rows[:2], {"prompt": "so", "intervene": False}]
    flags |= {"model": folder / "model", "data": tiny.write(folder / f"{name}.jsonl", rows)}
    if zero := flags.pop("zero", None):
        flags["ds"] = tiny.write(folder / f"{name}.json", [{"zero_optimization": zero}])
    if flags["precision"] == "fp16":
        flags["ds"] = tiny.write(
            folder / f"{name}.json", [{"fp16": {"initial_scale_power": 6}, "zero_optimization": {"stage": 3}}]
        )
    return launch.words("train", method, **flags, output_dir=output, cache_dir=folder / where / f"{name} cache")


@pytest.fixture(scope="module")
def cpu(folder):
    """A CPU has no fp16 training, and its stage 0 had the same fault as a GPU's, so those two run plainly here."""
    changes = {"fp16": {"precision": "fp32"}, "stage 0": {"zero": None}}
    runs.on_a_cpu([command(folder, name, "cpu", **changes.get(name, {})) for name in CASES])
    return folder / "cpu"


@pytest.fixture(scope="module")
def two_gpus(folder):
    runs.on_two_gpus([command(folder, name, "two") for name in ON_TWO_GPUS])
    return folder / "two"


def assert_matches(run, expected):
    tolerance = 1e-4 if launch.record(run)["settings"]["precision"] == "fp32" else 0.03
    assert "cuda" in launch.record(run)["device"] and launch.record(expected)["device"] == "cpu"
    assert min(launch.curve(expected, "grad_norm")) > 0
    assert launch.curve(run) == pytest.approx(launch.curve(expected), rel=tolerance, abs=tolerance / 5)
    assert launch.curve(run, "grad_norm") == pytest.approx(launch.curve(expected, "grad_norm"), rel=tolerance)
    assert launch.curve(run, "eval_loss") == pytest.approx(launch.curve(expected, "eval_loss"), rel=tolerance)
    assert (run / "samples.jsonl").exists() == (expected / "samples.jsonl").exists()


@pytest.mark.parametrize("name", CASES)
def test_one_gpu_matches_a_cpu(folder, cpu, name):
    runs.run(command(folder, name, "one"))
    assert_matches(folder / "one" / name, cpu / name)


@pytest.mark.parametrize("name", ON_TWO_GPUS)
def test_two_gpus_match_a_cpu(two_gpus, cpu, name):
    record = launch.record(two_gpus / name)
    is_sharded = "stage3_param_persistence_threshold" in CASES[name].get("zero", {})
    assert (record["ranks"], record["weights_whole"]) == (2, not is_sharded)
    assert_matches(two_gpus / name, cpu / name)


def test_sharded_weights_are_prefetched_between_reference_passes(two_gpus):
    after_each_backward = map(json.loads, (two_gpus / "sharded lora/prefetching.jsonl").read_text().split())
    assert list(after_each_backward)[-2:] == [True, True]


@pytest.mark.parametrize("name", ["dpo", "lora", "offload"])
def test_resuming_changes_no_bit(folder, name):
    def weights(where):
        return load_file(next(Path(folder, where, name, "model").glob("*.safetensors")))

    words = command(folder, name, "resumed", max_steps=3, save_every=1)
    runs.run(words)
    run = folder / "resumed" / name
    losses, unbroken = launch.curve(run), weights("resumed")
    (run / "checkpoints/step-3").rename(run / "step-3")
    (run / "run.json").write_text(json.dumps(launch.record(run) | {"finished": False}))
    runs.run(words)
    assert launch.record(run)["resumed_after_step"] == 2 and launch.curve(run) == losses
    torch.testing.assert_close(weights("resumed"), unbroken, atol=0, rtol=0)


def test_a_runs_peak_memory_leaves_out_what_the_process_held_before(folder):
    held_before = torch.empty(2**30, dtype=torch.uint8, device="cuda").nbytes
    launch.main(command(folder, "sft", "peak", max_steps=1))
    assert 0 < launch.curve(folder / "peak/sft", "peak_memory_bytes")[0] < held_before
