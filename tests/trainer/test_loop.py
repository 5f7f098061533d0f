"""The engine against a plain loop. 13 rows in steps of 6 give a last step that leaves the second rank no row."""

import json
from functools import cache, partial

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

import families
import hybrids
import launch
import plain
import tiny
from frictive.parallel import planner

COMMON = {"max_steps": 4, "batch_size": 6, "learning_rate": 1e-3, "no_shuffle": True, "precision": "fp32"}
TRAINER_FILE = {
    "fp16": {"enabled": "auto"},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": "auto", "weight_decay": "auto"}},
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
}
SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
EXPERTS = {"num_local_experts": 8, "router_aux_loss_coef": 0.5}
CASES = {
    "defaults": {},
    "sharded": {"zero": SHARDED, "max_tokens": 500},
    "a row at a time, odd batch": {"zero": SHARDED, "max_tokens": 1, "batch_size": 5},
    "lora": {"lora_r": 4, "max_tokens": 500},
    "lora, sharded, checkpointed": {"lora_r": 4, "zero": SHARDED, "checkpointed_layers": 2},
    "checkpointed": {"checkpointed_layers": 1, "max_tokens": 500},
    "untied gpt2": {"model": "gpt2", "zero": SHARDED},
    "a model that cannot share": {"model": "bloom", "zero": SHARDED, "max_tokens": 1500},
    "hybrid": {"model": "hybrid", "zero": SHARDED, "max_tokens": 1500},
    "hybrid, lora, checkpointed": {"model": "hybrid", "lora_r": 4, "zero": SHARDED, "checkpointed_layers": 1},
    "experts and attention sinks": {"model": "gpt-oss", "zero": SHARDED, "max_tokens": 500},
    "experts, replicated, checkpointed": {"model": "moe", "checkpointed_layers": 2},
    "nothing stays gathered": {"zero": {"stage": 3, "stage3_model_persistence_threshold": 0}},
    "stage 0": {"zero": {"stage": 0}, "max_tokens": 500},
    "stage 1": {"zero": {"stage": 1}, "max_tokens": 500},
    "stage 2": {"zero": {"stage": 2, "reduce_bucket_size": "auto"}, "max_tokens": 500},
    "offload": {"zero": SHARDED | {"offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}},
}


@pytest.fixture(scope="module")
def flags(llama, friction_file, tmp_path_factory):
    """Each case's flags."""
    folder = tmp_path_factory.mktemp("cases")
    models = {
        "llama": llama,
        "gpt2": tiny.save(folder / "gpt2", tiny.model("gpt2", tie_word_embeddings=False)),
        "moe": tiny.save(folder / "moe", tiny.model("mixtral", **EXPERTS)),
        "gpt-oss": tiny.save(folder / "gpt-oss", families.model("gpt_oss", sliding_window=4, **EXPERTS)),
        "bloom": tiny.save(folder / "bloom", tiny.model("bloom")),
        "hybrid": tiny.save(folder / "hybrid", hybrids.model("qwen3_5_text")),
    }
    result = {}
    for index, (name, case) in enumerate(CASES.items()):
        result[name] = COMMON | case | {"model": models[case.get("model", "llama")], "data": friction_file}
        if zero := result[name].pop("zero", None):
            result[name]["ds"] = folder / f"{index}.json"
            result[name]["ds"].write_text(json.dumps(TRAINER_FILE | {"zero_optimization": zero}))
    return result


@pytest.fixture(scope="module")
def two_ranks(flags, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two-ranks")
    launch.commands_on_two_ranks(
        [
            launch.words("train", "faaf", **case, output_dir=folder / name, cache_dir=folder / name / "cache")
            for name, case in flags.items()
        ]
    )
    return folder


@cache
def expected(model, batch_size, lora_r):
    return plain.train(model, tiny.friction_rows(13), 4, batch_size, 1e-3, lora_r=lora_r)


def assert_matches_the_plain_loop(run, case):
    losses, norms, model = expected(case["model"], case["batch_size"], case.get("lora_r", 0))
    assert launch.curve(run) == pytest.approx(losses, rel=1e-4)
    assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)
    saved = (AutoPeftModelForCausalLM if "lora_r" in case else AutoModelForCausalLM).from_pretrained(run / "model")
    torch.testing.assert_close(plain.logprobs(saved, range(40)), plain.logprobs(model, range(40)), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", CASES)
def test_one_rank_matches_the_plain_loop(flags, name):
    assert_matches_the_plain_loop(launch.train(**flags[name]), flags[name])


@pytest.mark.parametrize("name", CASES)
def test_two_ranks_match_the_plain_loop(flags, two_ranks, name):
    record = launch.record(two_ranks / name)
    assert (record["ranks"], record["weights_whole"]) == (2, not CASES[name].get("zero", {}).items() >= SHARDED.items())
    assert (record["layout"] == "tree") == (name != "a model that cannot share")
    assert_matches_the_plain_loop(two_ranks / name, flags[name])


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"terms": "conditioned"}, {"terms": ["conditioned"]}),
        ({"terms": "unconditioned"}, {"terms": ["unconditioned"]}),
        ({"reduction": "sum", "beta": 0.05}, {"reduce": torch.sum, "beta": 0.05}),
    ],
)
def test_faafs_options_match_the_plain_loop(flags, llama, ours, theirs):
    losses, norms, _ = plain.train(llama, tiny.friction_rows(13), 4, 6, 1e-3, partial(plain.faaf_loss, **theirs))
    run = launch.train(**flags["defaults"], **ours)
    assert launch.curve(run) == pytest.approx(losses, rel=1e-4)
    assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)


