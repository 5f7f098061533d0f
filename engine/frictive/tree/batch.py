"""Collates sequences for the model: merged into a tree, or padded where the model cannot share."""

from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Literal

import numpy as np
import torch
from torch import Tensor

from frictive.data.example import TokenSequence
from frictive.tree import _native

if TYPE_CHECKING:  # attention takes seconds to import, and `frictive inspect` needs only `tree_size`
    from frictive.tree.attention import TreeAttentionMetadata

Layout = Literal["tree", "padded", "alone"]


@dataclass(frozen=True)
class PackedBatch:
    """One call of the model. R of its hidden states predict M scored tokens, the targets."""

    input_ids: Tensor  # [1, nodes] on the tree, else [sequences, longest]
    attention_mask: Tensor
    position_ids: Tensor | None  # [1, nodes]: each node's depth; None off the tree
    metadata: "TreeAttentionMetadata | None"  # None off the tree
    logits_to_keep: Tensor  # [R]: the indices of those hidden states in the flattened input
    hidden_index: Tensor  # [M], ascending: which of the R predicts each target
    target_ids: Tensor  # [M]
    sequence_order: Tensor  # [M]: indexing by it puts the targets back in the order of their sequences
    input_index: np.ndarray  # on the host: where each token that the model reads lies in the flattened input

    @property
    def node_of_token(self) -> Tensor:
        """The node that predicts each scored token, sequence after sequence. [M]"""
        return self.logits_to_keep[self.hidden_index[self.sequence_order]]


def collate(sequences: list[TokenSequence], layout: Layout, device: torch.device) -> list[PackedBatch]:
    if layout == "alone":
        return [_collate([with_last_token_read(sequence)], device, on_tree=False) for sequence in sequences]
    return [_collate(sequences, device, on_tree=layout == "tree")]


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


def with_last_token_read(sequence: TokenSequence) -> TokenSequence:
    """Has the model read the last token too, since the length may choose its RoPE, and a router's loss counts it."""
    return TokenSequence(np.append(sequence.tokens, np.int32(0)), np.append(sequence.scored, False))


def _collate(sequences: list[TokenSequence], device: torch.device, *, on_tree: bool) -> PackedBatch:
    tokens, offsets = _inputs(sequences)
    position_ids = metadata = None
    if on_tree:
        tree = _native.build_tree(tokens, offsets)
        input_ids = tree.tokens[None]
        attention_mask = np.ones(input_ids.shape, bool)
        input_index = tree.nodes  # where each of `tokens` is in the flattened input
        position_ids = on_device(tree.depths[None], device)
        metadata = _metadata(tree, device)
    else:
        lengths = np.diff(offsets)
        attention_mask = np.arange(lengths.max()) < lengths[:, None]
        input_ids = np.zeros(attention_mask.shape, np.int64)
        input_ids[attention_mask] = tokens
        input_index = np.flatnonzero(attention_mask)
    scored = np.concatenate([sequence.scored[1:] for sequence in sequences])
    target_ids = np.concatenate([sequence.tokens[1:] for sequence in sequences])[scored].astype(np.int64)
    logits_to_keep, hidden_index = np.unique(input_index[scored], return_inverse=True)
    head_order = hidden_index.argsort(kind="stable")  # the fused head takes each hidden state's targets together
    return PackedBatch(
        input_ids=on_device(input_ids, device),
        attention_mask=on_device(attention_mask.astype(np.int64), device),
        position_ids=position_ids,
        metadata=metadata,
        logits_to_keep=on_device(logits_to_keep, device),
        hidden_index=on_device(hidden_index[head_order], device),
        target_ids=on_device(target_ids[head_order], device),
        sequence_order=on_device(head_order.argsort(), device),
        input_index=input_index,
    )


def _metadata(tree: _native.Tree, device: torch.device) -> "TreeAttentionMetadata":
    from frictive.tree.attention import TreeAttentionMetadata

    return TreeAttentionMetadata(
        paths=on_device(tree.paths, device),
        cu_seqlens_q=on_device(tree.cu_seqlens_q.astype(np.int32), device),
        cu_seqlens_k=on_device(tree.cu_seqlens_k.astype(np.int32), device),
        query_lengths=np.diff(tree.cu_seqlens_q).tolist(),
        key_lengths=np.diff(tree.cu_seqlens_k).tolist(),
        num_nodes=len(tree.tokens),
    )
