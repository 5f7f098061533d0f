import pytest
import torch

import hybrids
import tiny
from frictive.tree.batch import collate
from frictive.tree.mixers import paths
from frictive.tree.mixers.paths import Paths


@pytest.mark.parametrize("seed", range(10))
def test_each_node_is_picked_from_the_end_of_its_own_prefix(seed, monkeypatch):
    monkeypatch.setattr(paths, "SMALL_GROUP", 0)
    sequences = hybrids.random_tree(seed, count=4 * seed + 1)
    [batch] = collate(sequences, "tree", tiny.DEVICE)
    found = Paths.of(batch.metadata)
    sums = torch.cat([group.pick(group.spread(batch.input_ids).cumsum(1)) for group in found.groups])[found.node_order]
    assert sums[batch.node_of_token].tolist() == [total for s in sequences for total in s.tokens[:-1].cumsum()]

    inputs = {tuple(sequence.tokens[:-1]) for sequence in sequences}
    leaves = [path for path in inputs if not any(other[: len(path)] == path for other in inputs - {path})]
    sizes = [group.shape[0] * group.shape[1] for group in found.groups]
    assert sum(group.shape[0] for group in found.groups) == len(leaves)
    assert sum(sizes) * (1 - paths.MAX_PADDING) <= sum(map(len, leaves))
    assert max(sizes) <= len(sums)
    assert sum(size for size, group in zip(sizes, found.groups, strict=True) if not group.recomputed) <= 1.25 * len(
        sums
    )
