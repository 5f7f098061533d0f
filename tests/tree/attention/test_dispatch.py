import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

import simulated_gpu
import tiny
from frictive.data.example import TokenSequence
from frictive.tree.attention import Attention, attend, cpu, cuda
from frictive.tree.batch import collate
from simulated_gpu import cuda_only, events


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


def dense(query, key, value, sinks, sees, depths, options):
    sees = sees & (depths[:, None] - depths < (options.window or len(depths)))
    chunks = depths // (options.chunk or len(depths))
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.scale
    scores = options.softcap * torch.tanh(scores / options.softcap) if options.softcap else scores
    weights = scores.exp() * (sees & (chunks[:, None] == chunks))
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def assert_equals_float64(batch, sees, options, dtype, has_sinks=False, sizes=(16, 16), kv_heads=2):
    """The output, and the gradients of queries, keys, values and sinks."""
    torch.manual_seed(0)
    shapes = [(4, sizes[0]), (kv_heads, sizes[0]), (kv_heads, sizes[1]), (4, sizes[1])]
    *inputs, upstream = (torch.randn(len(sees), *shape, device=tiny.DEVICE).to(dtype) for shape in shapes)
    inputs += [torch.tensor([-1.0, 0.5, 2.0, 4.0], device=tiny.DEVICE)] if has_sinks else []
    exact = [x.double().detach().requires_grad_() for x in inputs]
    inputs = [x.requires_grad_() for x in inputs]
    ours = attend(*inputs[:3], batch.metadata, replace(options, sinks=inputs[3] if has_sinks else None))
    theirs = dense(*exact[:3], exact[3] if has_sinks else None, sees, batch.position_ids[0], options)
    ours, theirs = ([y, *torch.autograd.grad(y, x, upstream.to(y.dtype))] for y, x in ((ours, inputs), (theirs, exact)))
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() / b.norm() < (1e-5 if dtype == torch.float32 else 1e-2)


@pytest.fixture(params=["torch", "flash-attn" if tiny.DEVICE.type == "cuda" else "ours"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(cuda, "FLASH_ATTN", request.param == "flash-attn")
    monkeypatch.setattr(cpu, "USABLE", cpu.USABLE and request.param == "ours")
    if request.param == "flash-attn" and simulated_gpu.installed():
        monkeypatch.setitem(sys.modules, "flash_attn", cuda_only)
    elif request.param == "flash-attn":
        pytest.importorskip("flash_attn")


CASES = {
    "plain": (Attention(0.3), {}),
    "window": (Attention(0.3, window=7), {}),
    "soft cap": (Attention(0.3, softcap=1.5), {}),
    "chunks": (Attention(0.3, chunk=6), {}),
    "sinks": (Attention(0.3), {"has_sinks": True}),
    "sinks and a window": (Attention(0.3, window=7), {"has_sinks": True}),
    "narrow values": (Attention(0.3), {"sizes": (24, 16)}),
    "wide heads": (Attention(0.05), {"sizes": (264, 264), "kv_heads": 1}),
    "wide heads and a window": (Attention(0.05, window=7), {"sizes": (264, 264), "kv_heads": 1}),
}


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES)
def test_it_equals_dense_attention_under_the_trees_mask(case, dtype):
    options, shapes = CASES[case]
    assert_equals_float64(*forest(3, 10), options, dtype, **shapes)


@pytest.mark.usefixtures("back_end")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", ["plain", "window", "soft cap", "sinks"])
def test_so_it_does_when_many_branches_share_a_long_prefix(case, dtype):
    options, shapes = CASES[case]
    assert_equals_float64(*(forest(6, 40) if simulated_gpu.installed() else forest(16, 300)), options, dtype, **shapes)


@pytest.mark.parametrize("seed", range(2 if simulated_gpu.installed() else 20))
def test_so_it_does_wherever_windows_and_chunks_end(seed):
    branches, prefix, window, chunk = np.random.default_rng(seed).integers([1, 3, 2, 2], [6, 20, 30, 30]).tolist()
    options = Attention(0.3, window=window if seed % 2 else None, chunk=chunk)
    assert_equals_float64(*forest(branches, prefix), options, torch.float32, has_sinks=seed % 3 == 0)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("case", "kernel"),
    [("chunks", "flash"), ("sinks and a window", "flash"), ("narrow values", "flash"), ("wide heads", "efficient")],
)
def test_one_fused_call_takes_all_segments(case, kernel):
    options, shapes = CASES[case]
    with events.recording() as seen:
        assert_equals_float64(*forest(3, 4), options, torch.bfloat16, **shapes)
    names = [name for _, name in seen if "attention" in name]
    assert names == [f"_{kernel}_attention_forward", f"_{kernel}_attention_backward"]


def test_a_window_bounds_the_keys_that_are_gathered():
    metadata = forest(16, 300)[0].metadata
    assert len(metadata.visible_to(Attention(0.3, window=7)).paths) <= metadata.num_nodes + 16 * 6


def test_padding_short_segments_to_a_long_one_stays_within_the_limit():
    paths = [np.full(length, token, np.int32) for token, length in enumerate([101, *[3] * 30])]
    [batch] = collate([TokenSequence(path, np.arange(len(path)) > 0) for path in paths], "tree", tiny.DEVICE)
    assert len(batch.metadata.parts(200, pad_queries=False)) == 1
    assert [part.query_lengths for part in batch.metadata.parts(200, pad_queries=True)] == [[100, 2], [2] * 29]


@pytest.mark.skipif(simulated_gpu.installed(), reason="too long for the interpreter")
def test_the_peak_for_each_node_does_not_grow_with_the_branches(monkeypatch):
    monkeypatch.setattr(cpu, "USABLE", False)  # that kernel gathers nothing

    def peak(branches):
        batch, sees = forest(branches, 2000)
        query, key, value = (torch.randn(len(sees), 2, 16, device=tiny.DEVICE, requires_grad=True) for _ in range(3))
        with tiny.Peak([query, key, value]) as tracked:
            attend(query, key, value, batch.metadata, Attention(0.3)).sum().backward()
        return tracked.most / len(sees)

    assert peak(48) < 1.2 * peak(12)
