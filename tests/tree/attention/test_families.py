"""Families whose attention is more than causal give, on the tree, what each sequence gives alone."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import families
import hybrids
import plain
import simulated_gpu
import tiny
from frictive.models import loading
from frictive.tree.batch import collate
from frictive.tree.probe import probe
from simulated_gpu import events

# Each limit is past the probe's sequences, and within the tests'.
TEMPERATURE = {"floor_scale": 20, "attn_scale": 0.5, "no_rope_layers": [1, 0]}
QUERY_SCALING = {
    **{"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0},
    **{"original_max_position_embeddings": 20, "llama_4_scaling_beta": 0.5},
}
MODELS = {
    "gpt-oss": lambda: with_strong_sinks(families.model("gpt_oss")),
    "Llama 4": lambda: families.model("llama4_text", **TEMPERATURE),
    "Llama 4 with its tower": lambda: families.model("llama4", **TEMPERATURE),
    "Gemma 4": lambda: families.model("gemma4_text"),
    "Gemma 4 with wide heads": lambda: families.model(
        "gemma4", global_head_dim=512, attention_k_eq_v=True, num_global_key_value_heads=1, initializer_range=0.05
    ),
    "DeepSeek-V3": lambda: families.model("deepseek_v3"),
    "Ministral 3": lambda: tiny.model("ministral3", rope_parameters=QUERY_SCALING, max_position_embeddings=80),
    "Qwen2-MoE": lambda: tiny.model("qwen2_moe", **families.EXPERTS, **families.SHARED_EXPERT),
}


# The simulated GPU is slow, so it leaves out what reaches no further kernel. `make test` has all of it.
ON_SIMULATED_GPU = ("gpt-oss", "Llama 4", "Gemma 4 with wide heads", "DeepSeek-V3")
not_simulated = pytest.mark.skipif(simulated_gpu.installed(), reason="reaches no further CUDA code")


@pytest.fixture(autouse=True)
def own_head_on_the_simulated_gpu(monkeypatch):
    """The fused head has tests of its own, and is slow there."""
    if simulated_gpu.installed():
        monkeypatch.setattr("frictive.tree.probe.has_foreign_head", lambda model: True)


def with_strong_sinks(model):
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.self_attn.sinks, mean=1.0)
    return model


def on_tree(model, sequences):
    scorer = probe(model, 400, tiny.DEVICE)
    assert (scorer.layout, scorer.why_unshared, scorer.mixers) == ("tree", "", {})
    return scorer(model, collate(sequences, "tree", tiny.DEVICE))[0]


def assert_as_alone(model, seed, original=None):
    # The simulated GPU gathers keys slowly, so it gets two short paths.
    sequences = hybrids.fan(2, prefix=29) if simulated_gpu.installed() else hybrids.random_tree(seed, count=6)
    assert max(len(sequence.tokens) for sequence in sequences) > 30
    plain.assert_as_alone(model, on_tree(model, sequences), sequences, original)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.families) for seed in (1, 2, 3))])
@pytest.mark.parametrize("name", ON_SIMULATED_GPU if simulated_gpu.installed() else MODELS)
def test_values_and_gradients_are_those_of_each_sequence_alone(name, seed):
    assert_as_alone(MODELS[name]().to(tiny.DEVICE), seed)


@pytest.mark.parametrize(
    "name", ["gpt-oss", *(pytest.param(name, marks=not_simulated) for name in ("Llama 4", "Gemma 4"))]
)
def test_so_they_are_when_layers_with_adapters_are_recomputed(name):
    adapter = LoraConfig(init_lora_weights=False, target_modules=["q_proj", "v_proj"])
    model = get_peft_model(MODELS[name](), adapter).to(tiny.DEVICE)
    original = copy.deepcopy(model)
    loading.checkpoint_layers(model, 4)
    assert_as_alone(model, 1, original)


@not_simulated
def test_llama_4s_temperature_holds_when_torch_recomputes_attention_alone():
    model = MODELS["Llama 4"]().to(tiny.DEVICE)
    original = copy.deepcopy(model)
    apply_activation_checkpointing(model, check_fn=lambda module: hasattr(module, "floor_scale"))
    assert_as_alone(model, 2, original)


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("gpt-oss", ["flash"] * 2),
        ("Llama 4", ["flash"] * 2),
        ("DeepSeek-V3", ["flash"] * 2),
        ("Gemma 4 with wide heads", ["flash", "efficient"] * 2),
    ],
)
def test_in_bf16_each_layer_is_one_fused_call(name, kernels):
    model = MODELS[name]().to(tiny.DEVICE, torch.bfloat16)
    scorer = probe(model, 400, tiny.DEVICE)
    with events.recording() as seen:
        scorer(model, collate(hybrids.random_tree(0, count=2), "tree", tiny.DEVICE))
    assert scorer.layout == "tree"
    assert [op for _, op in seen if "attention" in op] == [f"_{kernel}_attention_forward" for kernel in kernels]
