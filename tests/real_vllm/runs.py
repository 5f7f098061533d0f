"""Short runs whose every update moves the policy far, so that a sampler with old weights or an old cache shows."""

import time
from pathlib import Path

import pytest

import launch
import online
import tiny

SHAPE = {"hidden_size": 64, "head_dim": 32}  # vLLM has no attention for narrower heads
STEPS = 3
ROUNDING = 1e-4
DIALOGUE = {"environment": f"{__file__}:Colleague", "max_turns": 3, "max_new_tokens": 3}


class Colleague:
    """It takes its time over some replies, so that turns reach vLLM while others are under way."""

    def reset(self, **_):
        pass

    def respond(self, reply):
        time.sleep(len(reply) % 3 / 50)
        return "Why?"


def flags(model, **changes):
    """Every step has the same prompts, and they are long enough for vLLM to cache."""
    rows = [{"prompt": row["prompt"], "scale": 1} for row in tiny.friction_rows(3)]
    own = {"model": model, "data": tiny.write("rows.jsonl", rows), "reward": online.REWARD, "precision": "fp32"}
    return online.FLAGS | own | {"max_steps": STEPS, "learning_rate": 1e-2, "temperature": 0.8} | changes


def sharded():
    """A DeepSpeed file with which no weight stays whole."""
    Path("sharded.json").write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}')
    return "sharded.json"


def assert_vllm_follows_the_policy(run, tolerance=ROUNDING):
    assert min(launch.curve(run, "grad_norm")) > 0
    assert launch.curve(run, "sampler_gap") == pytest.approx([0] * STEPS, abs=tolerance), run
