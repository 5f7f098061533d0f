import numpy as np
import pytest

from frictive.tree import _native


def random_sequences(rng, count):
    """Few letters, so that prefixes, copies and forks all occur."""
    return [tuple(rng.integers(3, size=rng.integers(0, 9)).tolist()) for _ in range(count)]


def flat(sequences):
    return np.array([t for s in sequences for t in s], np.int32), np.cumsum([0, *map(len, sequences)])


def prefixes(sequences):
    return {sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)}


def test_the_tree_has_one_node_for_each_distinct_prefix():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        sequences = random_sequences(rng, rng.integers(1, 12))
        tree = _native.build_tree(*flat(sequences))
        every = [sequence[:end] for sequence in sequences for end in range(1, len(sequence) + 1)]
        prefix_of = dict(zip(tree.nodes.tolist(), every, strict=True))
        assert [prefix_of[node] for node in tree.nodes] == every
        assert len(tree.tokens) == len(prefix_of) == len(prefixes(sequences))
        assert all((tree.tokens[n], tree.depths[n]) == (p[-1], len(p) - 1) for n, p in prefix_of.items())
        for segment, path in enumerate(np.split(tree.paths, tree.cu_seqlens_k[1:])[:-1]):
            nodes = list(range(tree.cu_seqlens_q[segment], tree.cu_seqlens_q[segment + 1]))
            assert path[-len(nodes) :].tolist() == nodes
            assert [prefix_of[node] for node in path] == [prefix_of[nodes[-1]][: i + 1] for i in range(len(path))]


@pytest.mark.parametrize("shared", [True, False])
def test_packing_places_each_example_once_within_the_budget_and_equally_on_ranks(shared):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        examples = [random_sequences(rng, rng.integers(1, 5)) for _ in range(rng.integers(1, 14))]
        ranks, budget = rng.integers(1, 5), rng.integers(0, 80)
        groups = np.cumsum([0, *map(len, examples)]).tolist()
        batches = _native.pack(*flat([s for example in examples for s in example]), groups, ranks, budget, shared)
        assert len(batches) % ranks == 0
        assert sorted(index for batch in batches for index in batch) == list(range(len(examples)))
        assert all(batches) or max(map(len, batches)) == 1
        for batch in filter(lambda batch: len(batch) > 1, batches):
            members = [sequence for index in batch for sequence in examples[index]]
            assert (len(prefixes(members)) if shared else len(members) * max(map(len, members))) <= budget


def test_examples_with_a_common_prompt_go_together():
    sequences = [(*[prompt] * 20, reply) for reply in range(3) for prompt in (7, 8)]
    assert sorted(_native.pack(*flat(sequences), list(range(7)), 2, 100, True)) == [[0, 2, 4], [1, 3, 5]]


def test_ranks_get_equal_work_where_no_cut_of_the_sorted_examples_gives_it():
    """Two examples with each prompt, all after one system prompt."""
    lengths = {1: 90, 2: 70, 3: 30, 4: 10}
    sequences = [(*[0] * 50, *[prompt] * length, reply) for prompt, length in lengths.items() for reply in (5, 6)]
    batches = _native.pack(*flat(sequences), list(range(9)), 2, 1000, True)
    assert sorted(batches) == [[0, 1, 6, 7], [2, 3, 4, 5]]


def test_offsets_that_would_read_out_of_bounds_are_refused():
    with pytest.raises(ValueError, match="offsets"):
        _native.build_tree(np.arange(3), np.array([0, 5]))
    with pytest.raises(ValueError, match="groups"):
        _native.pack(np.arange(3), np.array([0, 3]), [0, 2], 1, 10, True)
