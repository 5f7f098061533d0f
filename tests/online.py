"""Prompts and a reward for the online methods. The reward writes down what it was given."""

import json
import os
import time
from pathlib import Path

import tiny

REWARD = f"{__file__}:low_tokens"
FLAGS = {
    "max_steps": 4,
    "batch_size": 3,
    "group_size": 4,
    "max_new_tokens": 6,
    "learning_rate": 2e-3,
    "no_shuffle": True,
}
ENDS = [2, *range(100, tiny.VOCABULARY, 9)]


def model(folder, **changes):
    """It often ends a completion early."""
    weights = tiny.model(**changes)
    weights.generation_config.eos_token_id = ENDS
    return tiny.save(folder, weights)


def rows():
    """The second prompt's completions all earn the same."""
    return [{"prompt": row["frictive_state"], "scale": index != 1} for index, row in enumerate(tiny.friction_rows(6))]


def value(tokens, scale):
    return scale * sum(token < 500 for token in tokens) / 2


def low_tokens(prompts, completion_ids, scale, trainer_state, **_):
    if Path("slow").exists() and os.environ["RANK"] == "1":
        time.sleep(float(Path("slow").read_text()))
    with Path("seen.jsonl").open("a") as file:
        for prompt, tokens in zip(prompts, completion_ids, strict=True):
            file.write(json.dumps([trainer_state.global_step, prompt, tokens]) + "\n")
    return list(map(value, completion_ids, scale))


def seen(step, prompt):
    return [tokens for at, asked, tokens in tiny.read("seen.jsonl") if (at, asked) == (step, prompt)]
