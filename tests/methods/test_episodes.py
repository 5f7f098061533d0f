"""Episodes of several turns give the steps of a plain loop over each turn alone, and those of TRL."""

from pathlib import Path

import pytest
import torch
from datasets import Dataset
from torch.nn.utils import parameters_to_vector
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

import episodes
import frictive
import launch
import plain
import tiny
from episodes import ROWS, Counter, call, divide

SHARDED = '{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}'
TURN_TOKENS = 3
RATE = 1e-3
SETTINGS = {"batch_size": 2, "group_size": 3, "max_steps": 2, "learning_rate": RATE, "lr_schedule": "constant"}


def flags():
    """Qwen3's template extends the sequence after a tool call, and rewrites it after a user's message."""
    return SETTINGS | {
        "model": episodes.model("model", "qwen3", episodes.PHRASES),
        "data": tiny.write("rows.jsonl", ROWS),
        "tools": f"{episodes.__file__}:divide",
        "environment": f"{episodes.__file__}:TalkingCounter",
        "reward": f"{episodes.__file__}:recorded",
        "max_turns": 4,
        "max_new_tokens": TURN_TOKENS,
        "max_tokens": 2048,
    }


def turns_alone(tokenizer, episode):
    """Each turn's prompt, as inference would render it, and its tokens."""
    tokens = list(episode["tokens"])
    tools = [divide, Counter().add]
    for index, message in enumerate(episode["messages"]):
        if message["role"] == "assistant":
            history = episode["prompt"] + episode["messages"][:index]
            prompt = tokenizer.apply_chat_template(history, tools=tools, add_generation_prompt=True)["input_ids"]
            length = min([*tokens, 2].index(2) + 1, TURN_TOKENS)
            yield prompt, tokens[:length]
            del tokens[:length]
    assert not tokens


def plain_steps(method, policy, tokenizer, seen):
    """Each step's metrics. One update on a rollout has a ratio of 1, and PPO is run with β = 0 and γ = λ = 1."""
    head = torch.zeros(33, requires_grad=True)
    optimizer = torch.optim.AdamW([*policy.parameters(), head], RATE, weight_decay=0)
    for step in range(SETTINGS["max_steps"]):
        played = [episode for episode in seen if episode["step"] == step]
        rewards = torch.tensor([episode["own"] + sum(episode["tokens"]) % 7 / 7 for episode in played])
        lengths = torch.tensor([len(episode["tokens"]) for episode in played])
        turns = [turn for episode in played for turn in turns_alone(tokenizer, episode)]
        hidden = torch.cat(
            [policy.model(torch.tensor([p + t])).last_hidden_state[0, len(p) - 1 : -1] for p, t in turns]
        )
        drawn = torch.distributions.Categorical(logits=policy.lm_head(hidden))
        logprobs = drawn.log_prob(torch.tensor([token for _, tokens in turns for token in tokens]))
        ratio = (logprobs - logprobs.detach()).exp()
        if method == "grpo":
            groups = rewards.view(2, 3)
            advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
            loss = -(ratio * advantages.flatten().repeat_interleave(lengths)).mean()
        else:
            errors = rewards.repeat_interleave(lengths) - (hidden @ head[:32] + head[32])
            advantages = ((errors - errors.mean()) / errors.std()).detach()
            loss = -(ratio * advantages).mean() + 0.1 * errors.square().mean() / 2
        loss.backward()
        yield {
            "loss": loss.item(),
            "grad_norm": torch.nn.utils.clip_grad_norm_([*policy.parameters(), head], 1.0).item(),
            "entropy": drawn.entropy().mean().item(),
            "reward_std": rewards.std().item(),
            "turns": len(turns) / len(played),
        }
        optimizer.step()
        optimizer.zero_grad()


