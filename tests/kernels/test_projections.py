import pytest
import torch

import tiny
from frictive_kernels import backend
from frictive_kernels.projections import Projection, project
from simulated_gpu import events


def random_projection(generator, size, dtype=torch.float32):
    """With or without a bias and an adapter, and with any of its tensors frozen."""

    def chance():
        return torch.rand((), generator=generator).item() < 0.7

    def tensor(*shape):
        return torch.randn(shape, generator=generator).to(tiny.DEVICE, dtype).requires_grad_(chance())

    outputs, rank = torch.randint(1, 12, (2,), generator=generator).tolist()
    adapter = (tensor(rank, size), tensor(outputs, rank), 1 / rank) if chance() else ()
    return Projection(tensor(outputs, size), tensor(outputs) if chance() else None, *adapter)


def by_the_formula(inputs, layer):
    outputs = inputs.double() @ layer.weight.double().T + (0 if layer.bias is None else layer.bias)
    if layer.lora_a is None:
        return outputs
    return outputs + layer.scale * inputs.double() @ layer.lora_a.double().T @ layer.lora_b.double().T


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_values_and_gradients_are_the_formulas(seed, onednn, monkeypatch):
    monkeypatch.setattr(backend, "ONEDNN", onednn and torch.backends.mkldnn.is_available())
    generator, dtype = torch.Generator().manual_seed(seed), torch.bfloat16 if seed % 4 == 3 else torch.float32
    layers = [random_projection(generator, 9, dtype) for _ in range(1 + seed % 3)]
    inputs = torch.randn(2, 5, 9, generator=generator).to(tiny.DEVICE, dtype).requires_grad_(seed % 5 > 0)
    tensors = [inputs, *(tensor for layer in layers for tensor in layer[:4] if tensor is not None)]
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    ours = torch.cat(project(inputs, layers), -1)
    theirs = torch.cat([by_the_formula(inputs, layer) for layer in layers], -1)
    upstream = torch.randn(ours.shape, generator=generator).to(tiny.DEVICE, dtype)
    ours, theirs = ([y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))] for y in (ours, theirs))
    for a, b in zip(ours, theirs, strict=True):
        assert (a - b).norm() / b.norm() < (1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.simulated
def test_nothing_but_products_touches_a_wide_tensor():
    def tensor(*shape, trains=True):
        return torch.ones(shape, device=tiny.DEVICE, requires_grad=trains)

    def note(event):
        if event.kind == "kernel" and any(output.shape == (7, 16) for output in event.outputs):
            kernels.add(event.name)

    layers = [Projection(tensor(16, 16, trains=False), None, tensor(2, 16), tensor(16, 2), 2.0) for _ in range(3)]
    inputs, upstream, kernels = tensor(7, 16), [tensor(7, 16, trains=False)] * 3, set()
    with events.listening(note):
        torch.autograd.grad(project(inputs, layers), inputs, upstream)
    assert kernels == {"mm", "addmm", "addmm_"}
