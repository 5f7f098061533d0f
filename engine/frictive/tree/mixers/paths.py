"""The tree's paths from root to leaf, as right-padded batches of similar length."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from frictive.tree.attention import TreeAttentionMetadata
from frictive.tree.batch import on_device
from frictive_kernels.gather import RowGather

# A mixer keeps its activations for this many path tokens for each token of capacity, and recomputes the other paths
# group by group, so memory does not grow with branches × prefix. Sequences that share nothing need no recomputation.
KEPT_PATHS = 1.25
MAX_PADDING = 0.125  # as a fraction of a group
# Splitting a group of this many tokens would cost more in launches than it saves in padding.
SMALL_GROUP = {"cuda": 4096, "cpu": 512}


@dataclass(frozen=True)
class PathGroup:
    """P paths, padded to the length L. Each node of the tree is owned by one path of one group."""

    shape: tuple[int, int]  # P, L
    gather: RowGather  # by the node at each of the P × L positions
    owned: Tensor  # the positions whose nodes these paths own
    recomputed: bool

    def spread(self, values: Tensor) -> Tensor:
        """[1, nodes, ...] -> [P, L, ...]"""
        rows = values.reshape(values.shape[1], -1)
        rows = self.gather(rows) if rows.is_floating_point() else rows[self.gather.index]
        return rows.view(*self.shape, *values.shape[2:])

    def pick(self, values: Tensor) -> Tensor:
        """[P, L, ...] -> [owned nodes, ...]"""
        return values.flatten(0, 1).index_select(0, self.owned)


@dataclass(frozen=True)
class Paths:
    groups: list[PathGroup]
    node_order: Tensor  # [nodes]: indexing by it puts the groups' owned nodes, end to end, in the tree's order

    @property
    def tree_shape(self) -> tuple[int, int]:
        return 1, len(self.node_order)

    @classmethod
    def of(cls, metadata: TreeAttentionMetadata, planned_tokens: int = 0) -> "Paths":
        """A tree that is smaller than memory was planned for uses the rest for larger groups, and recomputes fewer."""
        device = metadata.paths.device
        capacity = max(metadata.num_nodes, planned_tokens)
        lengths = np.array(metadata.key_lengths)
        shared = lengths - metadata.query_lengths
        # Where the next segment carries a path on, the longer path serves for both.
        is_leaf = np.append(shared[1:] < lengths[:-1], True)
        starts = (lengths.cumsum() - lengths)[is_leaf]  # in `metadata.paths`
        node_ends = np.cumsum(metadata.query_lengths)[is_leaf]  # a path owns the nodes since the path before it
        lengths = lengths[is_leaf]
        first_owned = lengths - np.diff(node_ends, prepend=0)  # as a depth

        groups = []
        owned_nodes = []
        room = KEPT_PATHS * capacity
        for members in _similar_lengths(lengths, capacity, SMALL_GROUP[device.type]):
            column = members[:, None]
            depths = np.arange(lengths[members[0]])
            is_real = depths < lengths[column]
            is_owned = is_real & (depths >= first_owned[column])
            # The padding is the end of the longest path: ordinary values, at the positions that come next.
            path_index = np.where(is_real, starts[column], starts[members[0]]) + depths
            gather = RowGather(metadata.paths[on_device(path_index.ravel(), device)], metadata.num_nodes)
            recomputed = is_real.size > room
            room -= 0 if recomputed else is_real.size
            owned = on_device(np.flatnonzero(is_owned), device)
            groups.append(PathGroup((len(members), len(depths)), gather, owned, recomputed))
            owned_nodes.append((node_ends[column] - lengths[column] + depths)[is_owned])
        return cls(groups, on_device(np.concatenate(owned_nodes).argsort(), device))


def _similar_lengths(lengths: np.ndarray, max_tokens: int, small_group: int) -> Iterator[np.ndarray]:
    """Groups of indices, each with its longest first, that have up to `max_tokens` once they are padded."""
    remaining = np.argsort(-lengths, kind="stable")
    while len(remaining):
        padded = lengths[remaining[0]] * np.arange(1, len(remaining) + 1)
        is_dense = lengths[remaining].cumsum() >= (1 - MAX_PADDING) * padded
        count = np.count_nonzero((padded <= max_tokens) & (is_dense | (padded <= small_group)))
        yield remaining[:count]
        remaining = remaining[count:]