def assert_equals_plain(run, method, seen):
    policy = AutoModelForCausalLM.from_pretrained("model")
    start = parameters_to_vector(policy.parameters())
    steps = plain_steps(method, policy, AutoTokenizer.from_pretrained("model"), seen)
    for line, expected in zip(tiny.read(Path(run) / "metrics.jsonl"), steps, strict=True):
        assert {name: line[name] for name in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
    trained = parameters_to_vector(AutoModelForCausalLM.from_pretrained(Path(run) / "model").parameters())
    expected = parameters_to_vector(policy.parameters())
    assert (trained - expected).norm() < 0.01 * (expected - start).norm()


def test_the_steps_equal_a_plain_loops_over_each_turn_alone():
    run = launch.train("ppo", **flags(), beta=0, gae_lambda=1)
    seen = episodes.take_recorded()
    assert_equals_plain(run, "ppo", seen)

    messages = [message for episode in seen for message in episode["messages"]]
    assert {message["role"] for message in messages} == {"assistant", "tool", "user"}
    logged = tiny.read(run / "completions.jsonl")[0]
    assert logged["prompt"] == seen[0]["prompt"] and logged["prompt"][0]["content"].endswith(". Start at 0.")
    assert logged["messages"][: len(seen[0]["messages"])] == seen[0]["messages"]

    tokenizer = AutoTokenizer.from_pretrained("model")  # some reasoning is gone from a later prompt
    think = tokenizer.convert_tokens_to_ids(episodes.PHRASES[0])
    by_episode = [list(turns_alone(tokenizer, episode)) for episode in seen]
    assert any(think in turns[0][1] and think not in turns[-1][0] for turns in by_episode if len(turns) > 1)


@pytest.mark.slow
def test_so_do_those_of_a_run_that_is_killed_on_two_ranks_and_resumed_on_one():
    Path("ds.json").write_text(SHARDED)
    Path("kill").write_text("1")
    command = launch.words("train", "grpo", **flags(), ds="ds.json", save_every=1, output_dir="run")
    with pytest.raises(AssertionError, match="SIGKILL"):
        launch.commands_on_two_ranks([command])
    before = episodes.take_recorded()

    Path("kill").unlink()
    launch.main(command)
    assert launch.record("run")["resumed_after_step"] == 1
    assert_equals_plain("run", "grpo", before + episodes.take_recorded())


async def wait(seconds: float) -> str:
    """Waits.

    Args:
        seconds: How long.
    """
    return f"Waited {seconds}."


@pytest.mark.filterwarnings("ignore")
def test_trls_tools_and_environment_give_trls_messages_and_steps(monkeypatch):
    folder = episodes.model("model", "qwen2_5")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    scripts = [
        [call("add", amount=2), call("divide", a=1, b=0), "Two."],
        [call("add", amount=1) + "\n" + call("wait", seconds=0), call("nothing"), call("add", size=1), "One."],
        ["No."],
    ]
    scripts = [[[*tokenizer.encode(turn), 2] for turn in script] for script in scripts]
    given = []

    def brief(prompts, completions, environments, **_):
        given.append((prompts, completions, [counter.count for counter in environments]))
        return [-len(messages) / 4 for messages in completions]

    episodes.Scripted(lambda key: scripts[key.episode % 3][key.turn]).install(monkeypatch)
    own = {"tools": [divide, wait], "environment": Counter, "reward": brief, "shuffle": False}
    run = frictive.train("grpo", model=folder, data=ROWS, **SETTINGS, **own)

    class Replaying(GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_, **__):
            turn = tokenizer.decode(prompt_ids[0]).count("<|im_start|>assistant") - 1
            return [script[turn] for script in scripts * 2 if turn < len(script)], None, None

    config = GRPOConfig(
        "trl",
        per_device_train_batch_size=6,
        num_generations=3,
        max_completion_length=1024,
        shuffle_dataset=False,
        max_steps=2,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
    )
    trainer = Replaying(folder, brief, config, Dataset.from_list(ROWS), tools=own["tools"], environment_factory=Counter)
    trainer.train()
    assert given[:2] == given[2:]
    for key in ("loss", "grad_norm", "reward", "reward_std", "entropy"):
        expected = [line[key] for line in trainer.state.log_history if key in line]
        assert [line[key] for line in run.metrics] == pytest.approx(expected, rel=1e-4, abs=1e-5), key


def test_a_reward_model_rates_the_whole_conversation():
    folder = tiny.save("model", tiny.model())
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1, pad_token_id=0)
    rater = tiny.save("rater", model)

    class Curious:
        def reset(self): ...

        def respond(self, reply):
            return "Why?"

    settings = {"max_turns": 2, "max_new_tokens": 3, "max_steps": 1, "batch_size": 1, "group_size": 2}
    run = frictive.train("ppo", model=folder, data=ROWS, environment=Curious, reward=rater, **settings)
    for line in tiny.read(run.output_dir / "completions.jsonl"):
        *rated, unread = line["prompt"] + line["messages"]
        assert len(rated) == 4 and unread["content"] == "Why?"
        expected = model(**tiny.tokenizer().apply_chat_template(rated, return_tensors="pt")).logits
        assert list(line["rewards"].values()) == pytest.approx([expected.item()], abs=1e-4)


