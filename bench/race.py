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
Where a method samples, the two draw different completions, so their losses cannot be compared. TRL's KTO and ORPO
losses depend on its micro-batches, so they are compared in one more run, of two steps of one micro-batch each.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Any, Literal

import numpy as np
import tyro

import local_vllm
import machine
import online
from frictive import distributed
from frictive.cli.methods import FPO, method_named
from frictive.config import DEMO_MODEL
from frictive.data import forms, friction, samples
from frictive.data.chunks import chunks
from frictive.data.reading.sources import read_rows
from frictive.data.row import Row
from frictive.errors import UnusableRow
from frictive.methods import Encoder, Method, Online, read
from frictive.models.source import Source
from frictive.papers.fpo.contexts import as_pair

ROOT = Path(__file__).resolve().parents[1]
LEARNING_RATE = 1e-6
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
UNSPLIT = "trl, two unsplit steps"


@dataclass(frozen=True)
class Race:
    method: Literal[
        "faaf", "dpo", "ipo", "kto", "simpo", "orpo", "sft", "reward", "fpp", "grpo", "ppo", "grfr", "far", "retas"
    ] = "faaf"
    data: str = samples.TRAIN
    model: str = DEMO_MODEL
    name: str = "sample"
    """Names the data in the result's file."""
    steps: int = 4
    """Timed steps. One more comes first, to warm up."""
    batch_size: int = 8
    lora_r: int = 0
    ranks: int = 1
    max_length: int = 1024
    """Longer rows are left out, since the two shorten them differently."""
    max_new_tokens: int = 32
    turns: int = 1
    """For GRPO and PPO: replies in each episode, with the same scripted messages between them on both sides."""
    vllm: bool = False
    """For a method that samples one turn: both sides sample with vLLM in the training process."""
    words: tuple[int, int] | None = None
    """For FAAF: replace each state and reply by from this to that many of the file's words."""
    unpaired: bool = False
    """For KTO: keep one reply of each pair, the chosen and the rejected in turn."""
    betas: tuple[float, ...] = ()
    """One command for each, on one cache. All but the first find it warm."""
    trl_micro_batches: tuple[int, ...] = ()
    """By default 1 and 2 pairs, 2 and 4 of KTO's replies, or half a group and a whole group of completions."""
    trl_changes: tuple[Literal["live-reference", "oneDNN", "subclass", "continuous-batching", "kept-cache"], ...] = ()
    """Also run TRL's fastest with no precomputed reference, with our CPU product, as `TreeDPOTrainer`, with
    continuous batching, or with a sampling loop that keeps its cache between turns."""
    padded: bool = False
    """Also run Frictive on padded batches, as it runs a model that cannot share."""
    seed: int = 0
    results: Path = machine.RESULTS


@dataclass(frozen=True)
class Result:
    """Of the first command, but for `commands`."""

    seconds: list[float]
    losses: list[float]
    peak_bytes: int
    share_of_peak_flops: float | None
    completion_lengths: list[float | None]
    sampling_seconds: list[float | None]  # the part of each step
    commands: list[float]  # seconds, start to end

    @property
    def step_seconds(self) -> float:
        return median(self.seconds[1:])

    @property
    def parts(self) -> dict[str, float]:
        """Seconds in a step of a method that samples. Training is all the rest, with the rewards."""
        steps = [(whole, part) for whole, part in zip(self.seconds, self.sampling_seconds, strict=True) if part][1:]
        parts = {"sampling": [part for _, part in steps], "training": [whole - part for whole, part in steps]}
        return {name: median(seconds) for name, seconds in parts.items() if seconds}


def draw(race: Race, method: Method) -> list[Row]:
    """Shuffled rows that Frictive neither skips nor shortens."""
    encoder = Source.find(race.model).encoder(race.max_length)
    rows, drawn, rng = list(read_rows(race.data, method.columns)), [], random.Random(race.seed)
    rng.shuffle(rows)
    words = " ".join(row.fields["chosen"] for row in rows).split() if race.words else []
    for row in rows:
        for name in ("frictive_state", *forms.SIDES) if race.words else ():
            start = rng.randrange(len(words) - race.words[1])
            row = replace(row, fields=row.fields | {name: " ".join(words[start:][: rng.randint(*race.words)])})
        with suppress(UnusableRow):
            if race.unpaired:
                row = Row(row.where, for_kto(row)[len(drawn) % 2])
            if not any(sequence.shortened for sequence in method.encode(row, encoder).sequences.values()):
                drawn.append(row)
        if len(drawn) == (race.steps + 1) * race.batch_size:
            return drawn
    sys.exit(f"{race.data} has only {len(drawn)} usable rows. Lower --steps.")


def columns_of(replies: forms.ChatReplies | forms.TextReplies) -> dict[str, Any]:
    return {"prompt": replies.prompt if isinstance(replies.prompt, str) else replies.prompt.messages} | replies.replies


def for_kto(row: Row) -> list[dict[str, Any]]:
    if not forms.is_pair(row):
        return [columns_of(read.completion(row)) | {"label": read.label(row)}]
    pair = columns_of(forms.pair(row))
    return [{"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"} for side in forms.SIDES]


def token_columns(pair: forms.ChatReplies | forms.TextReplies, encoder: Encoder) -> dict[str, list[int]]:
    """Our tokens for TRL's CPO and ORPO trainers, which would add a BOS and an EOS of their own."""
    columns = {}
    for side, sequence in encoder.replies(pair).items():
        columns[f"{side}_input_ids"] = sequence.tokens.tolist()
        columns[f"{side}_attention_mask"] = [1] * len(sequence.tokens)
        columns[f"{side}_labels"] = np.where(sequence.scored, sequence.tokens, -100).tolist()
    return columns


