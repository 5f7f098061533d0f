"""Lays sequences out for the model: merged into a tree, or padded where the model cannot share."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from frictive.data.example import Sequence
from frictive.tree import _native
from frictive.tree.attention import Runs

Layout = Literal["tree", "padded", "alone"]


@dataclass(frozen=True)
class Pass:
    """One call of the model. R of its places predict M scored tokens."""

    input_ids: Tensor  # [1, nodes] on the tree, else [sequences, longest]
    attention_mask: Tensor
    depths: Tensor | None  # [1, nodes]
    runs: Runs | None
    places: Tensor  # [R], in the flattened input
    rows: Tensor  # [M], ascending: which of the places predicts each word
    words: Tensor  # [M]
    order: Tensor  # [M], from that order back to the sequences'


def lay_out(sequences: list[Sequence], layout: Layout, device: torch.device) -> list[Pass]:
    if layout == "alone":
        return [_pass([_read_whole(sequence)], False, device) for sequence in sequences]
    return [_pass(sequences, layout == "tree", device)]


def pack(groups: list[list[Sequence]], layout: Layout, ranks: int, max_tokens: int) -> list[list[int]]:
    """Splits groups over micro-batches; rank r takes `[r::ranks]`. Each rank gets as many, so some may be empty."""
    tokens, offsets = _inputs([sequence for group in groups for sequence in group])
    # One group at a time keeps the ranks' numbers of model calls equal where each sequence is a call.
    budget = 0 if layout == "alone" else max_tokens
    return _native.pack(tokens, offsets, [0, *accumulate(map(len, groups))], ranks, budget, layout == "tree")


def tree_size(sequences: list[Sequence]) -> int:
    return len(_native.build_tree(*_inputs(sequences)).tokens)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _inputs(sequences: list[Sequence]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that the model reads, end to end, and their offsets. A last token is predicted but never read."""
    offsets = np.array([0, *accumulate(len(sequence.tokens) - 1 for sequence in sequences)])
    return np.concatenate([sequence.tokens[:-1] for sequence in sequences]), offsets


def _read_whole(sequence: Sequence) -> Sequence:
    """Has the model read the last token too, since the length may choose its RoPE."""
    return Sequence(np.append(sequence.tokens, np.int32(0)), np.append(sequence.scored, False))


def _pass(sequences: list[Sequence], shared: bool, device: torch.device) -> Pass:
    tokens, offsets = _inputs(sequences)
    depths = runs = None
    if shared:
        tree = _native.build_tree(tokens, offsets)
        input_ids, places = tree.tokens[None], tree.nodes
        real = np.ones(input_ids.shape, bool)
        depths, runs = on_device(tree.depths[None], device), _runs(tree, device)
    else:
        lengths = np.diff(offsets)
        real = np.arange(lengths.max()) < lengths[:, None]
        input_ids, places = np.zeros(real.shape, np.int64), np.flatnonzero(real)
        input_ids[real] = tokens
    scored = np.concatenate([sequence.scored[1:] for sequence in sequences])
    words = np.concatenate([sequence.tokens[1:] for sequence in sequences])[scored].astype(np.int64)
    places, rows = np.unique(places[scored], return_inverse=True)
    by_row = rows.argsort(kind="stable")
    targets = (on_device(array, device) for array in (places, rows[by_row], words[by_row], by_row.argsort()))
    return Pass(on_device(input_ids, device), on_device(real.astype(np.int64), device), depths, runs, *targets)


def _runs(tree: _native.Tree, device: torch.device) -> Runs:
    return Runs(
        on_device(tree.paths, device),
        on_device(tree.run_offsets.astype(np.int32), device),
        on_device(tree.path_offsets.astype(np.int32), device),
        np.diff(tree.run_offsets).tolist(),
        np.diff(tree.path_offsets).tolist(),
        len(tree.tokens),
    )
