"""vLLM in the training process."""

import gc
import os

import pytest
import torch

import episodes
import families
import frictive
import launch
import online
import tiny
from frictive.rollout import choice
from frictive.rollout.vllm import weights
from real_vllm import runs

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def sleep_discards_the_weights(monkeypatch):
    """As it does on a GPU. On a CPU vLLM ignores the call, and a weight that is never given again would go unseen."""

    def discard(worker, level):
        for weight in worker.get_model().parameters():
            weight.data.fill_(torch.nan)

    monkeypatch.setattr("vllm.v1.worker.cpu_worker.CPUWorker.sleep", discard)


@pytest.mark.parametrize("lora_r", [0, 2])
def test_after_each_update_vllm_has_the_policys_log_probabilities(model, lora_r):
    run = launch.train("grpo", **runs.flags(model, sampler="vllm", lora_r=lora_r))
    runs.assert_vllm_follows_the_policy(run)
    assert launch.record(run)["sampler"] == "vllm"


def test_so_it_has_for_a_base_in_4_bits(model):
    run = launch.train("grpo", **runs.flags(model, sampler="vllm", lora_r=2, quantize="nf4"))
    runs.assert_vllm_follows_the_policy(run)


def test_so_it_has_for_a_mixture_of_experts():
    """vLLM takes a tensor for each expert, where `transformers` holds one for them all."""
    model = families.save("qwen3_moe", **runs.SHAPE, moe_intermediate_size=32)
    runs.assert_vllm_follows_the_policy(launch.train("grpo", **runs.flags(model, sampler="vllm")))


def test_in_bf16_they_differ_by_rounding(model):
    run = launch.train("grpo", **runs.flags(model, sampler="vllm", precision="bf16", lora_r=2))
    runs.assert_vllm_follows_the_policy(run, tolerance=0.05)


def test_episodes_with_tools_and_a_template_that_rewrites_history():
    model = episodes.model("model", "qwen3", episodes.PHRASES, head_dim=runs.SHAPE["head_dim"])
    flags = runs.flags(model, sampler="vllm", max_turns=4, max_new_tokens=3, learning_rate=1e-3)
    flags |= {"environment": f"{episodes.__file__}:TalkingCounter", "tools": f"{episodes.__file__}:divide"}
    flags |= {"data": tiny.write("goals.jsonl", episodes.ROWS), "reward": f"{episodes.__file__}:recorded"}
    run = launch.train("grpo", **flags)
    runs.assert_vllm_follows_the_policy(run)
    assert min(launch.curve(run, "turns")) > 2
    assert any(message["role"] == "tool" for episode in episodes.take_recorded() for message in episode["messages"])


def test_so_it_has_among_the_tokens_that_top_p_and_top_k_keep(model):
    run = launch.train("grpo", **runs.flags(model, sampler="vllm", top_p=0.7, top_k=20))
    runs.assert_vllm_follows_the_policy(run)


def test_the_gap_shows_weights_that_are_one_update_old(model, monkeypatch, capsys):
    first = []
    current = weights.base_weights

    def stale(*arguments):
        first[:] = first or [(name, tensor.clone()) for name, tensor in current(*arguments)]
        return iter(first)

    monkeypatch.setattr(weights, "base_weights", stale)
    assert "differ from the policy" in launch.refusal(capsys, "train", "grpo", **runs.flags(model, sampler="vllm"))


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("helium", {}, "has no native implementation of HeliumForCausalLM"),
        ("smollm3", {}, "has no native implementation of SmolLM3ForCausalLM"),  # it is on vLLM's list even so
        ("gpt2", {"lora_r": 2}, "cannot run this model (ValueError: GPT2LMHeadModel does not support LoRA"),
    ],
)
def test_auto_takes_the_built_in_sampler_for_what_vllm_refuses(monkeypatch, capsys, family, changes, reason):
    model = online.model("model", kind=family, **runs.SHAPE, num_attention_heads=2)
    flags = runs.flags(model, max_steps=1, **changes)
    assert reason in launch.refusal(capsys, "train", "grpo", sampler="vllm", **flags)

    samplers = choice.samplers
    monkeypatch.setattr(choice, "samplers", lambda *given: (*samplers("vllm", *given[1:]), "builtin"))  # as on a GPU
    run = launch.train("grpo", **flags)
    assert launch.record(run)["sampler"] == "builtin" and launch.curve(run, "grad_norm")[0] > 0
    assert f"vLLM would be faster, but it {reason}" in capsys.readouterr().out


def test_auto_also_takes_it_if_vllm_starts_and_then_refuses_the_weights(model, monkeypatch):
    monkeypatch.setattr(choice, "samplers", lambda *_: ("vllm", "builtin"))
    monkeypatch.setattr(weights, "base_weights", lambda *_: iter([("model.unknown.weight", torch.ones(1))]))
    run = launch.train("grpo", **runs.flags(model, max_steps=1))
    assert launch.record(run)["sampler"] == "builtin" and launch.curve(run, "grad_norm")[0] > 0


def test_a_stopped_run_resumes_to_the_same_curve(model):
    flags = runs.flags(model, sampler="vllm", lora_r=2, beta=0.1)
    del flags["no_shuffle"]  # Python spells it otherwise
    whole = launch.train("ppo", "whole", **flags)
    frictive.train("ppo", output_dir="run", callbacks=[lambda line: line["step"] == 1], **flags)
    run = launch.train("ppo", **flags)
    runs.assert_vllm_follows_the_policy(run)
    assert launch.record(run)["resumed_after_step"] == 1
    assert launch.curve(run) == pytest.approx(launch.curve(whole), rel=1e-4)


def test_a_run_leaves_the_process_as_it_was(model):
    def state():
        variables = {name: value for name, value in os.environ.items() if name.startswith("VLLM")}
        return variables, torch.set_num_threads, gc.get_freeze_count()

    gc.unfreeze()  # what conftest.py froze
    before = state()
    launch.train("grpo", **runs.flags(model, sampler="vllm", max_steps=1))
    assert state() == before and torch.distributed.is_initialized()
