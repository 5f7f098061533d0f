"""The routers' balance loss against that of `transformers`. tests/trainer/test_loop.py has it on two ranks too."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import families
import launch
import online
import plain
import simulated_gpu
import tiny
from frictive import distributed
from frictive.config import Settings
from frictive.data.example import Example, TokenSequence
from frictive.methods import DPO
from frictive.models import loading
from frictive.trainer import balance, probing
from frictive.trainer.policy import Policy
from frictive.tree.probe import probe
from simulated_gpu import events

LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
OTHERS = {
    "granitemoe": LOCAL,
    "phimoe": LOCAL,
    "olmoe": families.EXPERTS,
    "qwen2_moe": families.EXPERTS | families.SHARED_EXPERT | {"mlp_only_layers": [0]},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 3, "moe_intermediate_size": 16},
}
SWEPT = ["qwen3_moe", "qwen3_next", "qwen3_5_moe", "gpt_oss", "granitemoehybrid", *OTHERS]
FLAGS = {"max_steps": 3, "batch_size": 3, "learning_rate": 1e-3, "no_shuffle": True, "precision": "fp32"}


def mixtral(**changes):
    return tiny.model("mixtral", **LOCAL | changes)


def loss_for(model, coefficient=0.5):
    source = SimpleNamespace(config=model.config)
    job = SimpleNamespace(router_aux_loss_coef=coefficient, source=source, method=DPO(), settings=Settings())
    return balance.for_job(job)


def random_rows(seed):
    """Rows share a start, and a row's sequences fork, repeat, or end inside one another."""
    rng = np.random.default_rng(seed)
    system = rng.integers(3, 900, 4)
    rows = []
    for row in range(5):
        stem = np.concatenate([system, rng.integers(3, 900, rng.integers(3, 9))])
        forks = [np.concatenate([stem[: rng.integers(2, 14)], rng.integers(3, 900, size)]) for size in (1, 5)]
        paths = [stem, *forks, stem[: -(row % 2) or None]]
        sequences = [TokenSequence(path.astype(np.int32), np.arange(len(path)) > 0) for path in paths]
        rows.append(Example(row, "", dict(zip("abcd", sequences, strict=True))))
    return rows


def policy_of(model, layout, max_tokens):
    scorer = probe(model, 64, tiny.DEVICE)
    engine = SimpleNamespace(model=model, run=lambda work: work(model))
    return Policy(engine, replace(scorer, layout=layout or scorer.layout), max_tokens, loss_for(model))


def assert_equals_transformers(model, layout, max_tokens, checkpointed_layers):
    model, rows = model.to(tiny.DEVICE), random_rows(max_tokens)
    expected = torch.stack([plain.balance_loss(model, [s.tokens for s in row.sequences.values()]) for row in rows])
    scales = torch.arange(1.0, 6, device=tiny.DEVICE)
    (expected @ scales).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    model.zero_grad()
    policy = policy_of(model, layout, max_tokens)
    loading.checkpoint_layers(model, checkpointed_layers)
    losses = {}
    for batch in policy.split(rows):
        indices = [example.row for example in batch.examples]
        values = policy.score_with_balance(batch)[1]
        (values @ scales[indices]).backward()
        losses |= dict(zip(indices, values.tolist(), strict=True))
    assert [losses[row] for row in range(5)] == pytest.approx(expected.tolist(), rel=1e-5)
    torch.testing.assert_close({n: model.get_parameter(n).grad for n in gradients}, gradients, atol=1e-4, rtol=1e-4)


@pytest.fixture
def on_the_test_device(monkeypatch):
    monkeypatch.setattr(distributed, "device", lambda: tiny.DEVICE)


@pytest.mark.parametrize(
    ("layout", "max_tokens", "checkpointed"), [("tree", 999, 0), ("tree", 40, 2), ("padded", 130, 1), ("alone", 1, 0)]
)
def test_each_rows_loss_and_gradient_are_those_of_transformers(on_the_test_device, layout, max_tokens, checkpointed):
    assert_equals_transformers(mixtral(output_router_logits=True), layout, max_tokens, checkpointed)


@pytest.mark.families
@pytest.mark.parametrize("layout", [None, "padded"], ids=["probed", "padded"])
@pytest.mark.parametrize("family", SWEPT)
def test_every_family_with_a_balance_loss_gets_its_own(on_the_test_device, family, layout):
    model = tiny.model(family, **OTHERS[family]) if family in OTHERS else families.model(family)
    assert_equals_transformers(model, layout, 200, 1)


