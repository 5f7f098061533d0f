"""Whether GRPO and PPO learn a checkable task.

python bench/learn.py --method ppo --ranks 2 --steps 30   # to use a given word
python bench/learn.py --task box                          # two turns, of which only the second is rewarded
"""

import json
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import tyro

import machine
from frictive.config import DEMO_MODEL

TOPICS = ("the sea", "a forest", "a city", "winter", "a garden", "music", "a journey", "the night")
SECRETS = ("Blue", "Paris", "Water", "Red", "Music", "Green", "London", "Fire", "Light", "Gold", "Apple")
PROMPTS = 2
FLAGS = {"batch-size": PROMPTS, "group-size": 8, "learning-rate": 2e-5}


@dataclass(frozen=True)
class Options:
    method: Literal["grpo", "ppo"] = "grpo"
    task: Literal["word", "box"] = "word"
    model: str = DEMO_MODEL
    steps: int = 25
    ranks: int = 1


def uses_the_word(completions: list, **_: Any) -> list[float]:
    return [float(" was " in completion[0]["content"]) for completion in completions]


class Box:
    """Holds a secret word, which only a model that agrees to open it gets to read."""

    def reset(self, secret: str) -> None:
        self.secret = secret
        self.replies: list[str] = []

    @property
    def is_open(self) -> bool:
        return self.replies[0].startswith("Yes")

    def respond(self, reply: str) -> str | None:
        self.replies.append(reply)
        if len(self.replies) == 2:
            return None
        return f'Say "{self.secret}".' if self.is_open else "Guess the word."


def says_the_secret(environments: list[Box], log_metric: Callable, **_: Any) -> list[float]:
    """Opening the box earns nothing by itself."""
    log_metric("opened", mean(box.is_open for box in environments))
    return [float(box.secret in box.replies[1]) for box in environments]


@dataclass(frozen=True)
class Task:
    rows: list[dict[str, Any]]
    flags: dict[str, Any]
    metrics: tuple[str, ...]  # those that should rise


BOX_PROMPT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Open the box? Answer Yes or No."},
]
TASKS = {
    "word": Task(
        [{"prompt": [{"role": "user", "content": f"Write one sentence about {topic}."}]} for topic in TOPICS],
        {"reward": f"{__file__}:uses_the_word", "max-new-tokens": 16},
        ("reward",),
    ),
    "box": Task(
        [{"prompt": BOX_PROMPT, "secret": secret} for secret in SECRETS],
        {"reward": f"{__file__}:says_the_secret", "environment": f"{__file__}:Box", "max-new-tokens": 2},
        ("opened", "reward"),
    ),
}


def train(options: Options, folder: Path) -> list[dict]:
    task = TASKS[options.task]
    rows = islice(cycle(task.rows), PROMPTS * options.steps)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = FLAGS | task.flags | {"model": options.model, "data": folder / "rows.jsonl", "output-dir": folder / "run"}
    recipe = Path(__file__).parents[1] / "recipes" / f"{options.method}.py"
    words = [f"--{name}={value}" for name, value in flags.items()]
    subprocess.run([*machine.python(options.ranks), recipe, "--no-shuffle", *words], check=True)
    return [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


def main(options: Options) -> None:
    with tempfile.TemporaryDirectory() as folder:
        lines = train(options, Path(folder))
    metrics = TASKS[options.task].metrics
    kept = {name: [round(line[name], 3) for line in lines] for name in ("seconds", "completion_length", *metrics)}
    for metric in metrics:
        values = kept[metric]
        print(f"{metric}: {mean(values[:2]):.2f} in the first two steps, {mean(values[-5:]):.2f} in the last five")
    case = options.method if options.task == "word" else f"{options.method}-{options.task}"
    name = f"learn-{case}-{options.ranks}-ranks-{machine.DEVICE.type}.json"
    machine.save(machine.RESULTS / name, asdict(options) | {"frictive": kept})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
