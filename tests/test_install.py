"""A wheel built from the source archive, and a git URL, each give a command that trains from another folder.

They go into a new environment that holds only what the package declares, so a missing dependency fails here.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

import launch

pytestmark = pytest.mark.install


def run(*command, **variables):
    """Without Python's own variables, such as PYTHONPATH, which could lend it this checkout or other packages."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=inherited | variables)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def environment():
    """Shared, so that the dependencies are installed once. They take gigabytes, so it is deleted afterwards."""
    with TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        yield Path(folder)


@pytest.fixture(params=["wheel", "git"])
def installed(request, environment):
    target = f"git+{launch.ROOT.as_uri()}"
    if request.param == "wheel":
        run("git", "clone", launch.ROOT, "clone")
        run(sys.executable, "-m", "build", "clone", "--outdir", "dist")
        [target] = Path("dist").glob("*.whl")
    pip = environment / "bin/pip"
    run(pip, "install", "--no-compile", "--constraint", launch.ROOT / "constraints.txt", target)
    yield environment
    run(pip, "uninstall", "--yes", "frictive")


def test_the_installed_command_trains_without_activation(llama, installed):
    script = "import sys, frictive_kernels; print(frictive_kernels.__file__, *sys.path, sep='\\n')"
    kernels, *search_path = run(installed / "bin/python", "-c", script).splitlines()
    assert Path(kernels).is_relative_to(installed)
    assert all(Path(folder).is_relative_to(installed) for folder in search_path if "-packages" in folder)

    command = launch.words("train", "faaf", model=llama, max_steps=2, output_dir="run")
    run(installed / "bin/frictive", *command, PATH="/nonexistent")
    # FAAF's loss starts at 1 on each row that speaks, and half of the first step's rows do.
    assert launch.curve("run")[0] - launch.curve("run", "decision_loss")[0] == pytest.approx(0.5, abs=1e-4)
