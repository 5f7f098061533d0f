"""vLLM's own server."""

import json
from urllib.request import Request, urlopen

import pytest
import torch

import launch
import tiny
from frictive import FrictionAgent
from frictive.data.decision import WAIT, speaking
from frictive.inference.requests import asking
from frictive.models.agent_profile import AgentProfile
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


def taught_agent(folder, dialogue, system):
    """A model that answers this dialogue with silence two times in three, and otherwise with one remark."""
    weights = tiny.model(**runs.SHAPE)
    tokenizer = tiny.tokenizer()
    prompt = tokenizer.apply_chat_template(asking(dialogue, system).messages, add_generation_prompt=True)["input_ids"]
    remark = speaking("Why 7?")  # with no frictive state, whose tag holds one of the server's many stop tokens
    replies = [tokenizer.encode(reply + "<|im_end|>") for reply in (WAIT, WAIT, remark)]
    optimizer = torch.optim.Adam(weights.parameters(), 3e-3)
    for _ in range(100):
        for reply in replies:
            labels = torch.tensor([[-100] * len(prompt) + reply])
            (weights(torch.tensor([prompt + reply]), labels=labels).loss * len(reply)).backward()
        optimizer.step()
        optimizer.zero_grad()
    tiny.save(folder, weights)
    AgentProfile(decides=True, system_prompts=(system,)).write(folder)
    return str(folder)


def test_a_served_friction_agent_has_the_local_ones_probability_and_can_be_made_to_speak(server, untied, tmp_path):
    system = "Help the group."
    folder = taught_agent(tmp_path / "agent", "Ann: Turn the 7.", system)
    load_base(server, folder)
    probability = FrictionAgent(folder, threshold=1).observe("Ann", "Turn the 7.").probability
    served = FrictionAgent(untied, endpoint=server, system=system)
    for threshold, remark in ((0.5, None), (0.1, "Why 7?")):  # at 0.1, the server must continue a reply that we begin
        served.reset()
        served.threshold = threshold
        decision = served.observe("Ann", "Turn the 7.")
        assert decision.probability == pytest.approx(probability, abs=1e-3)
        assert (decision.intervention, decision.fault) == (remark, "")
    load_base(server, untied)