def test_evaluation_compares_with_the_starting_model(flags, llama):
    held_out = tiny.friction_rows(20)[13:]
    run = launch.train(**flags["defaults"], eval_data=tiny.write("held.jsonl", held_out), eval_every=2, eval_samples=0)
    policy, start = expected(llama, 6, 0)[2], AutoModelForCausalLM.from_pretrained(llama)
    losses = [plain.faaf_loss(policy, start, tiny.tokenizer(), row).item() for row in held_out]
    lines = [line for line in tiny.read(run / "metrics.jsonl") if "eval_loss" in line]
    assert [line["step"] for line in lines] == [0, 2, 4]
    assert not any("loss" in line for line in lines)
    assert lines[-1]["eval_loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-3)
    assert launch.curve(run) == pytest.approx(expected(llama, 6, 0)[0], rel=1e-4)


@pytest.mark.parametrize("case", ["defaults", "sharded"])
@pytest.mark.parametrize("lora_r", [0, 4])
def test_an_adapter_is_both_start_and_reference(flags, llama, lora_r, case):
    adapter = launch.train(**flags["lora"], output_dir="first") / "model"
    start = AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True)
    start = start if lora_r else start.merge_and_unload().requires_grad_()
    losses, _, _ = plain.train(llama, tiny.friction_rows(13), 4, 6, 1e-3, start=start)
    run = launch.train(**flags[case] | {"model": adapter, "lora_r": lora_r})
    assert launch.curve(run) == pytest.approx(losses, rel=1e-4)


@pytest.mark.slow
def test_a_sharded_reward_model_and_a_sharded_reference_change_nothing(flags):
    other = tiny.save("other", tiny.model(seed=5))
    runs = {"reward": {}, "dpo": {"reference": other, "lora_r": 2}}
    launch.commands_on_two_ranks(
        [launch.words("train", k, output_dir=k, **flags["sharded"], **v) for k, v in runs.items()]
    )
    for method, more in runs.items():
        whole = launch.train(method, f"whole-{method}", cache_dir="other-cache", **flags["defaults"], **more)
        assert launch.curve(method) == pytest.approx(launch.curve(whole), rel=1e-4)


@pytest.mark.parametrize("case", ["defaults", "sharded"])
def test_bf16_starts_at_one_and_learns(flags, case):
    losses = launch.curve(launch.train(**flags[case] | {"precision": "bf16", "batch_size": 13}))
    assert losses[0] == pytest.approx(1, abs=0.05)
    assert losses[-1] < 0.8


def test_stage_0_in_bf16_takes_the_first_step_of_stage_3(flags, llama):
    def update(case):
        changes = {"precision": "bf16", "max_steps": 1, "learning_rate": 0.05, "weight_decay": 1.0}
        trained = AutoModelForCausalLM.from_pretrained(launch.train(output_dir=case, **flags[case] | changes) / "model")
        return trained.model.layers[0].mlp.up_proj.weight - start.model.layers[0].mlp.up_proj.weight

    start = AutoModelForCausalLM.from_pretrained(llama)
    assert (update("stage 0") - update("defaults")).abs().median() < 1e-3


def test_a_model_that_cannot_share_is_planned_for_its_padded_rows(flags, monkeypatch):
    def record(model):
        changes = {"model": model, "max_steps": 1, "batch_size": 13}
        return launch.record(launch.train(output_dir=model.rsplit("/")[-1], **flags["defaults"] | changes))

    monkeypatch.setitem(planner.MAX_MICRO_BATCH_TOKENS, "cpu", 1)  # so that a micro-batch is planned as the largest row
    assert (
        record(flags["a model that cannot share"]["model"])["max_tokens"]
        > 2 * record(flags["defaults"]["model"])["max_tokens"]
    )
