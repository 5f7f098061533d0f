"""Estimates an H100's time for a training step without a GPU: ours beside `transformers` with Liger.

    python bench/estimate.py --method faaf --data rows.jsonl --name delidata

Both sides take real steps on the same rows with Llama-3-8B's shape, on the simulated GPU with its arithmetic switched
off. The counts are exact. The times follow from them by the assumptions in cost_model.py, and are estimates.
"""

# ruff: noqa: E402
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import simulated_gpu

simulated_gpu.install()

from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
import tyro

import cost_model
import machine
from estimate_sides import Frictive, Peer, Setup, in_new_process, join_fake_group
from frictive.cli.methods import method_named
from frictive.config import DEMO_MODEL, Settings
from frictive.data import samples
from frictive.data.chunks import chunks
from frictive.data.example import Example
from frictive.models.source import Source
from race_options import Race
from race_rows import draw
from shapes import llama_config
from simulated_gpu import dry_run, events
from simulated_gpu.placement import memory

TOTALS = ("seconds", "host_seconds", "gather_seconds", "flops", "bytes", "collective_bytes", "launches", "syncs")
PEER_MEMORY = 0.95  # the share of the GPU that the peer may fill; our plan stops at 0.9


@dataclass(frozen=True)
class Options:
    method: Literal["faaf", "dpo", "sft"] = "faaf"
    data: str = samples.TRAIN
    name: str = "sample"
    """Names the data in the result's file."""
    tokenizer: str = DEMO_MODEL
    lora_ranks: tuple[int, ...] = (0, 16)
    """0 trains all weights, on 8 GPUs. LoRA runs on one."""
    batch_size: int = 8
    """Rows that each GPU takes in a step."""
    steps: int = 3
    """Counted steps. One more comes first, in which the optimiser's state is made."""
    shape: str = "llama-3-8b"
    layers: int = 32
    max_length: int = 2048
    """Longer rows are left out."""
    results: Path = machine.RESULTS


def count(setup: Setup, steps: list[list[Example]], peer_tokens: int | None = None) -> dict[str, Any]:
    """One side's mean cost of a step on the first GPU. With `peer_tokens`, the peer's, in micro-batches that large."""
    join_fake_group(setup.gpus)
    side = Peer(setup, peer_tokens) if peer_tokens else Frictive(setup, steps)
    cost, micro_batches = cost_model.Cost(setup.gpus), 0
    with dry_run.without_values():
        side.prepare(steps[0][:1])[0]()
        torch.cuda.reset_peak_memory_stats()
        for examples in steps[1:]:
            step, size = side.prepare(examples)
            micro_batches += size
            with events.listening(cost):
                step()
            cost.end_step()
    counted = len(steps) - 1
    totals = {name: getattr(cost, name) for name in TOTALS} | {"micro_batches": micro_batches}
    largest = {name: round(seconds / counted, 5) for name, seconds in cost.device_seconds.most_common(12)}
    return {name: total / counted for name, total in totals.items()} | {"peak_bytes": memory.peak, "largest": largest}


def fastest_peer(setup: Setup, steps: list[list[Example]]) -> dict[str, Any]:
    """Its largest micro-batch that fits without checkpointing, to within a tenth."""
    lengths = [sum(len(s.tokens) for example in step for s in example.sequences.values()) for step in steps]
    tokens, allowed = max(lengths), PEER_MEMORY * memory.capacity
    while (result := in_new_process(count, setup, steps, tokens))["peak_bytes"] > allowed:
        if result["micro_batches"] == len(steps[0]):
            sys.exit("The peer needs checkpointing for a single row. Lower --max-length.")
        tokens = int(tokens * min(0.9, allowed / result["peak_bytes"]))
    return result


def main(options: Options) -> None:
    memory.is_limited = False  # the search for the peer's micro-batch needs to know by how much one is too large
    method = method_named("estimate", [options.method])[0]()
    drawing = {name: getattr(options, name) for name in ("data", "steps", "batch_size", "max_length")}
    rows = draw(Race(model=options.tokenizer, **drawing), method)
    encoder = Source.find(options.tokenizer).encoder(options.max_length)
    steps = list(chunks((method.encode(row, encoder) for row in rows), options.batch_size))
    results = {}
    for rank in options.lora_ranks:
        settings = Settings(lora_r=rank, precision="bf16", batch_size=options.batch_size, learning_rate=1e-6)
        setup = Setup(llama_config(options.shape, options.layers), method, settings, gpus=1 if rank else 8)
        sides = {"frictive": in_new_process(count, setup, steps), "peer": fastest_peer(setup, steps)}
        speed_up = sides["peer"]["seconds"] / sides["frictive"]["seconds"]
        title = f"LoRA rank {rank}" if rank else "all weights"
        results[title] = sides | {"estimated_speed_up": speed_up}
        print(f"{options.method}, {options.name}, {title}: an estimated {speed_up:.2f}× the peer's speed")
        for name, side in sides.items():
            print(
                f"  {name:<9}{1000 * side['seconds']:6.0f} ms estimated, the host busy for"
                f" {1000 * side['host_seconds']:.0f}. Counted: {side['flops'] / 1e12:.0f} TFLOP,"
                f" {side['bytes'] / 1e9:.0f} GB, {side['launches']:.0f} launches, {side['syncs']:.0f} waits,"
                f" {side['micro_batches']:.1f} micro-batches, {side['peak_bytes'] / 2**30:.1f} GiB at the peak"
            )
    described = asdict(options) | {"data": Path(options.data).name, "results": None}
    path = options.results / f"estimate-{options.method}-{options.name}.json"
    machine.save(path, {"options": described, "results": results})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
