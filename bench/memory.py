"""Checks memory against real runs.

python bench/memory.py plan      # what `frictive plan` calculates, beside what a run takes
python bench/memory.py loading   # each of two ranks' peak while it loads a model of half a billion weights
"""

import ctypes
import json
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

import machine
import random_model
from frictive import distributed
from frictive.config import Settings
from frictive.data import samples
from frictive.methods import FAAF
from frictive.models.size import Size
from frictive.parallel.plan import GIB, Machine, Plan
from frictive.trainer.job import prepare

RUNS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 0, "HuggingFaceTB/SmolLM2-360M-Instruct": 16}  # with LoRA's rank


class Mallinfo(ctypes.Structure):
    _fields_ = (("fields", ctypes.c_size_t * 10),)


def bytes_in_use() -> int:
    """What is allocated and not freed. A CPU's resident size also counts the gaps between."""
    if machine.DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    fields = mallinfo().fields
    return fields[4] + fields[7]  # hblkhd and uordblks


def planned_and_taken(model: str, lora_r: int, folder: str) -> dict[str, Any]:
    from frictive.trainer.run import train

    settings = Settings(model, samples.TRAIN, output_dir=Path(folder), max_steps=3, batch_size=6, lora_r=lora_r)
    job, readings = prepare(FAAF(), settings, []), [bytes_in_use()]

    def watch() -> None:
        while True:
            readings.append(bytes_in_use())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    train(job)
    tokens = max(json.loads(line)["tokens_computed"] for line in Path(folder, "metrics.jsonl").read_text().splitlines())
    itemsize = 4 if job.settings.precision == "fp32" else 2
    plan = Plan(Size.of(job.source.config, settings), Machine(1, 0, machine.DEVICE.type), job.ds, itemsize)
    planned = replace(plan, replicated=True, max_tokens=tokens).parts.total
    figures = {"planned": planned, "taken": max(readings) - readings[0], "resident": distributed.peak_bytes()}
    return {"lora_r": lora_r, "tokens": tokens} | {f"{name}_gib": round(n / GIB, 2) for name, n in figures.items()}


def loading(folder: str) -> dict[str, Any]:
    bf16_bytes = random_model.save(Path(folder, "model"), shape="odd", layers=2)
    model_bytes = bf16_bytes * (2 if distributed.usual_precision() == "fp32" else 1)
    launcher = machine.python(2)
    flags = f"--model model --data {samples.TRAIN} --lora-r 8 --max-steps 1 --batch-size 2"
    recipe = [Path(__file__).resolve().parents[1] / "recipes/faaf.py", "--output-dir=run", "--cache-dir=cache"]
    subprocess.run([*launcher, *recipe, *flags.split()], cwd=folder, check=True)
    record = json.loads(Path(folder, "run/run.json").read_text())
    lines = map(json.loads, Path(folder, "run/metrics.jsonl").read_text().splitlines())
    return {
        "model_gib": round(model_bytes / GIB, 2),
        "weights_whole": record["weights_whole"],
        "peak_while_loading_gib": [round(peak / GIB, 2) for peak in record["load_peak_bytes"]],
        "losses": [line["loss"] for line in lines],
    }


def main(check: Literal["plan", "loading"], /) -> None:
    results = {}
    for name, lora_r in RUNS.items() if check == "plan" else [("2 layers of width 2880", 8)]:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as process:
            work = (planned_and_taken, name, lora_r) if check == "plan" else (loading,)
            results[name] = process.submit(*work, folder).result()
        print(name, results[name])
    machine.save(machine.RESULTS / f"memory-{check}-{machine.DEVICE.type}.json", {"results": results})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
