"""Times training steps of Frictive and of TRL on the same model, rows, batch and precision.

    python bench/race.py --method faaf --data rows.jsonl

Each contestant runs in a process of its own, one after the other. Both have the reference precomputed and no
activation checkpointing, and keep freed memory. TRL runs at each of `--trl-micro-batches`, and its fastest counts.
"""

import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

import machine
from frictive.data import forms, friction, samples
from frictive.data.row import Row
from frictive.data.sources import read_rows
from frictive.errors import UnusableRow
from frictive.methods import METHODS
from frictive.training import ranks
from frictive.training.settings import DEMO_MODEL, Settings
from frictive.training.source import Source

PRECISION: Literal["bf16", "fp32"] = "bf16" if machine.DEVICE.type == "cuda" else "fp32"
LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Race:
    method: Literal["faaf", "dpo"] = "faaf"
    data: str = samples.TRAIN
    model: str = DEMO_MODEL
    name: str = "sample"
    """Names the data in the result's file."""
    steps: int = 4
    """Timed steps. One more comes first, to warm up."""
    batch_size: int = 8
    lora_r: int = 0
    max_length: int = 1024
    """Longer rows are left out, since the two shorten them differently."""
    trl_micro_batches: tuple[int, ...] = (1, 2)
    lend_onednn: bool = False
    """Also run TRL's fastest with Frictive's CPU matrix product, to show what is left of the lead without it."""
    subclass: bool = False
    """Also run TRL's trainer as examples/trl_dpo.py subclasses it."""
    seed: int = 0
    results: Path = machine.RESULTS


@dataclass(frozen=True)
class Result:
    seconds: list[float]
    losses: list[float]
    peak_bytes: int

    @property
    def step_seconds(self) -> float:
        return float(np.median(self.seconds[1:]))


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.get_device_module(machine.DEVICE).synchronize()
        self.seconds.append(time.perf_counter() - self.began)


def trainer_arguments(folder: Path) -> dict[str, Any]:
    """TRL at its fastest."""
    return {
        "output_dir": str(folder / "trl"),
        "num_train_epochs": 1,
        "gradient_checkpointing": False,
        "bf16": PRECISION == "bf16",
        "optim": "adamw_torch_fused",
        "use_cpu": machine.DEVICE.type == "cpu",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }


def draw(race: Race) -> list[Row]:
    """Shuffled rows that Frictive neither skips nor shortens."""
    method, encoder = METHODS[race.method](), Source.find(race.model).encoder(race.max_length)
    rows = list(read_rows(race.data, method.columns))
    random.Random(race.seed).shuffle(rows)
    drawn = []
    for row in rows:
        with suppress(UnusableRow):
            if not any(sequence.shortened for sequence in method.sequences(row, encoder).values()):
                drawn.append(row)
        if len(drawn) == (race.steps + 1) * race.batch_size:
            return drawn
    sys.exit(f"{race.data} has only {len(drawn)} usable rows. Lower --steps.")


def frictive(race: Race, rows: list[Row], folder: Path) -> Result:
    from datasets import Dataset

    from frictive.training.job import prepare
    from frictive.training.run import train

    Dataset.from_list([row.fields for row in rows]).to_parquet(folder / "rows.parquet")
    settings = Settings(
        model=race.model,
        data=str(folder / "rows.parquet"),
        max_length=race.max_length,
        output_dir=folder / "run",
        cache_dir=folder / "cache",
        batch_size=race.batch_size,
        shuffle=False,
        lora_r=race.lora_r,
        learning_rate=LEARNING_RATE,
        precision=PRECISION,
    )
    train(prepare(METHODS[race.method](), settings, []))
    lines = [row.fields for row in read_rows(str(folder / "run" / "metrics.jsonl"), [])]
    return Result([line["seconds"] for line in lines], [line["loss"] for line in lines], ranks.peak_bytes())


def as_pairs(row: Row, method: str) -> list[dict[str, Any]]:
    """TRL has no FAAF. IPO on the conditioned and the unconditioned pair scores the same four sequences."""
    pair = forms.pair(row)
    plain = {"prompt": pair.prompt if isinstance(pair.prompt, str) else pair.prompt.messages} | pair.replies
    if method == "dpo":
        return [plain]
    return [plain | {side: forms.said(friction.intervention(row, side).conditioned) for side in forms.SIDES}, plain]


def trl(race: Race, rows: list[Row], folder: Path, micro_batch: int, change: str = "") -> Result:
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    from frictive.training import cpu

    pairs = [pair for row in rows for pair in as_pairs(row, race.method)]
    dtype = torch.bfloat16 if race.lora_r and PRECISION == "bf16" else torch.float32  # what trains needs fp32 masters
    model = AutoModelForCausalLM.from_pretrained(race.model, dtype=dtype, device_map=machine.DEVICE)
    lora = LoraConfig(r=race.lora_r, lora_alpha=2 * race.lora_r, target_modules="all-linear") if race.lora_r else None
    cpu.keep_freed_memory()
    if change == "oneDNN":
        cpu.use_onednn(model)
    config = DPOConfig(
        **trainer_arguments(folder),
        loss_type=["ipo" if race.method == "faaf" else "sigmoid"],
        beta=0.5 if race.method == "faaf" else 0.1,
        max_length=race.max_length,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=race.batch_size * len(pairs) // len(rows) // micro_batch,
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        precompute_ref_log_probs=True,
    )
    stopwatch = Stopwatch()
    sys.path.append(str(Path(__file__).parents[1] / "examples"))
    kind = import_module("trl_dpo").TreeDPOTrainer if change == "subclass" else DPOTrainer
    trainer = kind(model, args=config, train_dataset=Dataset.from_list(pairs), callbacks=[stopwatch], peft_config=lora)
    trainer.train()
    return Result(
        stopwatch.seconds, [line["loss"] for line in trainer.state.log_history if "loss" in line], ranks.peak_bytes()
    )


def main(race: Race) -> None:
    rows = draw(race)

    def run(contestant: Any, *options: Any) -> Result:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            return process.submit(contestant, race, rows, Path(folder), *options).result()

    ours = run(frictive)
    theirs = {size: run(trl, size) for size in race.trl_micro_batches}
    fastest = min(theirs, key=lambda size: theirs[size].step_seconds)
    results = {"frictive": ours} | {f"trl, micro-batch {size}": result for size, result in theirs.items()}
    if race.lend_onednn:
        results[f"trl, micro-batch {fastest}, with oneDNN"] = run(trl, fastest, "oneDNN")
    if race.subclass:
        results["trl, with the example subclass"] = run(trl, race.batch_size, "subclass")

    # FAAF and its stand-in, or two adapters drawn at random, give one loss only until the first update.
    compared = 1 if race.method == "faaf" or race.lora_r else None
    for name, result in results.items():
        tolerance = 1e-4 if PRECISION == "fp32" else 0.05
        np.testing.assert_allclose(result.losses[:compared], ours.losses[:compared], atol=tolerance, err_msg=name)
        ratio = result.step_seconds / ours.step_seconds
        print(f"{name:<45}{result.step_seconds:7.2f} s a step {ratio:6.2f}× {result.peak_bytes / 2**30:6.1f} GiB")
    machine.save(
        race.results / f"race-{race.method}-{race.name}-{machine.DEVICE.type}.json",
        {
            "race": asdict(race) | {"data": Path(race.data).name, "results": None, "precision": PRECISION},
            "speed_up": theirs[fastest].step_seconds / ours.step_seconds,
            "results": {name: asdict(result) for name, result in results.items()},
        },
    )


if __name__ == "__main__":
    main(tyro.cli(Race, description=__doc__))
