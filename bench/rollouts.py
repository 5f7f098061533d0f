"""GRPO and PPO on a checkable task: use a given word.

python bench/rollouts.py race --prompt-tokens 1000 --max-new-tokens 64 --steps 2   # whole steps, beside TRL's GRPO
python bench/rollouts.py learn --method ppo --ranks 2 --steps 40                    # the reward, step by step
"""

import json
import random
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median
from typing import Any, Literal

import tyro

import machine
from frictive.data import samples
from frictive.training.settings import DEMO_MODEL

TOPICS = ("the sea", "a forest", "a city", "winter", "a garden", "music", "a journey", "the night")
PROMPTS, GROUP, LEARNING_RATE = 2, 8, 2e-5


@dataclass(frozen=True)
class Options:
    what: tyro.conf.Positional[Literal["race", "learn"]]
    method: Literal["grpo", "ppo"] = "grpo"
    model: str = DEMO_MODEL
    steps: int = 25
    ranks: int = 1
    prompt_tokens: int = 0
    """Text of about this length goes before each request."""
    max_new_tokens: int = 16
    trl_micro_batch: int = 16


def uses_the_word(completions: list, **_: Any) -> list[float]:
    return [float(" was " in completion[0]["content"]) for completion in completions]


def varied(completion_ids: list, **_: Any) -> list[float]:
    """Differs within every group, so that a race leaves no completion out."""
    return [sum(tokens) % 97 / 97 for tokens in completion_ids]


def rows(options: Options) -> list[dict]:
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(options.model), random.Random(0)
    lines = [json.loads(line)["frictive_state"] for line in Path(samples.TRAIN).read_text().splitlines()]
    result = []
    for index in range(PROMPTS * options.steps):
        notes = tokenizer.decode(tokenizer.encode(" ".join(rng.sample(lines, len(lines))))[: options.prompt_tokens])
        request = f"{notes}\n\nWrite {'a long story' if notes else 'one sentence'} about {TOPICS[index % len(TOPICS)]}."
        result.append({"prompt": [{"role": "user", "content": request.strip()}]})
    return result


def frictive(options: Options, folder: Path) -> list[dict]:
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(options)))
    flags = {
        "model": options.model,
        "data": folder / "rows.jsonl",
        "output-dir": folder / "run",
        "reward": f"{__file__}:{'varied' if options.what == 'race' else 'uses_the_word'}",
        "batch-size": PROMPTS,
        "group-size": GROUP,
        "learning-rate": LEARNING_RATE,
        "max-new-tokens": options.max_new_tokens,
    }
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={options.ranks}"] * (
        options.ranks > 1
    )
    recipe = Path(__file__).parents[1] / "recipes" / f"{options.method}.py"
    subprocess.run(
        [sys.executable, *launcher, recipe, "--no-shuffle", *(f"--{k}={v}" for k, v in flags.items())], check=True
    )
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def trl(options: Options, folder: Path) -> list[dict]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from frictive.training import cpu
    from peer import Stopwatch, fastest_arguments

    cpu.keep_freed_memory()
    config = GRPOConfig(
        **fastest_arguments(folder / "trl"),
        per_device_train_batch_size=options.trl_micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // options.trl_micro_batch,
        num_generations=GROUP,
        max_completion_length=options.max_new_tokens,
        shuffle_dataset=False,
        learning_rate=LEARNING_RATE,
    )
    stopwatch = Stopwatch()
    trainer = GRPOTrainer(options.model, varied, config, Dataset.from_list(rows(options)), callbacks=[stopwatch])
    trainer.train()
    lengths = [line["completions/mean_length"] for line in trainer.state.log_history if "loss" in line]
    return [{"seconds": s, "completion_length": n} for s, n in zip(stopwatch.seconds, lengths, strict=True)]


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
        lines = {"frictive": frictive(options, Path(folder))}
        if options.what == "race":
            lines["trl"] = process.submit(trl, options, Path(folder)).result()
    kept = ("seconds", "completion_length", "reward")
    result: dict[str, Any] = {
        name: {k: [round(x[k], 3) for x in steps] for k in kept if k in steps[0]} for name, steps in lines.items()
    }
    if options.what == "race":  # the first step warms up
        result["speed_up"] = median(result["trl"]["seconds"][1:]) / median(result["frictive"]["seconds"][1:])
        print(f"TRL's step takes {result['speed_up']:.2f}× as long")
    else:
        rewards = result["frictive"]["reward"]
        print(f"Reward: {mean(rewards[:2]):.2f} in the first two steps, {mean(rewards[-5:]):.2f} in the last five")
    case = f"{options.prompt_tokens}-tokens" if options.what == "race" else f"{options.ranks}-ranks"
    machine.save(
        machine.RESULTS / f"{options.what}-{options.method}-{case}-{machine.DEVICE.type}.json", asdict(options) | result
    )


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
