"""Times the commands around training, each as a process of its own, and again where a cache could help.

python bench/commands.py --data rows.jsonl --transcripts talks --finqa finqa/dev.json
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import tyro

import machine
from frictive.config import DEMO_MODEL
from frictive.data import samples
from frictive.models.source import Source
from frictive.papers.fpo.methods import DEMO_SCORER


@dataclass(frozen=True)
class Options:
    model: str = DEMO_MODEL
    """It is trained, and is also the teacher, the judge and the opponent."""
    data: Path = Path(samples.TRAIN)
    """FAAF rows."""
    transcripts: Path | None = None
    """For `build faaf`. Without them it simulates a dialogue."""
    finqa: Path | None = None
    """For `build attribution`, which is otherwise left out."""


def run(command: str, folder: Path, status: int = 0) -> tuple[float, float]:
    """When it began and ended, by the clock that stamps files."""
    began = time.time()
    done = subprocess.run([Path(sys.executable).with_name("frictive"), *shlex.split(command)], cwd=folder)
    if done.returncode != status:
        sys.exit(f"frictive {command} ended with {done.returncode}.")
    return began, time.time()


def stop_and_resume(options: Options, folder: Path) -> dict[str, list[float]]:
    """A run writes run.json just before its first step, and a line of metrics as each step ends."""
    inputs = shlex.join(["--model", options.model, "--data", str(options.data.resolve())])
    train, metrics = f"train sft {inputs} --output-dir run --max-steps 2 --batch-size 1", folder / "run/metrics.jsonl"
    began, ended = run(f"{train} --time-limit 1", folder)
    seconds = {
        "start to first step": (folder / "run/run.json").stat().st_mtime - began,
        "save a checkpoint and exit": ended - metrics.stat().st_mtime,
    }
    began, ended = run(train, folder)
    stepped, step = metrics.stat().st_mtime, json.loads(metrics.read_text().splitlines()[-1])["seconds"]
    seconds |= {"resume to first step": stepped - step - began, "save the model and exit": ended - stepped}
    return {name: [value] for name, value in seconds.items()}


def commands(options: Options) -> tuple[list[str], list[str]]:
    """Those with no cache, and those whose answers are kept."""
    talks = "--data {transcripts} --limit 1" if options.transcripts else "--simulate 1"
    uncached = [
        "--help",
        "train faaf --help",
        "train faaf --lerning-rate 1",
        "inspect faaf --model {model} --data {data}",
        "plan --model {model}",
        "intervene --model run/model --data {data} --limit 8 --max-new-tokens 32",
        "export run --output exported",
    ]
    builders = [
        f"faaf {talks} --max-new-tokens 32",
        "fpp --data {contexts} --rewrite direct --limit 8 --max-new-tokens 48",
        "tas --data {trajectories} --by-rule",
        *["attribution --task finqa --data {finqa} --limit 8"] * bool(options.finqa),
    ]
    evaluations = [
        "judge --against {model} --judge {model} --data {data} --limit 4",
        "friction --against {model} --scorer {scorer} --limit 8",
        "roleplay --collaborator {model} --episodes 2 --rounds 2",
        "attribution --prompts tas --limit 4",
        "arena --opponent {model} --episodes 2 --rounds 2 --turns 1",
    ]
    return uncached, [f"build {task} --model {{model}} --output built.jsonl" for task in builders] + [
        f"eval {task} --model run/model --max-new-tokens 32" for task in evaluations
    ] + ["eval scorer --scorer {scorer} --limit 8"]


def main(options: Options) -> None:
    options = replace(options, model=Source.find(options.model).base)  # a folder's whole path
    names = {name: value.resolve() if isinstance(value, Path) else value for name, value in vars(options).items()}
    names |= {"contexts": samples.CONTEXTS, "trajectories": samples.TRAJECTORIES, "scorer": DEMO_SCORER}
    quoted, (uncached, cached) = {name: shlex.quote(str(value)) for name, value in names.items()}, commands(options)
    with tempfile.TemporaryDirectory() as name:
        seconds = stop_and_resume(options, Path(name))
        for command in [*uncached, *cached, *cached]:
            line = command.format(**quoted) + " --cache-dir cache" * (command in cached)
            began, ended = run(line, Path(name), status=2 * ("--lerning" in command))
            seconds.setdefault(command, []).append(ended - began)
    for command, values in seconds.items():
        print(f"{''.join(f'{value:7.1f}' for value in values):<16}{command}")
    inputs = {name: Path(value).name for name, value in vars(options).items() if value}
    machine.save(machine.RESULTS / f"commands-{machine.DEVICE.type}.json", inputs | {"seconds": seconds})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
