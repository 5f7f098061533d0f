import pytest
import torch

import hybrids
import tiny
from frictive.tree.batch import collate
from frictive.tree.mixers import paths
from frictive.tree.mixers.paths import Paths


@pytest.mark.parametrize("seed", range(10))
def test_each_node_is_picked_from_the_end_of_its_own_prefix(seed, monkeypatch):
    monkeypatch.setitem(paths.SMALL_GROUP, tiny.DEVICE.type, 0)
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
    kept = [size for size, group in zip(sizes, found.groups, strict=True) if not group.recomputed]
    assert sum(kept) <= 1.25 * len(sums)


def test_memory_that_the_plan_has_to_spare_saves_groups_and_recomputation():
    [batch] = collate(hybrids.fan(8), "tree", tiny.DEVICE)

    def groups(planned_tokens):
        return [(group.shape, group.recomputed) for group in Paths.of(batch.metadata, planned_tokens).groups]

    assert groups(0) == [((1, 201), False)] + [((1, 201), True)] * 7
    assert groups(4 * 201) == [((4, 201), False), ((4, 201), True)]
    assert groups(8 * 201) == [((8, 201), False)]
