"""Runs one side of a race as a command, and reads what it measured."""

import json
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean
from typing import Any

import machine
from race_options import Race

LEARNING_RATE = 1e-6


@dataclass(frozen=True)
class Result:
    """`commands` has an item for each command. The other lists have one for each step of the first command."""

    seconds: list[float]
    losses: list[float]
    peak_bytes: int
    share_of_peak_flops: float | None
    completion_lengths: list[float | None]
    sampling_seconds: list[float | None]  # the part of each step
    tokens_flat: list[int | None]
    tokens_computed: list[int | None]
    commands: list[float]  # seconds, start to end

    @property
    def step_seconds(self) -> float:
        """The mean of the timed steps. Their rows differ, so a median would leave some work out."""
        return mean(self.seconds[1:])

    @property
    def parts(self) -> dict[str, float]:
        """Seconds in a step of a method that samples. Training is all the rest, with the rewards."""
        steps = [(total, part) for total, part in zip(self.seconds, self.sampling_seconds, strict=True) if part][1:]
        parts = {"sampling": [part for _, part in steps], "training": [total - part for total, part in steps]}
        return {name: mean(seconds) for name, seconds in parts.items() if seconds}


def commands(race: Race, program: list[str], rows: list[dict], betas: list[float | None], **flags: Any) -> Result:
    with tempfile.TemporaryDirectory() as name:
        folder, totals = Path(name), []
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        flags |= {"model": race.model, "data": folder / "rows.jsonl", "cache_dir": folder / "cache"}
        flags |= {"max_length": race.max_length, "learning_rate": LEARNING_RATE, "lora_r": race.lora_r}
        for number, beta in enumerate(betas):
            own = flags | {"output_dir": folder / str(number)} | ({"beta": beta} if beta is not None else {})
            words = [f"--{k.replace('_', '-')}" + ("" if v is True else f"={v}") for k, v in own.items()]
            began = time.perf_counter()
            subprocess.run([*machine.python(race.ranks), *program, *words], check=True)
            totals.append(time.perf_counter() - began)
        lines = [json.loads(line) for line in (folder / "0/metrics.jsonl").read_text().splitlines()]

    def column(name: str) -> list:
        return [line.get(name) for line in lines]

    utilisation = column("share_of_peak_flops")
    return Result(
        seconds=column("seconds"),
        losses=column("loss"),
        peak_bytes=lines[-1]["peak_memory_bytes"],
        share_of_peak_flops=utilisation[0] and mean(utilisation[1:]),
        completion_lengths=column("completion_length"),
        sampling_seconds=column("sampling_seconds"),
        tokens_flat=column("tokens_flat"),
        tokens_computed=column("tokens_computed"),
        commands=totals,
    )
