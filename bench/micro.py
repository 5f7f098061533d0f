"""Times forward plus backward, and measures peak memory, for the head, each loss and tree attention.

    python bench/micro.py

Every contestant's value and gradients are compared with Frictive's before it is timed.
"""

import os
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import accumulate, product
from pathlib import Path
from statistics import median
from typing import Literal

import torch
import tyro
from matplotlib.figure import Figure
from torch import Tensor

import contestants
import machine
from contestants import Problem
from frictive import allocator
from machine import DEVICE
from shapes import SHAPES

ON_GPU = DEVICE.type == "cuda"
Operation = Literal["head", "frozen head", "faaf", "dpo", "ipo", "grpo", "attention"]


@dataclass(frozen=True)
class Options:
    shapes: tuple[str, ...] = tuple(SHAPES)[2:6] if ON_GPU else tuple(SHAPES)[:2]
    """Any of smollm2-135m, odd-small, llama-3-8b, qwen3-32b, 131k, odd and toy."""
    operations: tuple[Operation, ...] = ("head", "frozen head", "faaf", "dpo", "ipo", "grpo", "attention")
    dtype: Literal["float32", "bfloat16", "float16"] = "bfloat16" if ON_GPU else "float32"
    only: tuple[str, ...] = ()
    """Run these peers alone."""
    repeats: int = 10 if ON_GPU else 3
    """With 0, only memory is measured."""
    output: Path | None = None
    """The JSON file; the plot goes beside it. By default, under bench/results."""


def answer(function: Callable[[], Tensor], leaves: list[Tensor]) -> list[Tensor]:
    value = function()
    results = [value.detach(), *torch.autograd.grad(value, leaves)]
    torch.get_device_module(DEVICE).synchronize()
    return results


def with_peak(function: Callable[[], Tensor], leaves: list[Tensor]) -> tuple[list[Tensor], int]:
    """The answer, and the most bytes that were held beyond the inputs and their gradients."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before, results = torch.cuda.memory_allocated(), answer(function, leaves)
        peak = torch.cuda.max_memory_allocated() - before
    else:
        with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
            results = answer(function, leaves)
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return results, peak - sum(leaf.nbytes for leaf in leaves)


def measure(problem: Problem, options: Options) -> dict[str, dict[str, float]]:
    chosen = {k: v for k, v in problem.contestants.items() if k == "frictive" or k in (options.only or [k])}
    expected, peaks = [], {}
    for name, function in list(chosen.items()):
        try:
            if options.repeats:
                answer(function, problem.leaves)  # compiles
            results, peaks[name] = with_peak(function, problem.leaves)
        except (ImportError, RuntimeError) as error:  # a missing back end, or too little memory
            if name == "frictive":
                raise
            print(f"  {name} did not run: {error!s:.200}")
            del chosen[name]
            continue
        expected = expected or results
        for ours, theirs in zip(expected, results, strict=True):
            error_size = (theirs.float() - ours.float()).norm() / ours.float().norm()
            if not error_size < (1e-4 if options.dtype == "float32" else 3e-2):
                raise SystemExit(f"{name} and frictive disagree by {error_size:.2g}")
    seconds: dict[str, list[float]] = {name: [] for name in chosen}
    for _, (name, function) in product(range(options.repeats), chosen.items()):  # in turns, so drift hits all alike
        began = time.perf_counter()
        answer(function, problem.leaves)
        seconds[name].append(time.perf_counter() - began)
    return {
        name: {"ms": round(1000 * median(seconds[name] or [0]), 2), "mib": round(peaks[name] / 2**20, 1)}
        for name in chosen
    }


def plot(results: dict[str, dict[str, dict[str, float]]], title: str, path: Path) -> None:
    names = list(dict.fromkeys(name for result in results.values() for name in result))
    figure = Figure(figsize=(11, 1.5 + 0.11 * len(names) * len(results)), layout="constrained")
    figure.suptitle(title, fontsize=9)
    for axes, key in zip(figure.subplots(1, 2, sharey=True), ("ms", "mib"), strict=True):
        for index, name in enumerate(names):
            bars = [
                (row + index / (len(names) + 1), r[name][key]) for row, r in enumerate(results.values()) if name in r
            ]
            axes.barh(*zip(*bars, strict=True), height=1 / (len(names) + 1), label=name)
        axes.set_yticks([row + 0.35 for row in range(len(results))], list(results))
        axes.set_xlabel("forward and backward, ms" if key == "ms" else "peak beyond inputs and gradients, MiB")
    figure.axes[0].invert_yaxis()
    figure.axes[1].legend()
    figure.savefig(path, dpi=80)


def main(options: Options) -> None:
    if unknown := set(options.shapes) - set(SHAPES):
        raise SystemExit(f"No shape is called {unknown.pop()}. There are: {', '.join(SHAPES)}.")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler would announce every start
    allocator.keep_freed_memory()
    results, dtype = {}, getattr(torch, options.dtype)
    for shape, name in product(options.shapes, options.operations):
        build = contestants.attention if name == "attention" else lambda *a, name=name: contestants.loss(name, *a)
        torch.compiler.reset()
        print(f"{name}, {shape}")
        results[f"{name}, {shape}"] = result = measure(build(SHAPES[shape], dtype), options)
        for contestant, figures in result.items():
            ratio = figures["ms"] / (result["frictive"]["ms"] or 1)
            print(f"  {contestant:<24}{figures['ms']:10.1f} ms {ratio:6.2f}× {figures['mib']:9.0f} MiB", flush=True)
    path = options.output or machine.RESULTS / f"kernels-{options.dtype}-{DEVICE.type}.json"
    shapes = {name: asdict(SHAPES[name]) for name in options.shapes}
    machine.save(path, {"dtype": options.dtype, "repeats": options.repeats, "shapes": shapes, "results": results})
    versions = ", ".join(f"{name} {number}" for name, number in machine.versions().items())
    plot(results, f"{machine.hardware()}, {options.dtype}\n{versions}", path.with_suffix(".png"))


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
