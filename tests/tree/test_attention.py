import sys

import numpy as np
import pytest
import torch

import simulated_gpu
import tiny
from frictive.data.example import TokenSequence
from frictive.tree import attention, attention_cpu
from frictive.tree.attention import Attention, attend
from frictive.tree.batch import collate
from simulated_gpu import cuda_only


def forest(branches, prefix, device=tiny.DEVICE):
    """One pass, and which nodes each node may see."""
    rng = np.random.default_rng(0)
    trunk = rng.integers(50, size=prefix)
    paths = [np.concatenate([trunk[: prefix - i % 3], rng.integers(50, size=4 + i)]) for i in range(branches)]
    [batch] = collate([TokenSequence(p.astype(np.int32), np.arange(len(p)) > 0) for p in paths], "tree", device)
    nodes = batch.input_ids.shape[1]
    sees = torch.zeros(nodes, nodes, dtype=torch.bool, device=device)
    for path in batch.metadata.paths.split(batch.metadata.key_lengths):
        sees[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool, device=device).tril()
    return batch, sees


def masked(query, key, value, sees, scale, softcap):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value)


def dense(query, key, value, sees, depths, options):
    near = depths[:, None] - depths < (options.window or len(depths))
    return masked(query, key, value, sees & near, options.scale, options.softcap)


@pytest.fixture(params=["torch", "flash-attn" if tiny.DEVICE.type == "cuda" else "ours"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(attention, "FLASH_ATTN", request.param == "flash-attn")
    monkeypatch.setattr(attention_cpu, "USABLE", attention_cpu.USABLE and request.param == "ours")
    if request.param == "flash-attn" and simulated_gpu.installed():
        monkeypatch.setitem(sys.modules, "flash_attn", cuda_only)
    elif request.param == "flash-attn":
        pytest.importorskip("flash_attn")


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [Attention(0.3), Attention(0.3, window=7), Attention(0.3, softcap=1.5)])
@pytest.mark.parametrize(("branches", "prefix"), [(3, 10), (9, 40) if simulated_gpu.installed() else (16, 300)])
def test_it_equals_dense_attention_under_the_trees_mask(branches, prefix, options, dtype):
    batch, sees = forest(branches, prefix)
    torch.manual_seed(0)
    *inputs, upstream = (torch.randn(len(sees), heads, 16, device=tiny.DEVICE).to(dtype) for heads in (4, 2, 2, 4))
    exact = [x.double().requires_grad_() for x in inputs]
    ours = attend(*(x.requires_grad_() for x in inputs), batch.metadata, options)
    theirs = dense(*exact, sees, batch.position_ids[0], options)
    ours, theirs = ([y, *torch.autograd.grad(y, x, upstream.to(y.dtype))] for y, x in ((ours, inputs), (theirs, exact)))
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() / b.norm() < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.mark.skipif(simulated_gpu.installed(), reason="too long for the interpreter")
def test_the_peak_for_each_node_does_not_grow_with_the_branches(monkeypatch):
    monkeypatch.setattr(attention_cpu, "USABLE", False)  # that kernel gathers nothing

    def peak(branches):
        batch, sees = forest(branches, 2000)
        query, key, value = (torch.randn(len(sees), 2, 16, device=tiny.DEVICE, requires_grad=True) for _ in range(3))
        with tiny.Peak([query, key, value]) as tracked:
            attend(query, key, value, batch.metadata, Attention(0.3)).sum().backward()
        return tracked.most / len(sees)

    assert peak(48) < 1.2 * peak(12)
