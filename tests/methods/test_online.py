"""On the rollouts that our run drew, GRPO gives TRL's steps, and PPO a plain loop's."""

import copy
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import GRPOConfig, GRPOTrainer

import launch
import online
import plain
import tiny
from frictive.methods import GRPO

SHARDED = '{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}'
TRL_NAMES = {
    "loss": "loss_type",
    "ratio": "importance_sampling_level",
    "updates": "num_iterations",
    "mask_truncated": "mask_truncated_completions",
}


@pytest.fixture
def flags():
    data = tiny.write("rows.jsonl", online.rows())
    return online.FLAGS | {"model": online.model("model"), "data": data, "reward": online.REWARD}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"loss": "dapo", "epsilon": 0.05, "epsilon_high": 0.1, "mask_truncated": True},
        {"loss": "grpo", "ratio": "sequence", "epsilon": 0.02, "beta": 0.3, "temperature": 0.8},
        {"loss": "dr_grpo", "scale_rewards": "none"},
        {"loss": "bnpo", "scale_rewards": "batch", "beta": 0.1, "updates": 1},
        {"loss": "cispo", "epsilon_high": 1.05},
    ],
    ids=lambda options: options["loss"],
)
def test_grpo_against_trl(flags, options):
    options, tokenizer = {"updates": 2} | options, tiny.tokenizer()
    run = launch.train("grpo", **flags, **options, max_tokens=60)

    def replay(prompts, trainer):
        completions = [tokens for prompt in prompts[::4] for tokens in online.seen(trainer.state.global_step, prompt)]
        return {"prompt_ids": tokenizer(prompts)["input_ids"], "completion_ids": completions, "logprobs": None}

    def reward(completion_ids, scale, **_):
        return list(map(online.value, completion_ids, scale))

    config = GRPOConfig(
        "trl",
        per_device_train_batch_size=12,
        num_generations=4,
        max_completion_length=6,
        shuffle_dataset=False,
        max_steps=4,
        learning_rate=2e-3,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        **{TRL_NAMES.get(name, name): value for name, value in options.items()},
    )
    trainer = GRPOTrainer(flags["model"], reward, config, Dataset.from_list(online.rows()), rollout_func=replay)
    trainer.train()
    for key in ("loss", "grad_norm"):
        expected = [line[key] for line in trainer.state.log_history if key in line]
        assert launch.curve(run, key) == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert max(launch.curve(run, "clipped")) > 0 or options["updates"] == 1


def plain_ppo(folder, beta=0.1, gamma=0.9, lam=0.8):
    policy, tokenizer = AutoModelForCausalLM.from_pretrained(folder), tiny.tokenizer()
    reference, head = copy.deepcopy(policy), torch.zeros(33, requires_grad=True)
    optimizer, results = torch.optim.AdamW([*policy.parameters(), head], weight_decay=0), []

    def scored(model, prompt, tokens):
        hidden = model.model(torch.tensor([prompt + tokens])).last_hidden_state[0, len(prompt) - 1 : -1]
        return plain.logprobs(model, prompt + tokens)[len(prompt) - 1 :], hidden @ head[:32] + head[32]

    for step in range(4):
        if step % 2 == 0:
            rows = online.rows()[step // 2 * 3 :][:3]
            episodes = [
                (tokenizer.encode(r["prompt"]), t, r["scale"]) for r in rows for t in online.seen(step, r["prompt"])
            ]
            old, advantages = [], []
            for prompt, tokens, scale in episodes:
                old.append([x.detach() for x in scored(policy, prompt, tokens)])
                rewards = (beta * (scored(reference, prompt, tokens)[0] - old[-1][0])).tolist()
                rewards[-1] += online.value(tokens, scale)
                values, running = [*old[-1][1].tolist(), 0], [0]
                for t in reversed(range(len(tokens))):
                    running.insert(0, rewards[t] + gamma * values[t + 1] - values[t] + gamma * lam * running[0])
                advantages += running[:-1]
            (old_logprobs, old_values), advantages = map(torch.cat, zip(*old, strict=True)), torch.tensor(advantages)
            returns, advantages = advantages + old_values, (advantages - advantages.mean()) / advantages.std()
        logprobs, values = map(torch.cat, zip(*(scored(policy, *episode[:2]) for episode in episodes), strict=True))
        ratio, near = (logprobs - old_logprobs).exp(), old_values + (values - old_values).clamp(-0.02, 0.02)
        loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(0.8, 1.2)).mean()
        loss = loss + 0.1 * 0.5 * torch.maximum((values - returns) ** 2, (near - returns) ** 2).mean()
        loss.backward()
        results.append((loss.item(), torch.nn.utils.clip_grad_norm_([*policy.parameters(), head], 1.0).item()))
        optimizer.param_groups[0]["lr"] = 2e-3 * (1 - step / 4)
        optimizer.step()
        optimizer.zero_grad()
    return zip(*results, strict=True)


