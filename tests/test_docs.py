"""Runs every ```sh and ```python block of README.md and docs/, and checks every link.

One page, with its links:  pytest -m docs tests/test_docs.py -k docs/agent.md    (add -rP to see its output)

A page's blocks run in order, in a new folder that looks like a checkout. Each sh block runs in a bash of its own, and
must succeed. The Python blocks share their variables, as in a notebook. Output goes in ```text, which is not checked.

A comment on the line above a block changes that:

    <!-- file: game.py -->          The block, in any language, is saved under that name instead of being run.
    <!-- not run: needs 8 GPUs -->  Its commands only have their flags parsed, and Python is only compiled. Use it for
                                    GPUs, installs, `make`, servers, fetched data, benchmarks and commands that fail.
    <!-- page not run: REASON -->   The same for every block, from anywhere on the page.

A block inside an HTML comment runs too, so it can make what the page takes for granted.

What stands in for what (manual/stand_ins.py and manual/shortening.py):

- M, MODEL, BASE, TEACHER, JUDGE, and Hub ids under HuggingFaceTB, Qwen, meta-llama or google are one tiny Llama.
  The first five are also Python variables.
- A scripted server answers for every teacher and judge, and at every address that ends in /v1. The Hub is offline.
- These exist unless the page builds them: rows.jsonl, pairs.jsonl, dialogues.jsonl, held_out.jsonl, prompts.jsonl,
  gsm8k.jsonl, contexts.jsonl, talks/ and finqa/dev.json. The packaged samples are in engine/frictive/data/samples.
- runs/RUN is a finished FAAF run with checkpoints/step-400, and runs/REWARD is a finished reward model's run.
- `deepspeed`, `torchrun` and `trl` start one rank. --max-steps is cut to 20, and an online method takes 2 small steps.
"""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from manual import pages, stand_ins
from served import serving

pytestmark = pytest.mark.docs
SCRIPTS = Path(pages.__file__).parent
FORKED = ("frictive", "python", "deepspeed", "torchrun", "trl")
REFUSED = ("pip", "uv", "make", "git", "curl", "wget", "hf", "ssh", "vllm", "sbatch", "srun", "tensorboard")
LANGUAGES = {"sh", "python", "text", "json", "jsonl", "yaml", "csv", "diff", "markdown", "jinja", "math", ""}


def write_programs(folder):
    client = f'exec "{sys.executable}" -IS "{SCRIPTS}/client.py" "${{0##*/}}" "$@"'
    refusal = 'echo "A block that runs ${0##*/} needs <!-- not run: REASON -->." >&2; exit 1'
    folder.mkdir()
    for name in (*FORKED, *REFUSED):
        (folder / name).write_text(f"#!/bin/sh\n{client if name in FORKED else refusal}\n")
        (folder / name).chmod(0o755)


def unlaunched():
    """A test that trained in this process has left a launcher's variables behind."""
    return {name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK", "WORLD_SIZE")}


@pytest.fixture(scope="module")
def environment(llama):
    """The variables under which the manual's programs are forks of one process, which has done the slow imports."""
    with tempfile.TemporaryDirectory() as folder, serving(stand_ins.teacher) as teacher:
        write_programs(Path(folder, "bin"))
        stand_ins.fill_hub_cache(Path(folder, "hub"), llama)
        variables = {
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "HF_HOME": folder,
            "HF_HUB_CACHE": f"{folder}/hub",
            "HF_HUB_OFFLINE": "1",
            "WANDB_MODE": "disabled",
            "OMP_NUM_THREADS": "1",  # a fork has none of its parent's threads
            "MANUAL_SOCKET": f"{folder}/socket",
            "MANUAL_TEACHER": teacher.url,
        }
        command = [sys.executable, "-u", "-m", "manual.server"]
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, env=unlaunched() | variables, start_new_session=True, **streams) as server:
            try:
                assert b"ready\n" in server.stdout, "The server did not start."
                yield variables
            finally:
                os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.parametrize("page", pages.PAGES)
def test_every_block_runs(page, environment, llama):
    assert {block.language for block in pages.blocks(page)} <= LANGUAGES, "Commands go in ```sh or ```python."
    stand_ins.fill_folder(pages.read(page), llama)
    done = subprocess.run(
        ["python", "-m", "manual.run_page", page],
        env=unlaunched() | environment,
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
        timeout=900,
    )
    if done.returncode:
        pytest.fail(f"The last block in the output below fails, in {Path.cwd()}", pytrace=False)


@pytest.mark.parametrize("page", [*pages.PAGES, "CHANGELOG.md"])
def test_every_link_resolves(page):
    broken = []
    for link in pages.links(page):
        path, _, anchor = link.partition("#")
        target = (pages.ROOT / page).parent / path if path else pages.ROOT / page
        if not target.exists() or (anchor and anchor not in pages.anchors(target)):
            broken.append(link)
    assert not broken
