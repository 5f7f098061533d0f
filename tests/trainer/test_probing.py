from unittest.mock import Mock

import pytest
from transformers.models.llama.modeling_llama import LlamaMLP

import frictive
import tiny
from frictive.trainer import probing


@pytest.fixture
def probe(monkeypatch):
    monkeypatch.setattr(probing, "probe", Mock(wraps=probing.probe))
    return probing.probe


def losses(model, folder, **changes):
    settings = {"data": tiny.friction_rows(4), "batch_size": 2, "learning_rate": 1e-3} | changes
    return [line["loss"] for line in frictive.train("dpo", model=model, output_dir=folder, **settings).metrics]


def test_a_sweep_probes_its_model_once_and_trains_alike(llama, probe):
    first = losses(llama, "first")
    assert losses(llama, "other", beta=0.5) != first
    assert losses(llama, "again") == first
    assert probe.call_count == 1


def test_a_model_is_probed_again_when_its_weights_precision_or_code_change(probe, monkeypatch):
    model = tiny.save("model", tiny.model())
    losses(model, "first")
    tiny.save("model", tiny.model(seed=1))
    losses(model, "new-weights")
    losses(model, "new-precision", precision="fp32" if tiny.DEVICE.type == "cuda" else "bf16")
    monkeypatch.setattr(
        LlamaMLP, "forward", lambda mlp, hidden: mlp.down_proj(mlp.up_proj(hidden) * mlp.gate_proj(hidden))
    )
    losses(model, "new-code")
    assert probe.call_count == 4