@pytest.mark.simulated
def test_the_host_never_waits_for_it(on_the_test_device):
    policy = policy_of(mixtral().to(tiny.DEVICE), "tree", 999)
    [batch] = policy.split(random_rows(0))
    with events.recording() as seen:
        policy.score_with_balance(batch)[1].sum().backward()
    assert ("kernel", "scatter_add_") in seen and not [name for kind, name in seen if kind == "sync"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: families.model("deepseek_v3"),
        lambda: families.model("llama4_text"),
        lambda: families.model("granitemoehybrid", num_local_experts=0),
        lambda: tiny.model("doge", is_moe=True, num_experts=16, num_experts_per_tok=2),
    ],
    ids=["no loss", "a coefficient but no loss", "no experts", "another formula"],
)
def test_other_models_get_none(build):
    assert loss_for(build()) is None


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return online.model(tmp_path_factory.mktemp("moe"), kind="mixtral", router_aux_loss_coef=0.25, **LOCAL)


def test_an_online_method_adds_each_completions_loss(moe):
    flags = online.FLAGS | {"model": moe, "data": tiny.write("rows.jsonl", online.rows()), "reward": online.REWARD}
    flags |= {"max_steps": 1, "precision": "fp32", "sampler": "builtin"}
    run = launch.train("grpo", **flags)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(moe), tiny.tokenizer()
    sequences = [tokenizer.encode(prompt) + tokens for _, prompt, tokens in tiny.read("seen.jsonl")]
    expected = np.mean([plain.balance_loss(model, [tokens]).item() for tokens in sequences])
    without = launch.train("grpo", "without", router_aux_loss_coef=0, **flags)
    assert launch.curve(run, "aux_loss") == pytest.approx([expected], rel=1e-5)
    assert launch.curve(run)[0] == pytest.approx(launch.curve(without)[0] + 0.25 * expected, abs=1e-5)
    assert not launch.curve(without, "aux_loss")
    assert not launch.curve(launch.train("ppo", "ppo", **flags), "aux_loss")


def test_a_coefficient_that_would_do_nothing_is_refused(moe, llama, friction_file, capsys):
    for method, model in (("dpo", llama), ("reward", moe)):
        message = launch.refusal(capsys, "train", method, model=model, data=friction_file, router_aux_loss_coef=0.1)
        assert "no router balance loss" in message


@pytest.mark.skipif(simulated_gpu.installed(), reason="takes minutes there, and reaches no further CUDA code")
def test_a_run_that_recorded_no_coefficient_resumes_without_the_loss(moe, friction_file, capsys):
    """Release 0.3.0 wrote such records."""
    flags = FLAGS | {"model": moe, "data": friction_file, "save_every": 1, "keep_checkpoints": 3}
    run = launch.train("sft", router_aux_loss_coef=0, **flags)
    unbroken, record = launch.curve(run), launch.record(run) | {"finished": False, "format": 1}
    for part in (record, record["settings"], record["identity"]):
        del part["router_aux_loss_coef"]
    (run / "run.json").write_text(json.dumps(record))
    for step in (2, 3):
        (run / f"checkpoints/step-{step}").rename(f"step-{step}")
    message = launch.refusal(capsys, "train", "sft", output_dir=run, router_aux_loss_coef=0.25, **flags)
    assert "router_aux_loss_coef was 0.0, now 0.25" in " ".join(message.split())
    launch.train("sft", **flags)
    assert "goes on without one" in " ".join(capsys.readouterr().out.split())
    resumed = launch.record(run)
    assert (resumed["resumed_after_step"], resumed["router_aux_loss_coef"]) == (1, 0)
    assert launch.curve(run) == unbroken and resumed["identity"] == record["identity"]
    launch.train("sft", router_aux_loss_coef=0, **flags)
    assert "has finished already" in " ".join(capsys.readouterr().out.split())


@pytest.mark.families
def test_two_ranks_give_the_plain_loops_numbers_on_the_tree_and_padded():
    rows = tiny.friction_rows(4)
    flags = FLAGS | {"data": tiny.write("rows.jsonl", rows), "ds": families.sharded(), "checkpointed_layers": 1}
    cases = {"qwen3_next": "", "gpt_oss": "", "granitemoehybrid": "padded", "qwen3_moe": "tree"}
    commands = []
    for family, layout in cases.items():
        model = families.save(family, family, router_aux_loss_coef=0.5)
        commands.append([layout, launch.words("train", "faaf", model=model, output_dir=f"{family}-run", **flags)])
    launch.on_two_ranks(__file__, json.dumps(commands))
    for family, layout in cases.items():
        run = Path(f"{family}-run")
        losses, norms, _ = plain.train(family, rows, 3, 3, 1e-3)
        assert launch.curve(run) == pytest.approx(losses, rel=1e-3)
        assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-3)
        assert not layout or launch.record(run)["layout"] == layout


if __name__ == "__main__":
    for forced, command in json.loads(sys.argv[1]):

        def probe_and_force(*args, forced=forced, **kwargs):
            scorer = probe(*args, **kwargs)
            return replace(scorer, layout=forced or scorer.layout)

        probing.probe = probe_and_force
        launch.one_of_many(command)
