"""The bytes that a layer moves for each token, outside its large products and attention, forward and backward."""

import numpy as np
import pytest
import torch

import cost_model
import tiny
from frictive.config import Settings
from frictive.data.example import TokenSequence
from frictive.models import lora
from frictive.models.layers import liger, linear
from frictive.tree.batch import collate
from frictive.tree.scoring import Head, ModelScorer, language_model
from simulated_gpu import dry_run, events

SCALE = 8  # Llama-3-8B is this many times as wide
SIZES = {"hidden_size": 512, "intermediate_size": 1792, "num_attention_heads": 4, "num_key_value_heads": 1}


def bytes_moved(family, layers, lora_r, lengths):
    """In one micro-batch of each length."""
    model = tiny.model(family, num_hidden_layers=layers, head_dim=128, **SIZES)
    model = (lora.add(model, Settings(lora_r=lora_r), False) if lora_r else model).to(tiny.DEVICE, torch.bfloat16)
    linear.fuse(model, share_inputs=True)
    for patch in liger.patches(language_model(model).get_decoder(), tiny.DEVICE):
        patch.apply()
    for length in lengths:
        model.zero_grad()
        passes = collate([TokenSequence(np.ones(length, np.int32), np.arange(length) > 0)], "tree", tiny.DEVICE)
        with dry_run.without_values(), events.listening(cost := cost_model.Cost(gpus=1)):
            ModelScorer("tree", Head(1.0, None))(model, passes)[0].sum().backward()
        yield cost.bytes


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("family", "lora_r", "most"),
    [("llama", 0, 0.5e6), ("llama", 2, 1.2e6), ("qwen3", 0, 0.55e6), ("gemma3_text", 0, 0.65e6)],
)
def test_a_layer_moves_few_bytes(family, lora_r, most, monkeypatch):
    """Differences between two depths and two lengths leave out the head and the weights."""
    monkeypatch.setattr("cost_model.NARROW", 16)
    (short, long), (deeper_short, deeper_long) = (bytes_moved(family, depth, lora_r, (64, 128)) for depth in (1, 2))
    moved = SCALE * ((deeper_long - deeper_short) - (long - short)) / 64
    assert 0.3e6 < moved < most
