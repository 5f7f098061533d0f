"""Kills, signals and errors on two real ranks. The ranks are forked from one process, as importing takes longest."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import launch
from frictive.cli import main
from frictive.methods import FAAF
from frictive.trainer.feeds import reference
from frictive_kernels import Loss

KILLS = int(os.environ.get("KILLS", "6"))
RANKS = get_context("forkserver")
RANKS.set_forkserver_preload(["frictive.trainer.run", "transformers.models.llama.modeling_llama", "launch", "pytest"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def rank_main(rank, port, folder, command, fault):
    """On the second rank, the fault strikes in the third step."""
    os.chdir(folder)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.dup2(os.open(f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    torch.set_num_threads(1)
    reference.SAVE_INTERVAL, objective, calls = 0, FAAF.objective, count(1)

    def faulty(self, scores):
        losses, metrics = objective(self, scores)
        if rank == 1 and next(calls) == 3:
            if fault == "error":
                raise RuntimeError("broken")
            if fault == "gradient":
                losses.register_hook(lambda grad: grad * torch.inf)
            elif fault == "loss":
                losses = losses * torch.nan
            elif fault:
                os.kill(os.getpid(), fault)
        return Loss(losses, metrics)

    FAAF.objective = faulty
    main(command)


def start(flags, fault=None):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    arguments = (free_port(), Path.cwd(), launch.words("train", "faaf", **flags), fault)
    ranks = [RANKS.Process(target=launch.call_in, args=(__file__, "rank_main", rank, *arguments)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    return ranks


def statuses(ranks):
    for rank in ranks:
        rank.join(120)
        rank.kill()
    return [rank.exitcode for rank in ranks]


@pytest.fixture
def flags(llama, friction_file):
    common = {"max_steps": 5, "batch_size": 2, "learning_rate": 1e-3, "no_shuffle": True, "save_every": 1}
    return {"model": llama, "data": friction_file, "output_dir": "run", "cache_dir": "cache", **common}


@pytest.mark.slow
def test_kills_at_random_moments_change_nothing(flags):
    """KILLS=20 in the environment makes it thorough."""
    Path("ds.json").write_text('{"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}')
    flags |= {"max_steps": 3 * KILLS, "max_tokens": 1, "ds": "ds.json"}
    del flags["no_shuffle"]
    assert statuses(start(flags | {"output_dir": "unbroken", "cache_dir": "other"})) == [0, 0]
    signs = {
        "reference": lambda: {*Path("cache").glob("*/*/*.safetensors")},
        "save": lambda: {*Path("run/checkpoints").glob(".*.draft")},
        "step": lambda: {*Path("run/checkpoints").glob("step-*")},
    }
    rng = random.Random(0)
    for moment in (["reference"] * (KILLS // 5) + ["save", "step"] * KILLS)[:KILLS]:
        before, ranks = signs[moment](), start(flags)
        while ranks[0].is_alive() and not signs[moment]() - before:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.3 if moment == "step" else 0.05))
        for rank in ranks:
            rank.kill()
        assert statuses(ranks)[0] == -signal.SIGKILL
    assert statuses(start(flags)) == [0, 0]
    assert launch.record("run")["resumed_after_step"] > 0
    assert launch.curve("run") == pytest.approx(launch.curve("unbroken"), abs=1e-6)
    torch.testing.assert_close(*(load_file(f"{run}/model/model.safetensors") for run in ("run", "unbroken")))


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGUSR1, 0), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_to_one_rank_has_all_save_and_stop(flags, sent, status):
    assert statuses(start(flags | {"save_every": 100}, sent)) == [status] * 2
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-3"]


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_what_is_not_finite_is_named_and_never_saved(flags, what):
    assert statuses(start(flags, what)) == [2, 2]
    message = Path("rank0.log").read_text()
    assert f"The {what} is not finite at" in message and ("line 5" in message or "line 6" in message)
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-1", "step-2"]
    assert all(value.isfinite().all() for value in load_file("run/checkpoints/step-2/state-1-0.safetensors").values())


def test_an_error_on_one_rank_ends_the_other_even_without_a_launcher(flags):
    assert statuses(start(flags, "error")) == [1, 1]


@pytest.mark.slow
def test_two_launchers_with_their_own_folders_give_one_nodes_losses(flags):
    alone, port = launch.curve(launch.train(**flags)), free_port()
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    recipe = [f"--master-port={port}", launch.ROOT / "recipes/faaf.py", *launch.words(**flags)]
    nodes = []
    for node in "01":
        Path(node).mkdir()
        command = [*launcher, f"--node-rank={node}", *recipe]
        nodes.append(subprocess.Popen(command, cwd=node, env=os.environ | {"OMP_NUM_THREADS": "1"}))
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert launch.curve("0/run") == pytest.approx(alone, rel=1e-4)
    assert launch.record("0/run")["ranks"] == 2


def test_two_runs_share_a_cache_at_once(flags):
    runs = [start(flags | {"output_dir": name, "max_tokens": tokens}) for name, tokens in (("a", 1), ("b", 700))]
    assert [statuses(ranks) for ranks in runs] == [[0, 0]] * 2
    assert launch.curve("a") == pytest.approx(launch.curve("b"), rel=1e-4)
    assert launch.record(launch.train(**flags))["reference_tokens_computed"] == 0
