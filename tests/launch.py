"""Runs Frictive's commands: in this process, or on two real ranks."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shortcuts
import simulated_gpu
import tiny
from frictive.cli import main

ROOT = Path(__file__).parents[1]


def words(*arguments, **flags):
    named = [(f"--{name.replace('_', '-')}", value) for name, value in flags.items()]
    return [str(word) for word in [*arguments, *(w for flag, v in named for w in ([flag] if v is True else [flag, v]))]]


def train(method="faaf", output_dir="run", **flags):
    main(words("train", method, output_dir=output_dir, **flags))
    return Path(output_dir)


def refusal(capsys, *arguments, **flags):
    """The message with which a command ends in status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ending:
        main(words(*arguments, **flags))
    assert ending.value.code == 2
    return capsys.readouterr().err


def on_two_ranks(script, *arguments):
    if torch.cuda.device_count() == 1 and not simulated_gpu.installed():
        pytest.skip("needs two GPUs, or none")
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [*command, "--nproc-per-node=2", script, *arguments],
        env=environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


def commands_on_two_ranks(commands):
    """One launch for them all, as starting takes longer than training."""
    return on_two_ranks(__file__, json.dumps(commands))


def one_of_many(command):
    """For a process that runs several commands in turn. It takes the shortcuts that conftest.py takes for a test."""
    with shortcuts.figures_not_drawn():
        main(command)
    shortcuts.freeze_live_objects()


def call_in(path, name, *arguments):
    """For another process, which cannot import a test module by name."""
    runpy.run_path(path)[name](*arguments)


def curve(folder, name="loss"):
    return [line[name] for line in tiny.read(Path(folder) / "metrics.jsonl") if name in line]


def record(folder):
    return json.loads((Path(folder) / "run.json").read_text())


if __name__ == "__main__":
    for command in json.loads(sys.argv[1]):
        try:
            one_of_many(command)
        except SystemExit as ending:
            if ending.code:
                raise
