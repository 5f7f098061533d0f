"""Two real ranks each save and restore their own share of a checkpoint, with and without a disk in common."""

import gc
import json
import os
import random
import resource
import shutil
from contextlib import chdir
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

import frictive
import launch
import tiny
from frictive import distributed
from frictive.parallel.spans import Shard, Span
from frictive.trainer.storage import checkpoints, state_files

ZERO = {
    "sharded": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "replicated": {"stage": 3},
    "stage2": {"stage": 2},
    "stage1": {"stage": 1},
    "stage0": {"stage": 0},
}
ODD_SIZES = {"hidden_size": 33, "intermediate_size": 47, "num_attention_heads": 3, "num_key_value_heads": 1}


def test_any_span_is_read_back_however_the_tensors_were_divided(monkeypatch):
    for seed in range(30):
        rng = random.Random(seed)
        monkeypatch.setattr(state_files, "FILE_ELEMENTS", rng.randint(1, 40))
        tensors = {name: torch.arange(rng.randint(1, 30)) + rng.random() for name in "abc"}
        shards_by_rank = [[], [], []]
        for name, tensor in tensors.items():
            cuts = [0, *sorted(rng.choices(range(len(tensor) + 1), k=2)), len(tensor)]
            for shards, (start, stop) in zip(shards_by_rank, pairwise(cuts), strict=True):
                shards.append(Shard(name, start, tensor[start:stop]))
        files = []
        for content in (content for shards in shards_by_rank for content in state_files.serialize(shards)):
            files.append(Path(f"{seed}-{len(files)}"))
            files[-1].write_bytes(content)
            assert sum(map(len, load_file(files[-1]).values())) <= state_files.FILE_ELEMENTS
        stored = state_files.StoredState(rng.sample(files, len(files)))
        for name, tensor in tensors.items():
            start, stop = sorted(rng.sample(range(len(tensor) + 1), 2))
            assert torch.equal(stored.read(name, Span(start, stop)), tensor[start:stop])
            with pytest.raises(frictive.UserError, match="lacks part"):
                stored.read(name, Span(start, len(tensor) + 1))


def train(root, output_dir, zero, *, one_step=False, **settings):
    common = {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-3, "lr_schedule": "constant", "save_last": False}
    return frictive.train(
        "sft",
        model=str(root / "odd"),
        data=str(root / "rows.jsonl"),
        ds=root / f"{zero}.json",
        output_dir=output_dir,
        callbacks=[lambda _: one_step],
        **common | settings,
    )


def on_each_rank():
    gc.freeze()  # each run ends with a collection, which would go through all that is imported
    root = Path.cwd()
    machine = f"machine{distributed.rank()}"
    state_files.FILE_ELEMENTS = 50_000
    for zero in ZERO:
        train(root, "changing", zero, one_step=True, max_steps=6, keep_checkpoints=6)

    train(root, "together", "sharded", precision="bf16")
    with chdir(machine):
        train(root, "apart", "sharded", one_step=True, precision="bf16")
        with patch.object(state_files.StoredState, "_index", {}), pytest.raises(frictive.UserError, match="lacks part"):
            train(root, "apart", "sharded", precision="bf16")
        train(root, "apart", "sharded", precision="bf16")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for full_rank, folder in ((1, root), (0, machine)):
        if distributed.rank() == full_rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        with chdir(folder), pytest.raises(frictive.UserError, match="Cannot write full/checkpoints/step-1"):
            train(root, "full", "stage0", one_step=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    if distributed.rank() == 0:
        shutil.copytree("changing/checkpoints", "damaged")
        os.truncate("damaged/step-5/state-0-1.safetensors", 100)  # the second rank checks this file
    assert checkpoints.latest(Path("damaged")).step == 4


def weights(run):
    return load_file(Path(run, "model/model.safetensors"))


@pytest.mark.slow
def test_two_ranks_each_save_and_restore_their_share():
    root = Path.cwd()
    tiny.save("odd", tiny.model(num_hidden_layers=1, **ODD_SIZES).bfloat16())
    tiny.write("rows.jsonl", [{"prompt": f"What is {n} + 1?", "completion": f" It is {n + 1}."} for n in range(12)])
    for name, zero in ZERO.items():
        Path(f"{name}.json").write_text(json.dumps({"zero_optimization": zero}))
    Path("machine0").mkdir()
    Path("machine1/apart/checkpoints/step-1").mkdir(parents=True)  # the same name on another disk
    launch.on_two_ranks(__file__)

    assert launch.record("machine0/apart")["resumed_after_step"] == 1
    torch.testing.assert_close(weights("machine0/apart"), weights("together"), atol=0, rtol=0)
    assert not any(path.is_file() for path in Path("machine1").rglob("*"))
    assert not [*Path("full/checkpoints").iterdir(), *Path("machine0/full/checkpoints").iterdir()]

    values = 3 * sum(weight.numel() for weight in weights("together").values())
    for step in range(1, 6):  # one for each of ZERO
        files = [Path(f"changing/checkpoints/step-{step}").glob(f"state-{rank}-*") for rank in (0, 1)]
        saved = [sum(len(shard) for path in paths for shard in load_file(path).values()) for paths in files]
        assert sum(saved) == values and saved[0] == pytest.approx(saved[1], rel=0.01)

    train(root, "changing", "replicated", max_steps=6)
    train(root, "unbroken", "replicated", max_steps=6)
    assert launch.record("changing")["resumed_after_step"] == 5
    assert launch.curve("changing") == pytest.approx(launch.curve("unbroken"), rel=1e-4)
    torch.testing.assert_close(weights("changing"), weights("unbroken"), atol=1e-4, rtol=0)

    checkpoint = "machine0/apart/checkpoints/step-1"
    launch.main(launch.words("export", checkpoint, output="exact/model", precision="fp32"))
    exact = weights("exact")
    torch.testing.assert_close({name: weight.bfloat16() for name, weight in exact.items()}, weights(checkpoint))
    assert not torch.equal(exact["lm_head.weight"], exact["lm_head.weight"].bfloat16().float())


if __name__ == "__main__":
    on_each_rank()