def test_ppo_against_a_plain_loop(flags):
    run = launch.train("ppo", **flags, updates=2, beta=0.1, gamma=0.9, gae_lambda=0.8, value_clip=0.02, max_tokens=60)
    for key, expected in zip(("loss", "grad_norm"), plain_ppo(flags["model"]), strict=True):
        assert launch.curve(run, key) == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert not any("value_head" in name for name in load_file(run / "model/model.safetensors"))


@pytest.mark.slow
def test_two_ranks_with_a_stop_between_give_one_ranks_run(flags):
    Path("ds.json").write_text(SHARDED)
    rater = launch.train("reward", "rater", model=flags["model"], max_steps=1) / "model"
    runs = {
        "grpo": {"updates": 2, "beta": 0.1, "lora_r": 2, "batch_size": 1, "checkpointed_layers": 1},
        "ppo": {"updates": 2, "reward": rater},
    }
    commands = [
        launch.words("train", k, **flags | v, ds="ds.json", output_dir=k, max_tokens=60) for k, v in runs.items()
    ]
    launch.commands_on_two_ranks([command + stop for command in commands for stop in (["--time-limit=0.01"], [])])
    for method, options in runs.items():
        alone = launch.train(method, f"{method}-alone", **flags | options)
        assert launch.record(method)["resumed_after_step"] == 2
        for key in ("loss", "reward", "grad_norm"):
            assert launch.curve(method, key) == pytest.approx(launch.curve(alone, key), rel=1e-3, abs=1e-5)
        texts = [[line["completion"] for line in tiny.read(f"{run}/completions.jsonl")] for run in (method, alone)]
        assert texts[0] == texts[1] and len(texts[0]) == 8

    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(rater), tiny.tokenizer()
    for line in tiny.read("ppo/completions.jsonl"):
        expected = model(**tokenizer(line["prompt"] + line["completion"] + "<|im_end|>", return_tensors="pt")).logits
        assert line["rewards"]["model"] == pytest.approx(expected.item(), abs=1e-4)


def test_under_lora_the_reference_is_the_starting_adapter_without_a_second_model(flags, monkeypatch):
    adapter = launch.train("sft", "sft", model=flags["model"], lora_r=2, learning_rate=0.02, max_steps=3) / "model"
    merged = AutoPeftModelForCausalLM.from_pretrained(adapter).merge_and_unload()
    flags |= {"model": adapter, "lora_r": 2, "beta": 0.5}
    second = launch.train("grpo", "second", **flags, reference=tiny.save("merged", merged))
    monkeypatch.delattr("frictive.trainer.feeds.online_setup.load_frozen")
    kl = launch.curve(launch.train("grpo", **flags), "kl")
    assert kl[0] == 0 < kl[-1]
    assert kl == pytest.approx(launch.curve(second, "kl"), abs=1e-5)


def test_the_first_updates_ratio_is_exactly_one_in_bf16(flags):
    run = launch.train("grpo", **flags, precision="bf16", updates=2, epsilon=1e-7)
    clipped = launch.curve(run, "clipped")
    assert clipped[0] == clipped[2] == 0 < clipped[1]


def test_groups_without_a_gradient_are_not_computed(flags):
    tokens = launch.curve(launch.train("grpo", **flags | {"max_steps": 1}), "tokens_flat")
    assert tokens < launch.curve(launch.train("grpo", "with-kl", **flags | {"max_steps": 1}, beta=0.1), "tokens_flat")
    assert (
        launch.curve(launch.train("grpo", "flat", **flags | {"reward": online.REWARD + "=0"}), "grad_norm") == [0] * 4
    )


