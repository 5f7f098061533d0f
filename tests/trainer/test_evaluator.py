"""Held-out rows of several sources, samples, the best step and patience."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import frictive
import launch
import tiny
from frictive import UserError
from frictive.trainer.criterion import Criterion
from frictive.trainer.policy import Policy


def counting(first, count, answer):
    return [{"prompt": f"Card {number} is", "completion": answer} for number in range(first, first + count)]


# The held-out rows agree with the training rows at first, and then differ, so their loss falls and then rises.
OVERFITTING = {
    "data": counting(0, 4, " the card that the rule needs"),
    "eval_data": counting(4, 2, " the card that you turn"),
    "batch_size": 2,
    "learning_rate": 0.02,
    "lr_schedule": "constant",
    "max_steps": 12,
    "eval_every": 1,
    "eval_samples": 0,
    "keep_best": "loss",
}


def evaluations(lines, name="eval_loss"):
    return {line["step"]: line[name] for line in lines if name in line}


def plain_loss(model_folder, rows):
    """The mean over all the completions' tokens."""
    model = AutoModelForCausalLM.from_pretrained(model_folder)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    losses = []
    for row in rows:
        start = len(tokenizer.encode(row["prompt"]))
        ids = torch.tensor(tokenizer.encode(row["prompt"] + row["completion"] + tokenizer.eos_token))
        logits = model(ids[None]).logits[0]
        losses += torch.nn.functional.cross_entropy(logits[start - 1 : -1], ids[start:], reduction="none").tolist()
    return sum(losses) / len(losses)


def weights(folder):
    return {name: tensor.tolist() for name, tensor in load_file(Path(folder) / "model.safetensors").items()}


def test_each_source_is_evaluated_before_training_and_after_with_samples_that_change_no_step(llama):
    short = counting(10, 2, " even")
    long = counting(20, 3, " the one that the group should turn over")
    eval_data = [tiny.write("short.jsonl", short), tiny.write("long.jsonl", long)]
    flags = {"model": llama, "data": counting(0, 4, " odd"), "batch_size": 2, "learning_rate": 0.01}
    run = frictive.train("sft", **flags, eval_data=eval_data, eval_every=1, eval_sample_tokens=5)
    for line, model in ((run.metrics[0], llama), (run.metrics[-1], run.model_dir)):
        expected = [plain_loss(model, rows) for rows in (short + long, short, long)]
        assert [line[f"eval_loss{source}"] for source in ("", "/short", "/long")] == pytest.approx(expected, rel=1e-4)
    assert weights(frictive.train("sft", **flags).model_dir) == weights(run.model_dir)

    samples = tiny.read(run.output_dir / "samples.jsonl")
    assert [(line["step"], line["prompt"]) for line in samples] == [
        (s, f"Card {n} is") for s in range(3) for n in (10, 22)
    ]
    tokenizer = AutoTokenizer.from_pretrained(llama)
    prompt = tokenizer("Card 22 is", return_tensors="pt").input_ids
    generated = AutoModelForCausalLM.from_pretrained(run.model_dir).generate(prompt, max_new_tokens=5)
    assert samples[-1]["completion"] == tokenizer.decode(generated[0, prompt.shape[1] :])


