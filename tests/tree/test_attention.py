import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

import tiny
from frictive.data.example import Sequence
from frictive.tree import attention
from frictive.tree.attention import Attention, attend
from frictive.tree.batch import lay_out


def forest(branches, prefix, device=tiny.DEVICE):
    """One pass, and which nodes each node may see."""
    rng = np.random.default_rng(0)
    trunk = rng.integers(50, size=prefix)
    paths = [np.concatenate([trunk[: prefix - i % 3], rng.integers(50, size=4 + i)]) for i in range(branches)]
    [one] = lay_out([Sequence(p.astype(np.int32), np.arange(len(p)) > 0) for p in paths], "tree", device)
    nodes = one.input_ids.shape[1]
    sees = torch.zeros(nodes, nodes, dtype=torch.bool, device=device)
    for path in one.runs.paths.split(one.runs.path_lengths):
        sees[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool, device=device).tril()
    return one, sees


def dense(query, key, value, sees, depths, options):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    scores = options.softcap * torch.tanh(scores / options.softcap) if options.softcap else scores
    sees = sees & (depths[:, None] - depths < (options.window or len(depths)))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [Attention(0.3), Attention(0.3, window=7), Attention(0.3, softcap=1.5)])
@pytest.mark.parametrize(("branches", "prefix"), [(3, 10), (16, 300)])
def test_it_equals_dense_attention_under_the_trees_mask(branches, prefix, options, dtype):
    one, sees = forest(branches, prefix)
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(len(sees), heads, 16, device=tiny.DEVICE).to(dtype) for heads in (4, 2, 2, 4))
    exact = [x.double().requires_grad_() for x in inputs]
    ours = attend(*(x.requires_grad_() for x in inputs), one.runs, options)
    theirs = dense(*exact, sees, one.depths[0], options)
    ours, theirs = ([y, *torch.autograd.grad(y, x, upstream.to(y.dtype))] for y, x in ((ours, inputs), (theirs, exact)))
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() / b.norm() < (1e-5 if dtype == torch.float32 else 1e-2)


def test_what_is_kept_for_backward_does_not_grow_with_branches_times_prefix():
    one, sees = forest(32, 600)
    query, key, value = (torch.randn(len(sees), 2, 16, device=tiny.DEVICE, requires_grad=True) for _ in range(3))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        attend(query, key, value, one.runs, Attention(0.3))
    assert 0 < sum(kept) < 5 * query.numel()


def test_the_peak_for_each_node_does_not_grow_with_the_branches():
    def peak(branches):
        one, sees = forest(branches, 2000)
        query, key, value = (torch.randn(len(sees), 2, 16, device=tiny.DEVICE, requires_grad=True) for _ in range(3))
        with tiny.Peak([query, key, value]) as tracked:
            attend(query, key, value, one.runs, Attention(0.3)).sum().backward()
        return tracked.most / len(sees)

    assert peak(48) < 1.2 * peak(12)


def test_the_flash_call_suits_torchs_operator(monkeypatch):
    monkeypatch.setattr(attention, "FLASH_ATTN", False)
    runs = forest(3, 10, torch.device("cpu"))[0].runs
    with FakeTensorMode(allow_non_fake_inputs=True):
        query = torch.empty(sum(runs.run_lengths), 4, 16, dtype=torch.bfloat16, requires_grad=True)
        key = torch.empty(sum(runs.path_lengths), 2, 16, dtype=torch.bfloat16, requires_grad=True)
        output = attention.flash(query, key, key, runs, Attention(0.3, window=7))
        output.sum().backward()
    assert (output.shape, key.grad.shape) == (query.shape, key.shape)