def test_nearly_equal_rewards_give_small_advantages_and_equal_ones_none():
    nan = float("nan")
    rewards = torch.tensor(
        [[0.1] * 3, [0.1, 0.1, 0.1 + 1e-9], [nan, 0, 1], [nan, nan, 1], [nan] * 3], dtype=torch.float64
    )
    advantages, learns = GRPO().advantages(rewards.numpy())
    assert abs(advantages[1]).max() < 1e-4
    assert advantages[2] == pytest.approx([0, -(0.5**0.5), 0.5**0.5], abs=1e-3)
    assert not learns[[0, 3, 4]].any()


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "raised ZeroDivisionError"),
        ("[float('nan')] * len(prompts)", "returned nan"),
        ("[1.0]", "returned 1 value for 4 completions"),
        ("__import__('sys').exit(0)", "raised SystemExit"),
    ],
)
def test_a_broken_reward_is_named_with_its_row_and_the_run_resumes(flags, capsys, fault, message):
    source = "async def mine(prompts, **_):\n    return {} if {!r} in prompts else [None] * len(prompts)\n"
    Path("mine.py").write_text(source.format(fault, online.rows()[3]["prompt"]))
    command = [*launch.words("train", "grpo", **flags | {"reward": None}, output_dir="run")]
    command[command.index("None") : command.index("None") + 1] = [online.REWARD + "=2", "mine.py:mine"]
    refusal = launch.refusal(capsys, *command)
    assert f"The reward mine {message}" in refusal and "rows.jsonl, line 4. Fix" in refusal
    Path("mine.py").write_text(source.format("[0.0] * len(prompts)", ""))
    launch.main(command)
    assert launch.record("run")["resumed_after_step"] == 1
    assert launch.curve("run", "reward") == [2 * value for value in launch.curve("run", "reward_low_tokens")]


def test_a_column_that_only_some_rows_have_is_none_in_the_others(flags):
    rows = [{"question": "One and one?", "answer": "#### 2"}, {"question": "Say hello."}]
    flags |= {"data": tiny.write("rows.jsonl", rows), "reward": "answer", "batch_size": 1, "max_steps": 2}
    assert ["reward_answer" in line for line in tiny.read(launch.train("grpo", **flags) / "metrics.jsonl")] == [
        True,
        False,
    ]


@pytest.mark.slow
def test_a_reward_may_take_longer_than_the_ranks_timeout(flags):
    Path("slow").write_text("12")
    script = "import sys, datetime\nfrom frictive import distributed\nfrom frictive.cli import main\n"
    Path("hasty.py").write_text(script + "distributed.TIMEOUT = datetime.timedelta(seconds=10)\nmain(sys.argv[1:])")
    launch.on_two_ranks("hasty.py", *launch.words("train", "grpo", **flags | {"max_steps": 1}, output_dir="run"))
    assert launch.record("run")["finished"]


LOGGING = """
def mine(completions, completion_ids, trainer_state, log_metric, log_extra, **_):
    log_metric("epoch", trainer_state.epoch)
    log_metric("earlier", len(trainer_state.log_history))
    for value in (1, 3):
        log_metric("loss", value)
    log_extra("echo", completions)
    return [tokens[0] for tokens in completion_ids]
"""


def test_what_a_reward_logs_stands_beside_the_runs_own_figures(flags):
    Path("mine.py").write_text(LOGGING)
    run = launch.train("grpo", **flags | {"reward": "mine.py:mine", "max_steps": 3})
    assert launch.curve(run, "epoch") == [0, 0.5, 1] and launch.curve(run, "earlier") == [0, 1, 2]
    assert launch.curve(run, "logged_loss") == [2] * 3 != launch.curve(run, "loss")
    assert all(line["echo"] == line["completion"] for line in tiny.read(run / "completions.jsonl"))


@pytest.mark.parametrize(
    ("method", "value", "options", "steps", "cause"),
    [
        ("grpo", "None", {"beta": 0.1, "max_steps": 1}, 1, "every reward was None"),
        ("ppo", "None", {"max_idle_rollouts": 2}, 2, "every reward was None"),
        ("grpo", "tokens[0]", {"mask_truncated": True, "max_steps": 2}, 2, "--mask-truncated masks them all"),
        ("grpo", "0", {}, 4, "all earned the same"),
    ],
)
def test_a_run_that_can_learn_nothing_stops_without_a_model(flags, llama, capsys, method, value, options, steps, cause):
    Path("mine.py").write_text(f"def mine(completion_ids, **_):\n    return [{value} for tokens in completion_ids]")
    flags |= {"model": llama, "reward": "mine.py:mine", "max_new_tokens": 1} | options
    assert cause in launch.refusal(capsys, "train", method, output_dir="run", **flags)
    assert launch.curve("run", "with_gradient") == [0] * steps and not Path("run/model").exists()


def test_a_run_that_has_learnt_goes_on_past_equal_rewards_and_says_so(flags, capsys):
    source = "def mine(completion_ids, trainer_state, **_):\n    return [{} for tokens in completion_ids]\n"
    Path("mine.py").write_text(source.format("tokens[0] * (trainer_state.global_step == 0)"))
    Path("never.py").write_text(source.format("None").replace("mine", "never"))
    command = launch.words("train", "grpo", **flags | {"reward": "mine.py:mine"}, max_idle_rollouts=2, output_dir="run")
    launch.main([*command, "--reward", "never.py:never"])
    said = capsys.readouterr().out
    assert "Step 2 learns nothing" in said and "The reward never has been None" in said
    assert launch.record("run")["finished"]
