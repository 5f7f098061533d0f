"""The memory plan against the simulated GPU's peak, in real steps of the real engine at the models' true sizes."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import large

LLAMA, *_, QWEN = large.CONFIGS
HYBRID = "Qwen/Qwen3.5-9B"
MIXTURE = "Qwen/Qwen3-30B-A3B"
WITH_EXPERTS = ("all-linear", "experts")
# The model, LoRA's rank, the number of GPUs, and LoRA's targets if they are not the default.
CASES = [
    *[(LLAMA, 16, 1), (LLAMA, 0, 8), (QWEN, 16, 8), (QWEN, 0, 16), (HYBRID, 16, 1), (HYBRID, 0, 8)],
    *[(MIXTURE, 8, 1, WITH_EXPERTS), (MIXTURE, 8, 8, WITH_EXPERTS), (MIXTURE, 0, 16)],
]


@pytest.mark.simulated
def test_the_peak_is_a_little_under_the_plan():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    results = json.loads(done.stdout.splitlines()[-1])
    print(*zip(CASES, results, strict=True), sep="\n")
    assert {result["replicated"] for result in results} == {True, False}
    assert {bool(result["checkpointed_layers"]) for result in results} == {True, False}
    for result in results:
        assert 0.85 * result["planned_gib"] < result["peak_gib"] <= result["planned_gib"]


def faaf_rows(count):
    """Each is a dialogue of 600 tokens, a state of 100, and four replies of 80."""
    from frictive.data.example import Example, TokenSequence

    rng = np.random.default_rng(0)
    for row in range(count):
        dialogue, state, sequences = rng.integers(9000, size=600), rng.integers(9000, size=100), {}
        for name in ("chosen_conditioned", "rejected_conditioned", "chosen", "rejected"):
            lead = [state] if "conditioned" in name else []
            tokens = np.concatenate([dialogue, *lead, rng.integers(9000, size=80)]).astype(np.int32)
            sequences[name] = TokenSequence(tokens, np.arange(len(tokens)) >= 600)
        yield Example(row, "", sequences, {"weight": 1.0})


def planned_and_peak(model, lora_r, gpus, targets=()):
    """The plan is for the micro-batch that is run: as many rows as fit the one that it chose."""
    from estimate_sides import Frictive, Setup, join_fake_group
    from frictive.config import Settings
    from frictive.methods import FAAF
    from frictive.tree.batch import tree_size
    from frictive.tree.scores import sequences_of
    from simulated_gpu import dry_run
    from simulated_gpu.placement import memory

    join_fake_group(gpus)
    settings = Settings(lora_r=lora_r, lora_targets=targets, precision="bf16", learning_rate=1e-6)
    rows = list(faaf_rows(16))
    side = Frictive(Setup(large.CONFIGS[model], FAAF(), settings, gpus), [rows])
    rows = rows[: side.plan.max_tokens // tree_size(sequences_of(rows[:1]))]
    with dry_run.without_values():
        side.prepare(rows[:1])[0]()
        memory.peak = memory.used
        side.prepare(rows)[0]()
    plan = replace(side.plan, max_tokens=tree_size(sequences_of(rows)))
    choices = {
        "tokens": plan.max_tokens,
        "replicated": plan.replicated,
        "checkpointed_layers": plan.checkpointed_layers,
    }
    return choices | {"planned_gib": round(plan.parts.total / 2**30, 1), "peak_gib": round(memory.peak / 2**30, 1)}


if __name__ == "__main__":
    from estimate_sides import in_new_process

    print(json.dumps([in_new_process(planned_and_peak, *case) for case in CASES]))
