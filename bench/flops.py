"""Counts how much of the token-sharing ratio a hybrid model keeps as FLOPs, since its scans run on every path.

    python bench/flops.py --data rows.jsonl

It counts FAAF's forward and backward passes on the simulated GPU, with its arithmetic switched off. The baseline is the
same sequences with no token shared and no padding. The scans are those that `transformers` writes in PyTorch.
"""

# ruff: noqa: E402
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
import simulated_gpu

simulated_gpu.install()

from dataclasses import asdict, dataclass, replace

import numpy as np
import torch
import tyro
from torch import nn
from transformers import AutoModelForCausalLM

import cost_model
import machine
from estimate_sides import scorer_for
from frictive.config import DEMO_MODEL
from frictive.data import samples
from frictive.data.chunks import chunks
from frictive.data.example import TokenSequence
from frictive.methods import FAAF
from frictive.models.source import Source
from frictive.tree.batch import collate, tree_size
from frictive.tree.scores import sequences_of
from frictive.tree.scoring import ModelScorer
from race_options import Race
from race_rows import draw
from shapes import config_of
from simulated_gpu import dry_run, events
from simulated_gpu.placement import CUDA, memory


@dataclass(frozen=True)
class Options:
    data: str = samples.TRAIN
    name: str = "sample"
    """Names the data in the result's file."""
    tokenizer: str = DEMO_MODEL
    shape: str = "qwen3.5-narrow"
    layers: int = 8
    batch_size: int = 8
    steps: int = 2
    planned_tokens: int = 0
    """The micro-batch that memory is planned for. With 0 there is none to spare, and the most is recomputed."""
    results: Path = machine.RESULTS


def flops(model: nn.Module, scorer: ModelScorer, sequences: list[TokenSequence]) -> float:
    cost = cost_model.Cost(gpus=1)
    with dry_run.without_values(), events.listening(cost):
        scorer(model, collate(sequences, "tree", CUDA))[0].sum().backward()
    return cost.flops


def unshared(sequences: list[TokenSequence]) -> list[TokenSequence]:
    """Each begins with a different token."""
    return [replace(s, tokens=np.append(np.int32(first), s.tokens[1:])) for first, s in enumerate(sequences)]


def main(options: Options) -> None:
    memory.is_limited = False
    drawing = Race(data=options.data, model=options.tokenizer, steps=options.steps - 1, batch_size=options.batch_size)
    encoder = Source.find(options.tokenizer).encoder(drawing.max_length)
    examples = (FAAF().encode(row, encoder) for row in draw(drawing, FAAF()))
    steps = [sequences_of(step) for step in chunks(examples, options.batch_size)]
    config = config_of(options.shape, options.layers)
    scorer = replace(scorer_for(config), planned_tokens=options.planned_tokens)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    weights = model.num_parameters()
    with dry_run.without_values():
        model.to_empty(device=CUDA)
    sides = {"tree": steps, "unshared": [unshared(step) for step in steps]}
    tokens = {name: sum(map(tree_size, side)) for name, side in sides.items()}
    counts = {name: sum(flops(model, scorer, step) for step in side) for name, side in sides.items()}
    token_ratio = tokens["unshared"] / tokens["tree"]
    flop_ratio = counts["unshared"] / counts["tree"]
    print(
        f"{weights:,} weights: {token_ratio:.2f}× fewer tokens and {flop_ratio:.2f}× fewer FLOPs, "
        f"which is {flop_ratio / token_ratio:.2f} of the ratio"
    )
    described = asdict(options) | {"data": Path(options.data).name, "results": None}
    path = options.results / f"flops-{options.shape}-{options.name}.json"
    machine.save(path, {"options": described, "weights": weights, "tokens": tokens, "flops": counts})


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