def test_a_weighted_source_never_trains_on_a_held_out_row_and_is_rewarded_alone(llama):
    seen = {"training": [], "evaluation": []}

    def parity(prompts, trainer_state):
        seen["evaluation" if trainer_state.global_step == trainer_state.max_steps else "training"] += prompts[::2]
        return [int(prompt.split()[1]) // 100 + index % 2 for index, prompt in enumerate(prompts)]

    data = [(tiny.write("a.jsonl", counting(0, 4, "")), 3), (tiny.write("b.jsonl", counting(100, 8, "")), 0.5)]
    flags = {"group_size": 2, "max_new_tokens": 2, "batch_size": 6, "eval_on_start": False}
    run = frictive.train("grpo", model=llama, data=data, held_out=0.25, reward=parity, **flags)
    assert (len(seen["training"]), len(set(seen["training"])), len(seen["evaluation"])) == (9 + 3, 3 + 3, 1 + 2)
    assert not set(seen["training"]) & set(seen["evaluation"])
    assert (run.metrics[-1]["eval_reward/a"], run.metrics[-1]["eval_reward/b"]) == (0.5, 1.5)
    assert [line["prompt"] for line in tiny.read(run.output_dir / "samples.jsonl")] == seen["evaluation"][::2]
    counts = [list(source.values()) for source in launch.record(run.output_dir)["sources"]]
    assert counts == [["a", 3, 4, 3, 1, 9], ["b", 0.5, 8, 6, 2, 3]]


def test_patience_ends_a_run_whose_saved_model_is_the_best_step(llama):
    run = frictive.train("sft", model=llama, **OVERFITTING, patience=1, output_dir="run")
    losses = evaluations(run.metrics)
    best = min(losses, key=losses.get)
    assert best > 2 and max(losses) == best + 1 < 12
    assert plain_loss(run.model_dir, OVERFITTING["eval_data"]) == pytest.approx(losses[best], rel=1e-4)
    assert [path.name for path in Path("run/checkpoints").iterdir()] == [f"best-{best}"]


@pytest.mark.slow
def test_the_best_step_and_patience_hold_after_a_stop_and_a_kill(llama):
    flags = {"model": llama, **OVERFITTING, "patience": 3, "save_last": True}
    run = frictive.train("sft", **flags, output_dir="whole")
    losses = evaluations(run.metrics)
    best = min(losses, key=losses.get)
    assert best > 2 and max(losses) == best + 3 < 12

    def copy_as_a_kill_leaves_it(line):
        if line["step"] == best + 1 and "loss" in line:
            shutil.copytree("stopped", "killed")

    for stop, callbacks in ((2, []), (best + 2, [copy_as_a_kill_leaves_it])):
        callbacks.append(lambda line, stop=stop: line["step"] == stop)
        assert not frictive.train("sft", **flags, output_dir="stopped", callbacks=callbacks).finished
    assert {path.name for path in Path("killed/checkpoints").iterdir()} == {"step-2", "best-2", f"best-{best}"}
    for folder in ("stopped", "killed"):
        resumed = frictive.train("sft", **flags, output_dir=folder)
        assert evaluations(resumed.metrics) == losses and len(resumed.metrics) == len(run.metrics)
        assert weights(resumed.model_dir) == weights(run.model_dir)

    with pytest.raises(UserError, match="raise --patience"):
        frictive.train("sft", **flags | {"max_steps": 20}, output_dir="whole")
    further = frictive.train("sft", **flags | {"patience": 4}, output_dir="whole")
    assert further.metrics[-1]["step"] == best + 4 and weights(further.model_dir) == weights("killed/model")


@pytest.mark.slow
def test_a_mistyped_metric_is_found_before_training_and_may_be_corrected(llama, capsys):
    flags = {"model": llama, **OVERFITTING, "max_steps": 1, "output_dir": "run"}
    with pytest.raises(UserError, match=r"no eval_los\. Did you mean loss"):
        frictive.train("sft", **flags | {"keep_best": "los:max"})
    run = frictive.train("sft", **flags | {"keep_best": "loss:max"})
    assert weights(run.model_dir) == weights(llama) and "the model before training" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("given", "rewards", "higher_is_better"),
    [
        ("loss", {}, False),
        ("eval_loss/a:train", {}, False),
        ("accuracy", {}, True),
        ("accuracy:min", {}, False),
        ("reward", {"answer": 1}, True),
        ("reward_length", {"length": -0.1}, False),
        ("reward_no_loss", {"no_loss": 1}, True),
        ("reward", {}, None),
        ("reward_std", {"answer": 1}, None),
        ("margin", {}, None),
    ],
)
def test_a_metrics_direction_is_known_or_asked_for(given, rewards, higher_is_better):
    if higher_is_better is None:
        with pytest.raises(UserError, match=f"{given}:min or {given}:max"):
            Criterion.parse(given, rewards)
    else:
        assert Criterion.parse(given, rewards).higher_is_better == higher_is_better


@pytest.mark.slow
def test_two_ranks_with_sharded_weights_hold_out_draw_sample_and_keep_what_one_does(llama):
    Path("sharded.json").write_text(
        json.dumps({"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}})
    )
    data = [tiny.write("a.jsonl", counting(0, 4, " the card that the rule needs")) + "=4"]
    data += [tiny.write("b.jsonl", counting(4, 8, " the card that you turn")) + "=0.01"]
    flags = {"model": llama, "held_out": 0.25, "batch_size": 3, "learning_rate": 0.02, "lr_schedule": "constant"}
    flags |= {"keep_best": "loss/b", "eval_every": 1, "eval_samples": 2, "eval_sample_tokens": 4, "patience": 2}

    def command(folder, steps, **more):
        return launch.words("train", "sft", "--data", *data, output_dir=folder, max_steps=steps, **flags, **more)

    launch.main(command("one", 20))
    launch.commands_on_two_ranks([command("two", steps, ds="sharded.json", save_last=True) for steps in (2, 20)])
    one, two = launch.record("one"), launch.record("two")
    assert 2 < one["model_step"] == two["model_step"] < one["last_step"] == two["last_step"] < 20
    assert not two["weights_whole"] and tiny.read("two/samples.jsonl") == tiny.read("one/samples.jsonl")
    for metric in ("loss", "eval_loss", "eval_loss/a", "eval_loss/b"):
        assert launch.curve("two", metric) == pytest.approx(launch.curve("one", metric), rel=1e-3)
    rows = counting(4, 8, " the card that you turn")
    assert plain_loss("two/model", rows) == pytest.approx(plain_loss("one/model", rows), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["kto", "orpo"])
def test_sources_are_scored_once_and_give_the_metrics_of_one_file(llama, method, monkeypatch):
    """Under both methods a row's loss depends on the other rows. ORPO also scores the prompt that a sample shows."""
    rows = [{"prompt": f"Card {n} is", "chosen": " odd" + " one" * n, "rejected": " even"} for n in range(5)]
    flags = {"model": llama, "data": rows, "learning_rate": 0.01, "eval_on_start": False, "eval_sample_tokens": 1}
    joined = frictive.train(method, **flags, eval_data=rows).metrics[-1]
    scored = []
    score = Policy.score
    monkeypatch.setattr(Policy, "score", lambda self, batch: scored.extend(batch.examples) or score(self, batch))
    run = frictive.train(method, **flags, eval_data=[tiny.write("a.jsonl", rows[:2]), rows[2:]], output_dir="apart")
    assert {name: run.metrics[-1][name] for name in joined} == pytest.approx(joined, rel=1e-4, abs=1e-6)
    assert sum(example.where.startswith("a.jsonl") for example in scored) == 2
    assert [line["prompt"] for line in tiny.read("apart/samples.jsonl")] == ["Card 0 is", "Card 4 is"]