SCORER = """
def score(prompt, reply, row):
    return {"intervened": "?" in reply, "risk": prompt[-1]["content"].endswith("Start at 0.")}
"""


def test_fpo_rates_the_first_reply_to_the_user_after_the_prompt_that_the_model_saw(monkeypatch):
    folder = episodes.model("model", "qwen2_5")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    scripts = [[call("add", amount=1), "Are you sure?", "Fine."], ["Fine.", "Are you sure?", "Are you sure?"]]
    episodes.Scripted(lambda key: [*tokenizer.encode(scripts[key.episode][key.turn]), 2]).install(monkeypatch)
    Path("mine.py").write_text(SCORER)
    settings = {"max_turns": 3, "max_steps": 1, "batch_size": 1, "group_size": 2, "scorer": "mine.py:score"}
    run = frictive.train("grfr", model=folder, data=ROWS, environment=episodes.TalkingCounter, **settings)
    asked, agreed = (line["rewards"]["friction"] for line in tiny.read(run.output_dir / "completions.jsonl"))
    assert asked > agreed and run.metrics[0]["turns"] == 3


def test_dynamic_sampling_fills_the_step_with_groups_that_have_advantages(llama):
    rows = [{"prompt": f"Row {index}:", "varies": index % 3 == 0} for index in range(12)]
    seen = []

    def reward(prompts, completion_ids, varies, trainer_state, **_):
        values = [float(tokens[0] * flag) for tokens, flag in zip(completion_ids, varies, strict=True)]
        seen.extend(zip(prompts, completion_ids, values, strict=True))
        return values

    settings = {"batch_size": 3, "group_size": 2, "max_new_tokens": 4, "max_steps": 1, "shuffle": False}
    run = frictive.train("grpo", model=llama, data=rows, reward=reward, dynamic_sampling=True, **settings)
    [line] = run.metrics
    assert line["with_gradient"] == 1 and line["prompts_sampled"] == len({prompt for prompt, *_ in seen}) > 3
    assert line["reward"] == pytest.approx(sum(value for *_, value in seen) / len(seen))

    kept = [completion for completion in seen if completion[2]][:6]
    rewards = torch.tensor([value for *_, value in kept]).view(3, 2)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    policy = AutoModelForCausalLM.from_pretrained(llama)
    terms = [
        advantage * plain.logprobs(policy, tiny.tokenizer().encode(prompt) + tokens)[-len(tokens) :]
        for (prompt, tokens, _), advantage in zip(kept, advantages.flatten(), strict=True)
    ]
    torch.cat(terms).mean().backward()
    assert line["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1).item(), rel=1e-4)


def test_dynamic_sampling_gives_up_after_its_rounds(llama):
    settings = {"batch_size": 2, "max_new_tokens": 1, "max_steps": 1, "max_sampling_rounds": 3}
    run = frictive.train("grpo", model=llama, data=ROWS, reward="finished", dynamic_sampling=True, **settings)
    assert (run.metrics[0]["prompts_sampled"], run.metrics[0]["with_gradient"]) == (6, 0)
