"""`frictive plan` for a run that samples."""

import json
from types import SimpleNamespace

import pytest

import large
import launch
import online
import tiny
from frictive.cli import main
from frictive.parallel.plan import GIB
from frictive.rollout import choice

LLAMA, *_, QWEN = large.CONFIGS.values()
LLAMA_WEIGHTS = 8_030_261_248


def flags(config, **changes):
    config.save_pretrained("model")
    usual = {"model": "model", "gpus": 8, "gpu_memory": 80, "row_tokens": 2048, "batch_size": 64, "lora_r": 16}
    return usual | {"group_size": 8, "sampler": "vllm"} | changes


def plan(capsys, config, **changes):
    capsys.readouterr()
    main(launch.words("plan", json=True, **flags(config, **changes)))
    return json.loads(capsys.readouterr().out)


def test_vllm_has_a_copy_of_the_weights_and_a_cache_for_every_sequence(capsys):
    found = plan(capsys, LLAMA)
    assert found["tensor_parallel"] == 1
    assert found["rollouts"]["weights"] == pytest.approx(2 * LLAMA_WEIGHTS, rel=0.01)
    keys_and_values = 64 * 2048 * (2 * 32 * 8 * 128 * 2)  # sequences, tokens, and bytes a token
    assert keys_and_values <= found["rollouts"]["cache"] < 1.5 * keys_and_values
    assert found["weights"] + sum(found["rollouts"].values()) <= found["peak"] < 80 * GIB


def test_a_model_that_leaves_no_room_for_a_cache_is_split(capsys):
    found = plan(capsys, QWEN)
    assert found["tensor_parallel"] == 2 and found["peak"] < 80 * GIB
    assert found["rollouts"]["weights"] == pytest.approx(2 * 32.8e9 / 2, rel=0.01)


def test_rollouts_that_cannot_fit_are_refused_with_what_would(capsys):
    message = launch.refusal(capsys, "plan", **flags(QWEN, gpu_memory=40, vllm_tensor_parallel_size=1))
    assert "for the sampler" in message and "leaving --vllm-tensor-parallel-size unset" in message
    assert "--vllm URL" in message
    assert "rollouts" not in plan(capsys, QWEN, gpu_memory=40, sampler="auto", vllm="http://127.0.0.1:8000")


def test_a_split_that_does_not_divide_the_heads_is_refused(capsys):
    assert "1 or 2 or 4 or 8" in launch.refusal(capsys, "plan", **flags(LLAMA, vllm_tensor_parallel_size=3))


@pytest.mark.parametrize(
    ("version", "changes", "expected"),
    [
        ("0.32.1", {}, "vllm"),
        (None, {}, "builtin"),
        ("0.11.0", {}, "builtin"),
        ("0.32.1", {"precision": "fp32"}, "builtin"),  # with LoRA
        ("0.32.1", {"gpus": 1, "gpu_memory": 28, "batch_size": 1}, "builtin"),  # there is no room for a second copy
    ],
)
def test_auto_takes_vllm_where_it_can_run(capsys, monkeypatch, version, changes, expected):
    monkeypatch.setattr(choice, "has_vllm", lambda: bool(version))
    monkeypatch.setattr(choice, "distributions", lambda name: [SimpleNamespace(version=version)])
    assert plan(capsys, LLAMA, sampler="auto", **changes)["sampler"] == expected


def test_training_with_vllm_needs_the_extra(llama, capsys, monkeypatch):
    monkeypatch.setattr(choice, "has_vllm", lambda: False)
    given = {"model": llama, "data": tiny.write("rows.jsonl", online.rows()), "reward": online.REWARD}
    assert "'.[vllm]'" in launch.refusal(capsys, "train", "grpo", sampler="vllm", **given)
