import json
from itertools import product
from pathlib import Path

import pytest
from trl import DPOTrainer

import faaf_loop
import faaf_trainer
import launch
import plain
import tiny
import trl_dpo


def plain_losses(llama, **options):
    losses, _, _ = plain.train(llama, tiny.friction_rows(8), 4, 2, 2e-5, **options)
    assert max(abs(loss - 1) for loss in losses) > 5e-4
    return pytest.approx(losses, abs=2e-5)


def test_the_plain_loop(llama):
    assert faaf_loop.main(llama) == plain_losses(llama, decay=False, clip=1e9)


def test_the_hugging_face_trainer(llama):
    assert faaf_trainer.main(llama) == plain_losses(llama)


def test_the_trl_example_gives_trls_losses(llama):
    ours, theirs = (
        trl_dpo.main(llama, kind, learning_rate=1e-3, max_steps=2) for kind in (trl_dpo.TreeDPOTrainer, DPOTrainer)
    )
    assert ours == pytest.approx(theirs, rel=1e-4)


@pytest.mark.slow
def test_zero3_and_fsdp2_on_two_ranks(llama):
    launch.on_two_ranks(__file__, llama)
    results = json.loads(Path("losses.json").read_text())
    assert results == [plain_losses(llama, decay=False, clip=1e9)] * 4


if __name__ == "__main__":
    import sys
    import warnings

    import frictive.parallel.sharding  # noqa: F401, which spares DeepSpeed a compilation
    import sharded

    warnings.filterwarnings("error", "tree_logprobs")
    results = [sharded.main(*case, sys.argv[1]) for case in product(("fsdp2", "zero3"), ("fused", "tree"))]
    Path("losses.json").write_text(json.dumps(results))
