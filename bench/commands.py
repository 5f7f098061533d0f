"""Times each feature from the outside: every command as a process of its own, and again where a cache could help.

python bench/commands.py --data rows.jsonl --transcripts talks --finqa finqa/dev.json
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import tyro

import machine
from frictive.config import DEMO_MODEL
from frictive.data import samples
from frictive.models.source import Source
from frictive.papers.fpo.methods import DEMO_SCORER

Seconds = dict[str, list[float]]  # by what was timed: the first time, and any second one
FEW_ROWS = 100
SWEEP_ROWS = 2000
SWEEP = """
import json, sys, time
import frictive

rows = [json.loads(line) for line in open("sweep.jsonl")]
seconds = []
for number, rate in enumerate((1e-4, 2e-4)):
    began = time.time()
    frictive.train(
        "dpo", model=sys.argv[1], data=rows, lora_r=8, learning_rate=rate, max_steps=1, batch_size=1,
        output_dir=f"sweep/{number}", cache_dir="cache",
    )
    seconds.append(time.time() - began)
with open("sweep.json", "w") as file:
    json.dump(seconds, file)
"""


@dataclass(frozen=True)
class Options:
    model: str = DEMO_MODEL
    """It is trained, and is also the teacher, the judge and the opponent."""
    scorer: str = DEMO_SCORER
    """For `eval friction` and `eval scorer`."""
    data: Path = Path(samples.TRAIN)
    """FAAF rows, as JSON Lines."""
    many_rows: int = 20_000
    """The size of the large file to prepare. The rows of --data are repeated to fill it."""
    transcripts: Path | None = None
    """For `build faaf`. Without them it simulates a dialogue."""
    finqa: Path | None = None
    """For `build attribution`, which is otherwise left out."""
    results: Path = machine.RESULTS
    """The folder for the result."""


def run(command: str, folder: Path, status: int = 0) -> tuple[float, float]:
    """When it began and ended, by the clock that stamps files."""
    began = time.time()
    done = subprocess.run([Path(sys.executable).with_name("frictive"), *shlex.split(command)], cwd=folder)
    if done.returncode != status:
        sys.exit(f"frictive {command} ended with {done.returncode}.")
    return began, time.time()


def write_rows(source: Path, count: int, path: Path) -> None:
    path.write_text("\n".join(islice(cycle(filter(None, source.read_text().split("\n"))), count)))


def short_run(options: Options, output: str) -> str:
    inputs = shlex.join(["--model", options.model, "--data", "few.jsonl", "--output-dir", output])
    return f"train sft {inputs} --max-steps 2 --batch-size 1"


def stop_and_resume(options: Options, folder: Path) -> Seconds:
    """A run writes run.json just before its first step, and a line of metrics as each step ends."""
    train = short_run(options, "run")
    metrics = folder / "run/metrics.jsonl"
    began, ended = run(f"{train} --time-limit 1", folder)
    seconds = {
        "start to first step": (folder / "run/run.json").stat().st_mtime - began,
        "save a checkpoint and exit": ended - metrics.stat().st_mtime,
    }
    began, ended = run(train, folder)
    stepped = metrics.stat().st_mtime
    step = json.loads(metrics.read_text().splitlines()[-1])["seconds"]
    seconds |= {
        "resume to first step": stepped - step - began,
        "save the model and a checkpoint, and exit": ended - stepped,
    }
    return {name: [value] for name, value in seconds.items()}


def start_qlora(options: Options, folder: Path) -> Seconds:
    began, _ = run(f"{short_run(options, 'qlora')} --lora-r 8 --quantize nf4 --time-limit 1", folder)
    return {"start to first step, with QLoRA": [(folder / "qlora/run.json").stat().st_mtime - began]}


def sweep(options: Options, folder: Path) -> Seconds:
    """Two calls in one process, with different learning rates."""
    write_rows(options.data, SWEEP_ROWS, folder / "sweep.jsonl")
    subprocess.run([sys.executable, "-c", SWEEP, options.model], cwd=folder, check=True)
    name = f"frictive.train from Python: one DPO step with LoRA, on a list of {SWEEP_ROWS:,} rows"
    return {name: json.loads((folder / "sweep.json").read_text())}


def prepare_rows(options: Options, folder: Path) -> Seconds:
    """`inspect` prepares rows as a run does, and then also builds their trees."""
    write_rows(options.data, options.many_rows, folder / "many.jsonl")
    seconds = {}
    for count, file in ((FEW_ROWS, "few.jsonl"), (options.many_rows, "many.jsonl")):
        began, ended = run(f"inspect faaf --model {shlex.quote(options.model)} --data {file} --limit 1", folder)
        seconds[f"inspect faaf, on {count:,} rows"] = [ended - began]
    return seconds


def uncached_commands() -> list[str]:
    return [
        "--help",
        "train faaf --help",
        "train faaf --lerning-rate 1",
        "plan --model {model}",
        "compare sweep/0 sweep/1",
        "intervene --model run/model --data {data} --limit 4 --max-new-tokens 16",
        "export run --output exported",
        "build scripted --dialogues 100 --output ./scripted.jsonl",
        "build tas --data {trajectories} --by-rule --output ./tas.jsonl",
        "eval scorer --scorer {scorer} --limit 8",
    ]


def cached_commands(options: Options) -> list[str]:
    """Those whose models' answers are kept."""
    talks = "--data {transcripts} --limit 1" if options.transcripts else "--simulate 1"
    builds = [
        f"faaf {talks} --max-new-tokens 32",
        "fpp --data {contexts} --rewrite direct --limit 8 --max-new-tokens 48",
    ]
    if options.finqa:
        builds.append("attribution --task finqa --data {finqa} --limit 8")
    evaluations = [
        "judge --against {model} --judge {model} --data {data} --limit 2",
        "timing --data ./scripted.jsonl --limit 2 --no-untrained",
        "friction --against {model} --scorer {scorer} --limit 4",
        "roleplay --collaborator {model} --episodes 2 --rounds 1",
        "attribution --prompts tas --limit 4",
        "arena --opponent {model} --episodes 2 --rounds 1 --turns 1",
    ]
    return [f"build {task} --model {{model}} --output built.jsonl" for task in builds] + [
        f"eval {task} --model run/model --max-new-tokens 16" for task in evaluations
    ]


