"""Races Frictive against TRL on the same model, rows, batch and precision, and checks that the losses agree.

    python bench/race.py --method faaf --data rows.jsonl
    python bench/race.py --method faaf --data rows.jsonl --betas 1 0.5 2 4   # a sweep, in whole commands
    python bench/race.py --method kto --data pairs.jsonl --unpaired
    python bench/race.py --method grpo --data prompts.jsonl --batch-size 2 --trl-micro-batches 4 16
    python bench/race.py --method grpo --turns 6 --batch-size 1 --max-new-tokens 12   # episodes
    .venv-vllm/bin/python bench/race.py --method grpo --vllm --batch-size 2

Each run is a command of its own, one after the other. Both sides keep freed memory and save the model, and neither
checkpoints activations if it fits without. TRL runs at each of `--trl-micro-batches`, with each step's rows sorted by
length, and its fastest counts. On a GPU it has Liger's layers and flash attention.
Some losses cannot be compared here, and are compared in the tests instead: where a method samples, the two sides draw
different completions, and TRL's KTO and ORPO losses depend on its micro-batches.
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import tyro

import local_vllm
import machine
import online
from frictive import distributed
from frictive.cli.methods import FPO, method_named
from frictive.data.chunks import chunks
from frictive.data.row import Row
from frictive.methods import Online
from frictive.models.source import Source
from race_options import Race
from race_rows import dealt_out, draw, for_trl
from race_runs import Result, commands

ROOT = Path(__file__).resolve().parents[1]
BETAS = {
    "faaf": 1.0,
    "dpo": 0.1,
    "ipo": 0.5,
    "fpp": 0.1,
    "ppo": 0.02,
    "far": 0.02,
    "kto": 0.1,
    "simpo": 2.0,
    "orpo": 0.1,
}
COUPLED = ("kto", "orpo")  # in TRL, a row's loss depends on the others in its micro-batch


def contest(race: Race) -> dict[str, Result]:
    kind = method_named("race", [race.method])[0]
    options = online.options(race.method, race.max_new_tokens, race.turns) if issubclass(kind, Online) else {}
    rows, betas = draw(race, kind(**options)), list(race.betas) or [BETAS.get(race.method)]
    if options:
        given = [row.fields for row in rows]
        flags = {"batch_size": race.batch_size * online.GROUP, "max_new_tokens": race.max_new_tokens}
        flags["turns"] = race.turns
        flags |= {"vllm": True} if race.vllm else {}
        options["sampler"] = "vllm" if race.vllm else "builtin"
    else:
        encoder = Source.find(race.model).encoder(race.max_length)
        by_row = [for_trl(row, race.method, encoder) for row in rows]
        steps = [[*chain(*step)] for step in chunks(by_row, race.batch_size)]
        given = [example for step in steps for example in sorted(step, key=lambda example: len(str(example)))]
        flags = {"batch_size": len(steps[0])}
    offline_sizes = (2, 4) if race.method == "kto" else (1, 2)  # its KL estimate needs two rows
    sizes = race.trl_micro_batches or ((online.GROUP // 2, online.GROUP) if options else offline_sizes)
    if uneven := [size for size in sizes if flags["batch_size"] % (size * race.ranks)]:
        sys.exit(f"Micro-batches of {uneven[0]} do not divide TRL's step of {flags['batch_size']}.")
    # IPO aims at 1/(2β), where FAAF aims at 1/β.
    theirs = [beta and beta / 2 for beta in betas] if race.method == "faaf" else betas

    peer = [str(ROOT / "bench/peer.py")]

    def trl(micro_batch: int, **changes: Any) -> Result:
        return commands(race, peer, given, theirs, method=race.method, micro_batch=micro_batch, **changes, **flags)

    def trl_at_sizes_that_fit(**changes: Any) -> dict[int, Result]:
        fitting = {}
        for size in sizes:
            try:
                fitting[size] = trl(size, **changes)
            except subprocess.CalledProcessError as failure:
                if failure.returncode != machine.OUT_OF_MEMORY:
                    raise
                print(f"TRL runs out of memory with micro-batches of {size}.")
        return fitting

    recipe = [str(ROOT / f"recipes/{race.method}.py")]
    recipe = [str(ROOT / "recipes/fpo.py"), f"--method={race.method}"] if race.method in FPO else recipe
    reward = [f"--reward={online.__file__}:varied"] if options else []
    in_order = {"batch_size": race.batch_size, "no_shuffle": True, "no_group_by_prompt": True}

    def frictive(program: list[str], rows: list[Row], **changes: Any) -> Result:
        settings = in_order | options | changes | {"no_save_last": True}  # TRL saves no checkpoint here
        return commands(race, program + reward, [row.fields for row in rows], betas, **settings)

    results = {"frictive": frictive(recipe, rows)}
    if race.padded:
        results["frictive, padded"] = frictive([str(ROOT / "bench/padded.py"), race.method], rows)
    if race.grouped:
        results["frictive, not grouped"] = frictive(recipe, dealt_out(rows, race))
    by_size = trl_at_sizes_that_fit() or trl_at_sizes_that_fit(checkpointing=True)
    if not by_size:
        sys.exit("TRL does not fit, even with checkpointing. Lower --trl-micro-batches.")
    fastest = min(by_size, key=lambda size: by_size[size].step_seconds)
    results |= {"trl": by_size.pop(fastest)} | {f"trl, micro-batch {size}": result for size, result in by_size.items()}
    for change in race.trl_changes:
        size = race.batch_size // race.ranks if change == "subclass" else fastest
        results[f"trl, {change}"] = trl(size, change=change)
    if race.equal_micro_batches:
        method = kind()
        longest = max(len(seq.tokens) for row in rows for seq in method.encode(row, encoder).sequences.values())
        sequences = fastest * (1 if race.method in ("sft", "kto") else 2)
        results["frictive, equal micro-batches"] = frictive(recipe, rows, max_tokens=sequences * longest)
    return results


def main(race: Race) -> None:
    if race.vllm:
        if race.turns > 1 or not issubclass(method_named("race", [race.method])[0], Online):
            sys.exit("--vllm is for a method that samples, with one turn.")
        os.environ.update(local_vllm.VARIABLES)
    if race.turns > 1 and race.method not in ("grpo", "ppo"):
        sys.exit("--turns is for --method grpo and ppo.")
    if (race.grouped or race.equal_micro_batches) and issubclass(method_named("race", [race.method])[0], Online):
        sys.exit("--grouped and --equal-micro-batches are for a method that does not sample.")
    if race.unpaired and race.method != "kto":
        sys.exit("--unpaired is for --method kto.")
    with tempfile.TemporaryDirectory() as folder:
        results = contest(
            replace(race, model=_with_scalar_head(race.model, folder)) if race.method == "reward" else race
        )
    ours, precision = results["frictive"], distributed.usual_precision()
    # FAAF and IPO in its place, two random adapters, or two orders of rows give one loss only in the first step.
    compared = 1 if race.method == "faaf" or race.lora_r or race.grouped else None
    tolerance = 1e-4 if precision == "fp32" else 0.05
    for name, result in results.items():
        print(
            f"{name:<30}{result.step_seconds:7.2f} s a step {result.step_seconds / ours.step_seconds:5.2f}×"
            f"{sum(result.commands):8.0f} s in all {sum(result.commands) / sum(ours.commands):5.2f}×"
            f"{result.peak_bytes / 2**30:6.1f} GiB"
        )
        for part, seconds in result.parts.items():
            print(f"  {part:<28}{seconds:7.2f} s        {seconds / ours.parts[part]:5.2f}×")
    if not any(ours.completion_lengths) and race.method not in COUPLED:
        for name, result in results.items():
            np.testing.assert_allclose(
                result.losses[:compared], ours.losses[:compared], tolerance, tolerance, True, name
            )
    machine.save(
        race.path,
        {
            "race": asdict(race) | {"data": Path(race.data).name, "results": None, "precision": precision},
            "speed_up": results["trl"].step_seconds / ours.step_seconds,
            "command_speed_up": sum(results["trl"].commands) / sum(ours.commands),
            "results": {name: asdict(result) for name, result in results.items()},
        },
    )


def _with_scalar_head(name: str, folder: str) -> str:
    """Drawn once, so that both sides start from the same one."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, use_kernels=False).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


if __name__ == "__main__":
    main(tyro.cli(Race, description=__doc__))
