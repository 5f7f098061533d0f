"""Whether GRPO and PPO learn a checkable task, which is to use a given word.

python bench/learn.py --method ppo --ranks 2 --steps 30
"""

import json
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import tyro

import machine
from frictive.config import DEMO_MODEL

TOPICS = ("the sea", "a forest", "a city", "winter", "a garden", "music", "a journey", "the night")
PROMPTS = 2
FLAGS = {"batch-size": PROMPTS, "group-size": 8, "learning-rate": 2e-5, "max-new-tokens": 16}


@dataclass(frozen=True)
class Options:
    method: Literal["grpo", "ppo"] = "grpo"
    model: str = DEMO_MODEL
    steps: int = 25
    ranks: int = 1


def uses_the_word(completions: list, **_: Any) -> list[float]:
    return [float(" was " in completion[0]["content"]) for completion in completions]


def train(options: Options, folder: Path) -> list[dict]:
    requests = (f"Write one sentence about {topic}." for topic in islice(cycle(TOPICS), PROMPTS * options.steps))
    rows = [{"prompt": [{"role": "user", "content": request}]} for request in requests]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = FLAGS | {"model": options.model, "reward": f"{__file__}:uses_the_word"}
    flags |= {"data": folder / "rows.jsonl", "output-dir": folder / "run"}
    recipe = Path(__file__).parents[1] / "recipes" / f"{options.method}.py"
    words = [f"--{name}={value}" for name, value in flags.items()]
    subprocess.run([*machine.python(options.ranks), recipe, "--no-shuffle", *words], check=True)
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lines = train(options, Path(folder))
    kept = {name: [round(line[name], 3) for line in lines] for name in ("seconds", "completion_length", "reward")}
    rewards = kept["reward"]
    print(f"Reward: {mean(rewards[:2]):.2f} in the first two steps, {mean(rewards[-5:]):.2f} in the last five")
    name = f"learn-{options.method}-{options.ranks}-ranks-{machine.DEVICE.type}.json"
    machine.save(machine.RESULTS / name, asdict(options) | {"frictive": kept})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