def other_commands(options: Options, folder: Path) -> Seconds:
    names = {name: value.resolve() if isinstance(value, Path) else value for name, value in vars(options).items()}
    names |= {"contexts": samples.CONTEXTS, "trajectories": samples.TRAJECTORIES}
    quoted = {name: shlex.quote(str(value)) for name, value in names.items()}
    cached = cached_commands(options)
    seconds: Seconds = {}
    for command in [*uncached_commands(), *cached, *cached]:
        cache = " --cache-dir cache" if command.startswith(("build", "eval")) else ""
        began, ended = run(command.format(**quoted) + cache, folder, status=2 if "--lerning" in command else 0)
        seconds.setdefault(command, []).append(ended - began)
    return seconds


def main(options: Options) -> None:
    options = replace(options, model=Source.find(options.model).base)  # a folder's whole path
    seconds: Seconds = {}
    with tempfile.TemporaryDirectory() as name:
        write_rows(options.data, FEW_ROWS, Path(name, "few.jsonl"))
        for measure in (stop_and_resume, start_qlora, sweep, prepare_rows, other_commands):
            seconds |= measure(options, Path(name))
    for command, values in seconds.items():
        print(f"{''.join(f'{value:7.1f}' for value in values):<16}{command}")
    given = {name: getattr(options, name) for name in ("model", "scorer", "data", "transcripts", "finqa")}
    inputs = {name: Path(value).name for name, value in given.items() if value}
    machine.save(options.results / f"commands-{machine.DEVICE.type}.json", inputs | {"seconds": seconds})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
