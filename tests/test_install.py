"""A wheel built from the source archive, and a git URL, each give a command that trains from another folder."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import launch

pytestmark = pytest.mark.install


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_command_trains_without_activation(llama, source):
    target = f"git+{launch.ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", launch.ROOT, "clone")
        run(sys.executable, "-m", "build", "clone", "--outdir", "dist")
        [target] = Path("dist").glob("*.whl")
    venv.create("env")
    [packages] = Path("env").absolute().glob("lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--no-deps", target)
    # Dependencies come from this environment. A folder named like this does not bring its editable installs.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    bare = os.environ | {"PATH": "/nonexistent"}
    assert str(packages) in run("env/bin/python", "-c", "import frictive_kernels as k; print(k.__file__)", env=bare)
    run("env/bin/frictive", *launch.words("train", "faaf", model=llama, max_steps=2, output_dir="run"), env=bare)
    # FAAF's loss starts at 1 on each row that speaks, and half of the first step's rows do.
    assert launch.curve("run")[0] - launch.curve("run", "decision_loss")[0] == pytest.approx(0.5, abs=1e-4)
