"""The scans and convolutions that `transformers` hands to flash-linear-attention, mamba-ssm and causal-conv1d."""

import copy
import inspect

import pytest
import torch

import hybrids
import plain
import tiny
from frictive.tree.batch import collate
from frictive.tree.probe import probe

SCANS = {"qwen3_5_text": "torch_chunk_gated_delta_rule", "mamba2": "mamba2_chunk_scan"}
# Sizes that the fused kernels take.
WIDER = {
    "qwen3_5_text": {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "mamba2": {"hidden_size": 64, "head_dim": 16, "state_size": 16},
}


def described(value):
    """All that a kernel may ask of an argument, but for the number and the length of its sequences."""
    if isinstance(value, torch.Tensor):
        return value.dim(), value.dtype, value.device, value.stride().index(1), value.is_contiguous()
    return value


@pytest.mark.parametrize("family", SCANS)
def test_a_kernel_is_called_on_paths_as_it_is_on_a_plain_batch(family, monkeypatch):
    def record(name):
        kernel = getattr(file, name)

        def recorded(*args, **kwargs):
            named = {key: described(value) for key, value in kwargs.items() if key not in passed_down}
            calls.append((name, list(map(described, args)), named))
            return kernel(*args, **kwargs)

        monkeypatch.setattr(file, name, recorded)

    model = hybrids.model(family, **WIDER[family]).to(tiny.DEVICE, torch.bfloat16)
    scorer = probe(model, 400, tiny.DEVICE)
    file = inspect.getmodule(type(model))
    passed_down = ("attend", "position_ids")  # `transformers` drops the keywords that a fused kernel does not name
    calls = []
    record(SCANS[family])
    record("causal_conv1d_fn")
    model(torch.arange(3, 23, device=tiny.DEVICE).view(2, 10), use_cache=False)
    on_plain_batch = calls.copy()
    calls.clear()
    scorer(model, collate(hybrids.random_tree(0, count=4, longest=10), "tree", tiny.DEVICE))[0].sum().backward()
    assert len(calls) > len(on_plain_batch) >= 2
    assert [call for call in calls if call not in on_plain_batch] == []


@pytest.mark.families
@pytest.mark.parametrize("family", SCANS)
def test_in_bf16_the_tree_is_as_close_to_fp32_as_the_plain_model_is(family):
    """On a GPU this runs the fused kernels, if they are installed. The fp32 model runs on the CPU, without them."""

    def with_gradient(model, logprobs):
        weights = torch.linspace(-1, 2, len(logprobs), device=logprobs.device)
        gradients = torch.autograd.grad(logprobs.float() @ weights, list(model.parameters()))
        return logprobs.detach().float().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).float().cpu()

    def alone(model):
        return with_gradient(model, torch.cat([plain.logprobs(model, sequence.tokens) for sequence in sequences]))

    sequences = hybrids.random_tree(1, longest=60)
    exact = hybrids.model(family, **WIDER[family]).bfloat16().float()
    model = copy.deepcopy(exact).to(tiny.DEVICE, torch.bfloat16)
    scorer = probe(model, 400, tiny.DEVICE)
    assert scorer.layout == "tree" and scorer.mixers
    on_tree = with_gradient(model, scorer(model, collate(sequences, "tree", tiny.DEVICE))[0])
    for ours, theirs, expected in zip(on_tree, alone(model), alone(exact), strict=True):
        assert (ours - expected).norm() < 2 * (theirs - expected).norm()