def for_trl(row: Row, method: str, encoder: Encoder) -> list[dict[str, Any]]:
    """TRL has no FAAF. IPO on the conditioned and the unconditioned pair scores the same four sequences."""
    if method == "kto":
        return for_kto(row)
    row = as_pair(row) if method == "fpp" else row
    pair: Any = forms.demonstration(row) if method == "sft" else forms.pair(row)
    plain = columns_of(pair)
    if method in ("simpo", "orpo"):
        return [plain | token_columns(pair, encoder)]
    if method == "sft":
        return [{"prompt": plain["prompt"], "completion": plain["chosen"]}]
    if method != "faaf":
        return [plain]
    return [plain | {side: forms.said(friction.intervention(row, side).conditioned) for side in forms.SIDES}, plain]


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
        lines = [row.fields for row in read_rows(str(folder / "0/metrics.jsonl"), [])]
    names = ("seconds", "loss", "share_of_peak_flops", "completion_length", "sampling_seconds")
    seconds, losses, shares, lengths, sampling = ([line.get(name) for line in lines] for name in names)
    share = shares[0] and median(shares[1:])
    return Result(seconds, losses, lines[-1]["peak_memory_bytes"], share, lengths, sampling, totals)


def contest(race: Race) -> dict[str, Result]:
    kind = method_named("race", [race.method])[0]
    options = online.options(race.method, race.max_new_tokens, race.turns) if issubclass(kind, Online) else {}
    rows, betas = draw(race, kind(**options)), list(race.betas) or [BETAS.get(race.method)]
    fields = [row.fields for row in rows]
    if options:
        given, flags = fields, {"batch_size": race.batch_size * online.GROUP, "max_new_tokens": race.max_new_tokens}
        flags["turns"] = race.turns
        flags |= {"vllm": True} if race.vllm else {}
        options["sampler"] = "vllm" if race.vllm else "builtin"
    else:
        encoder = Source.find(race.model).encoder(race.max_length)
        by_row = [for_trl(row, race.method, encoder) for row in rows]
        # A step's chosen replies and then its rejected ones are the order in which TRL's KTO has our baseline.
        steps = [[*chain(*zip(*step, strict=True))] for step in chunks(by_row, race.batch_size)]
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
    programs = {"frictive": recipe}
    if race.padded:
        programs["frictive, padded"] = [str(ROOT / "bench/padded.py"), race.method]
    reward = [f"--reward={online.__file__}:varied"] if options else []
    ours = {"batch_size": race.batch_size, "no_shuffle": True, "no_save_last": True}  # TRL saves no checkpoint here
    results = {
        name: commands(race, program + reward, fields, betas, **ours, **options) for name, program in programs.items()
    }
    by_size = trl_at_sizes_that_fit() or trl_at_sizes_that_fit(checkpointing=True)
    if not by_size:
        sys.exit("TRL does not fit, even with checkpointing. Lower --trl-micro-batches.")
    fastest = min(by_size, key=lambda size: by_size[size].step_seconds)
    results |= {"trl": by_size.pop(fastest)} | {f"trl, micro-batch {size}": result for size, result in by_size.items()}
    for change in race.trl_changes:
        size = race.batch_size // race.ranks if change == "subclass" else fastest
        results[f"trl, {change}"] = trl(size, change=change)
    if race.method in COUPLED:
        unsplit = flags | {"method": race.method, "micro_batch": flags["batch_size"], "checkpointing": True}
        results[UNSPLIT] = commands(replace(race, ranks=1), peer, [*chain(*steps[:2])], theirs[:1], **unsplit)
    return results


def main(race: Race) -> None:
    if race.vllm:
        if race.turns > 1 or not issubclass(method_named("race", [race.method])[0], Online):
            sys.exit("--vllm is for a method that samples, with one turn.")
        os.environ.update(local_vllm.VARIABLES)
    if race.turns > 1 and race.method not in ("grpo", "ppo"):
        sys.exit("--turns is for --method grpo and ppo.")
    if race.unpaired and race.method != "kto":
        sys.exit("--unpaired is for --method kto.")
    with tempfile.TemporaryDirectory() as folder:
        results = contest(
            replace(race, model=_with_scalar_head(race.model, folder)) if race.method == "reward" else race
        )
    ours, precision = results["frictive"], distributed.usual_precision()
    # FAAF and its stand-in, or two adapters drawn at random, give one loss only until the first update.
    compared = 1 if race.method == "faaf" or race.lora_r else 2 if race.method in COUPLED else None
    tolerance = 1e-4 if precision == "fp32" else 0.05
    comparable = {UNSPLIT: results.pop(UNSPLIT)} if race.method in COUPLED else results
    for name, result in results.items():
        print(
            f"{name:<28}{result.step_seconds:7.2f} s a step {result.step_seconds / ours.step_seconds:5.2f}×"
            f"{sum(result.commands):8.0f} s in all {sum(result.commands) / sum(ours.commands):5.2f}×"
            f"{result.peak_bytes / 2**30:6.1f} GiB"
        )
        for part, seconds in result.parts.items():
            print(f"  {part:<26}{seconds:7.2f} s        {seconds / ours.parts[part]:5.2f}×")
    if not any(ours.completion_lengths):
        for name, result in comparable.items():
            np.testing.assert_allclose(
                result.losses[:compared], ours.losses[:compared], tolerance, tolerance, True, name
            )
    case = [race.method, race.name, *["lora"] * bool(race.lora_r), *[f"{race.ranks}-ranks"] * (race.ranks > 1)]
    case += [f"{race.turns}-turns"] if race.turns > 1 else []
    case += ["vllm"] if race.vllm else []
    case += ["unpaired"] if race.unpaired else []
    machine.save(
        race.results / f"race-{'-'.join(case)}-{machine.DEVICE.type}.json",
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
