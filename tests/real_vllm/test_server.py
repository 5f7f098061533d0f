"""vLLM's own server."""

import json
from urllib.request import Request, urlopen

import pytest

import launch
from real_vllm import runs

pytestmark = pytest.mark.vllm


def load_base(server, model):
    """An earlier run has left its weights there."""
    body = json.dumps({"method": "reload_weights", "kwargs": {"weights_path": model}}).encode()
    urlopen(Request(f"{server}/collective_rpc", body, {"Content-Type": "application/json"})).close()


def served_models(server):
    with urlopen(f"{server}/v1/models") as reply:
        return len(json.load(reply)["data"])


@pytest.mark.parametrize("lora_r", [0, 2])
def test_after_each_update_the_server_has_the_policys_log_probabilities(server, untied, lora_r):
    load_base(server, untied)
    before = served_models(server)
    runs.assert_vllm_follows_the_policy(launch.train("grpo", **runs.flags(untied, vllm=server, lora_r=lora_r)))
    assert served_models(server) - before == bool(lora_r)  # each adapter has replaced the last


def test_so_it_has_among_the_tokens_that_top_p_and_top_k_keep(server, untied):
    run = launch.train("grpo", **runs.flags(untied, vllm=server, top_p=0.7, top_k=20))
    runs.assert_vllm_follows_the_policy(run)


def test_episodes_of_several_turns(server, untied):
    run = launch.train("grpo", **runs.flags(untied, vllm=server, **runs.DIALOGUE))
    runs.assert_vllm_follows_the_policy(run)
    assert launch.curve(run, "turns") == [3] * runs.STEPS


def test_a_server_with_another_base_model_is_refused(server, untied, model, capsys):
    load_base(server, untied)
    message = launch.refusal(capsys, "train", "grpo", **runs.flags(model, vllm=server, lora_r=2))
    assert "restart it on this run's base model" in message


def test_two_ranks_in_both_modes(server, model, untied):
    """One launch for them all. With a split model, the ranks have different numbers of prompts."""
    load_base(server, untied)
    sharded = {"ds": runs.sharded()}
    split = {"sampler": "vllm", "vllm_tensor_parallel_size": 2}
    cases = {
        "server-lora": runs.flags(untied, vllm=server, lora_r=2, **sharded, **runs.DIALOGUE),
        "server": runs.flags(untied, vllm=server, **sharded),
        "sharded": runs.flags(model, sampler="vllm", **sharded),
        "sharded-lora": runs.flags(model, sampler="vllm", lora_r=2, **sharded),
        "replicated": runs.flags(model, sampler="vllm", **runs.DIALOGUE),
        "split": runs.flags(model, **split, **sharded),
        "split-lora": runs.flags(model, **split, lora_r=2, **runs.DIALOGUE),
    }
    log = launch.commands_on_two_ranks(
        [launch.words("train", "grpo", output_dir=name, **flags) for name, flags in cases.items()]
    )
    for name, flags in cases.items():
        runs.assert_vllm_follows_the_policy(name)
        assert launch.record(name)["weights_whole"] == ("ds" not in flags)
        assert launch.curve(name, "turns") == [flags.get("max_turns", 1)] * runs.STEPS
    assert log.count("split over 2 ranks") == 2
    assert launch.curve("split") == pytest.approx(launch.curve("sharded"), abs=1e-3)  # the layout changes no draw
