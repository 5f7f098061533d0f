"""Tools, environments and models for episodes of several turns."""

import json
import os
import signal
from pathlib import Path

import torch

import templates
import tiny
from frictive.rollout.episodes.scheduler import play_all
from frictive.rollout.sampling import Completion

ROWS = [{"prompt": [{"role": "user", "content": f"Count to {goal}."}], "goal": goal} for goal in (2, 3, 5, 7)]


def call(name, **arguments):
    """As Qwen writes it."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def divide(a: int, b: int) -> float:
    """Divides.

    Args:
        a: One number.
        b: Another.
    """
    return a / b


class Counter:
    def reset(self, goal, **_):
        self.goal = goal
        self.count = 0
        return " Start at 0."

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    def get_reward(self):
        return -abs(self.goal - self.count)


class TalkingCounter(Counter):
    def respond(self, reply):
        return None if reply.endswith("[done]") else f"You are at {self.count}."


def recorded(prompts, completions, completion_ids, environments, trainer_state, **_):
    """A reward that writes down what it was given. It kills the process at the step that the file `kill` names."""
    if Path("kill").exists() and Path("kill").read_text() == str(trainer_state.global_step):
        os.kill(os.getpid(), signal.SIGKILL)
    with Path(f"seen-{os.environ.get('RANK', '0')}.jsonl").open("a") as file:
        for prompt, messages, tokens, counter in zip(prompts, completions, completion_ids, environments, strict=True):
            episode = {"prompt": prompt, "messages": messages, "tokens": tokens, "own": counter.get_reward()}
            file.write(json.dumps({"step": trainer_state.global_step} | episode) + "\n")
    return [sum(tokens) % 7 / 7 for tokens in completion_ids]


def take_recorded():
    files = sorted(Path().glob("seen-*.jsonl"))
    lines = [line for file in files for line in tiny.read(file)]
    for file in files:
        file.unlink()
    return lines


PHRASES = ["<think>\nhm\n</think>\n\n", "[so]", "[done]", call("add", amount=2), call("divide", a=1, b=0)]


def model(folder, template, phrases=(), **changes):
    """Random weights. Each of `phrases` is one token, and the model draws nothing but those and its stop token."""
    tokenizer = tiny.tokenizer((templates.FOLDER / f"{template}.jinja").read_text())
    tokenizer.add_tokens(list(phrases) or ["<tool_call>", "</tool_call>"])
    weights = tiny.model(vocab_size=len(tokenizer), **changes)
    if phrases:
        with torch.no_grad():  # the first feature is the same everywhere, so it serves the head as a bias
            weights.model.embed_tokens.weight[:, 0] = 3
            weights.lm_head.weight[:, 0] = 0
            weights.lm_head.weight[tokenizer.convert_tokens_to_ids(phrases), 0] = 8
            weights.lm_head.weight[tokenizer.eos_token_id, 0] = 8.25
    weights.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Scripted:
    """A sampler that gives `script(key)`, as tokens, cut at the request's limit. A step finishes one turn."""

    def __init__(self, script):
        self.script = script
        self.queued = []
        self.answered = []
        self.released = []

    def submit(self, requests):
        self.queued += requests

    def step(self):
        self.answered.append(request := self.queued.pop(0))
        return {request.key: Completion(self.script(request.key)[: request.max_new_tokens])}

    def release(self, episode):
        self.released.append(episode)

    def install(self, monkeypatch):
        """In place of the run's own."""
        monkeypatch.setattr(
            "frictive.trainer.feeds.episodes.play_all", lambda plays, _, **how: play_all(plays, self, **how)
        )
        return self
