"""A library that moves a private name stops the run. It never changes the run's results in silence."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from transformers.integrations import hub_kernels

import tiny
from frictive.errors import UserError
from frictive.models import loading, lora, private_names
from frictive.models.source import Source

TOKENS = torch.arange(8)[None]


def adapted(*, continued):
    model = get_peft_model(tiny.model(), LoraConfig(init_lora_weights=False))
    if continued:
        model.add_adapter(lora.STARTING_ADAPTER, LoraConfig(inference_mode=True))  # it starts at zero
    return model


def trained_names(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


@pytest.mark.parametrize("continued", [False, True])
def test_the_reference_is_the_starting_model_and_the_same_weights_train(continued):
    model = adapted(continued=continued)
    trained = trained_names(model)
    start = tiny.model()(TOKENS).logits
    with lora.as_it_started(model):
        assert torch.equal(model(TOKENS).logits, start)
        assert trained_names(model) == trained
    assert not torch.allclose(model(TOKENS).logits, start)


@pytest.mark.parametrize(
    ("continued", "public", "unswitched"), [(False, "disable_adapters", False), (True, "active_adapter", "default")]
)
def test_a_switch_that_peft_no_longer_reads_is_refused(continued, public, unswitched, monkeypatch):
    model = adapted(continued=continued)
    monkeypatch.setattr(LoraLayer, public, property(lambda _: unswitched))
    with pytest.raises(UserError, match=f"`_{public}`, which the installed peft"), lora.as_it_started(model):
        pass


def test_no_model_is_built_if_downloads_of_kernels_cannot_be_blocked(tmp_path, monkeypatch):
    source = Source.find(tiny.save(tmp_path, tiny.model()))
    monkeypatch.setattr(transformers.utils, "is_kernels_available", lambda: True)
    monkeypatch.delattr(hub_kernels, "get_kernel_hub", raising=False)
    with pytest.raises(UserError, match="get_kernel_hub"):
        loading.load(source, torch.float32)
    with pytest.raises(UserError, match="get_kernel_hub"):
        loading.on_meta(source.config, torch.float32)


def test_fused_experts_have_the_gate_that_is_replaced():
    experts = tiny.model("mixtral").model.layers[0].mlp.experts
    assert callable(getattr(experts, private_names.expert_gate_name()))
