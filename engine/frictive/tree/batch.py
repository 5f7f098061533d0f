"""Lays sequences out for the model: merged into a tree, or padded where the model cannot share."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from frictive.data.example import TokenSequence
from frictive.tree import _native
from frictive.tree.attention import TreeAttentionMetadata

Layout = Literal["tree", "padded", "alone"]


@dataclass(frozen=True)
class PackedBatch:
    """One call of the model. R of its places predict M scored tokens."""

    input_ids: Tensor  # [1, nodes] on the tree, else [sequences, longest]
    attention_mask: Tensor
    depths: Tensor | None  # [1, nodes]
    metadata: TreeAttentionMetadata | None
    logits_to_keep: Tensor  # [R], in the flattened input
    hidden_index: Tensor  # [M], ascending: which of the places predicts each word
    target_ids: Tensor  # [M]
    sequence_order: Tensor  # [M], from that order back to the sequences'


def collate(sequences: list[TokenSequence], layout: Layout, device: torch.device) -> list[PackedBatch]:
    if layout == "alone":
        return [_pass([_read_whole(sequence)], False, device) for sequence in sequences]
    return [_pass(sequences, layout == "tree", device)]


def pack(groups: list[list[TokenSequence]], layout: Layout, ranks: int, max_tokens: int) -> list[list[int]]:
    """Splits groups over micro-batches; rank r takes `[r::ranks]`. Each rank gets as many, so some may be empty."""
    tokens, offsets = _inputs([sequence for group in groups for sequence in group])
    # One group at a time keeps the ranks' numbers of model calls equal where each sequence is a call.
    budget = 0 if layout == "alone" else max_tokens
    return _native.pack(tokens, offsets, [0, *accumulate(map(len, groups))], ranks, budget, layout == "tree")


def tree_size(sequences: list[TokenSequence]) -> int:
    return len(_native.build_tree(*_inputs(sequences)).tokens)


def on_device(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def _inputs(sequences: list[TokenSequence]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens that the model reads, end to end, and their offsets. A last token is predicted but never read."""
    offsets = np.array([0, *accumulate(len(sequence.tokens) - 1 for sequence in sequences)])
    return np.concatenate([sequence.tokens[:-1] for sequence in sequences]), offsets


def _read_whole(sequence: TokenSequence) -> TokenSequence:
    """Has the model read the last token too, since the length may choose its RoPE."""
    return TokenSequence(np.append(sequence.tokens, np.int32(0)), np.append(sequence.scored, False))


def _pass(sequences: list[TokenSequence], shared: bool, device: torch.device) -> PackedBatch:
    tokens, offsets = _inputs(sequences)
    depths = metadata = None
    if shared:
        tree = _native.build_tree(tokens, offsets)
        input_ids, logits_to_keep = tree.tokens[None], tree.nodes
        real = np.ones(input_ids.shape, bool)
        depths, metadata = on_device(tree.depths[None], device), _metadata(tree, device)
    else:
        lengths = np.diff(offsets)
        real = np.arange(lengths.max()) < lengths[:, None]
        input_ids, logits_to_keep = np.zeros(real.shape, np.int64), np.flatnonzero(real)
        input_ids[real] = tokens
    scored = np.concatenate([sequence.scored[1:] for sequence in sequences])
    target_ids = np.concatenate([sequence.tokens[1:] for sequence in sequences])[scored].astype(np.int64)
    logits_to_keep, hidden_index = np.unique(logits_to_keep[scored], return_inverse=True)
    by_row = hidden_index.argsort(kind="stable")
    targets = (
        on_device(array, device)
        for array in (logits_to_keep, hidden_index[by_row], target_ids[by_row], by_row.argsort())
    )
    return PackedBatch(
        on_device(input_ids, device), on_device(real.astype(np.int64), device), depths, metadata, *targets
    )


def _metadata(tree: _native.Tree, device: torch.device) -> TreeAttentionMetadata:
    return TreeAttentionMetadata(
        on_device(tree.paths, device),
        on_device(tree.cu_seqlens_q.astype(np.int32), device),
        on_device(tree.cu_seqlens_k.astype(np.int32), device),
        np.diff(tree.cu_seqlens_q).tolist(),
        np.diff(tree.cu_seqlens_k).tolist(),
        len(tree.tokens),
    )
