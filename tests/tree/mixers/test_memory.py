import pytest
import torch
from torch import nn

import hybrids
import tiny
from frictive.config import Settings
from frictive.models.size import Size
from frictive.parallel.plan import Machine, Plan
from frictive.tree.batch import collate, tree_size
from frictive.tree.mixers import memory
from frictive.tree.mixers.memory import PathMemory, path_memory
from frictive.tree.probe import probe


class Squashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.wider = nn.Linear(8, 100, bias=False, device="meta")

    def forward(self, hidden):
        return self.wider(hidden).cumsum(1).tanh()


@pytest.mark.parametrize("packages", [(), ("torch",)], ids=["on meta", "on the GPU, if there is one"])
def test_what_a_mixer_saves_is_measured(packages, monkeypatch):
    monkeypatch.setattr(memory, "KERNEL_PACKAGES", packages)
    mixer = Squashed()
    devices = set()
    mixer.register_forward_pre_hook(lambda _, args: devices.add(args[0].device.type))
    found = path_memory(mixer, 8, 100, torch.float32)
    assert found.saved == 4 * 100 < found.peak  # only the output of tanh
    assert devices == {"cuda" if packages and tiny.DEVICE.type == "cuda" else "meta"}


@pytest.mark.parametrize("family", hybrids.REQUIRED)
def test_each_familys_mixer_can_be_measured(family, monkeypatch):
    monkeypatch.setattr(memory, "TYPICAL_BYTES", 0)
    size = Size.of(hybrids.model(family).config, Settings())
    assert size.mixer_layers == (2 if family in ("mamba2", "falcon_h1") else 1)
    assert size.attention_layers == {"mamba2": 0, "falcon_h1": 2}.get(family, 1)
    assert 0 < size.path_memory.saved < size.path_memory.peak


def test_linear_attention_without_a_convolution_is_counted_as_a_mixer():
    size = Size.of(hybrids.model("minimax").config, Settings())
    assert (size.mixer_layers, size.attention_layers) == (1, 1)
    assert size.path_memory.saved > 0


def test_a_mixer_that_cannot_run_alone_is_estimated():
    assert path_memory(nn.Bilinear(8, 8, 100, device="meta"), 8, 100, torch.float32) == PathMemory(3200, 6400)


def test_the_plan_covers_a_tree_with_many_branches():
    model = hybrids.model("qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)
    sequences = hybrids.fan(4, prefix=250)
    cpu = torch.device("cpu")
    scorer = probe(model, 400, cpu)
    with tiny.Peak(model.parameters()) as taken:
        scorer(model, collate(sequences, "tree", cpu))[0].sum().backward()
    size = Size.of(model.config, Settings(precision="fp32"))
    planned = Plan(size, Machine(1, 0, "cpu"), {}, itemsize=4, max_tokens=tree_size(sequences)).parts.activations
    assert 0.5 * planned < taken.most <= planned
