"""Liger's kernels in each family give what the family's own layers give, and touch nothing else."""

import copy
import inspect

import numpy as np
import pytest
import torch

import launch
import plain
import tiny
from frictive import tree_logprobs
from frictive.data.example import TokenSequence
from frictive.models.layers import liger, linear
from frictive.tree.batch import collate
from frictive.tree.probe import probe
from simulated_gpu import events

ALL, NO_ROPE, NO_MLP = {*liger.PARTS}, {"RMSNorm", "gated MLP"}, {"RMSNorm", "RoPE"}
EXPERTS = {"num_experts": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LATENT = {"num_key_value_heads": 4, "head_dim": "unset", "q_lora_rank": 16, "kv_lora_rank": 16, "v_head_dim": 16}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "first_k_dense_replace": 1, "n_routed_experts": 4}
LATENT |= {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 16}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
FAMILIES = {
    "llama": (ALL, {}),
    "qwen2": (ALL, {}),
    "qwen3": (ALL, {}),
    "qwen3_moe": (ALL, EXPERTS),
    "qwen3_5_text": (ALL, HYBRID),
    "mistral": (ALL, {}),
    "mixtral": (ALL, EXPERTS),
    "gemma2": (ALL, {"attention": "eager"}),
    "gemma3_text": (ALL, {}),
    "gemma4_text": (
        NO_ROPE,
        {"vocab_size_per_layer_input": tiny.VOCABULARY, "hidden_size_per_layer_input": 8, "global_head_dim": 8},
    ),
    "granite": (ALL, {}),
    "phi3": (ALL, {"partial_rotary_factor": 0.5}),
    "olmo2": (ALL, {}),
    "glm4": (NO_ROPE, {}),
    "gpt_oss": (NO_MLP, EXPERTS),
    "llama4_text": (ALL, EXPERTS | {"intermediate_size_mlp": 32}),
    "deepseek_v3": (ALL, LATENT),
    "falcon_h1": (ALL, MAMBA | {"mlp_multipliers": [0.5, 1.5]}),
}
SEQUENCES = [
    TokenSequence(np.array(ids, np.int32), np.arange(len(ids)) > 0) for ids in ([5, 6, 7, 8], [5, 6, 9, 10, 11])
]
ROWS = [{"prompt": "a b", "chosen": "c", "rejected": "d"}]


def with_varied_norms(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += (parameter.dim() == 1) * 0.3 * torch.randn_like(parameter)
    return model.to(tiny.DEVICE)


@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_the_plain_layers(family):
    parts, changes = FAMILIES[family]
    original = with_varied_norms(tiny.model(family, **changes))
    model = copy.deepcopy(original)
    patches = liger.patches(model.get_decoder(), tiny.DEVICE)
    assert liger.supports(family) and {patch.part for patch in patches} == parts
    linear.fuse(model, share_inputs=True)
    for patch in patches:
        patch.apply()

    scorer = probe(original, 8, tiny.DEVICE)
    ours = scorer(model, collate(SEQUENCES, scorer.layout, tiny.DEVICE)).logprobs
    theirs = torch.cat([plain.logprobs(original, sequence.tokens) for sequence in SEQUENCES])
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 1, len(ours), device=tiny.DEVICE)
    ours = torch.autograd.grad(ours @ weights, list(model.parameters()), materialize_grads=True)
    theirs = torch.autograd.grad(theirs @ weights, list(original.parameters()), materialize_grads=True)
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=1e-3)


def train(model, capsys):
    launch.train("dpo", model=tiny.save("model", model), data=tiny.write("rows.jsonl", ROWS), max_steps=1)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("qwen3", "Fused with Liger's kernels for qwen3: RMSNorm, RoPE, gated MLP.\n"),
        ("glm4", "for glm4: RMSNorm, gated MLP. Plain: RoPE.\n"),
        ("gpt2", "The layers stay plain, because Liger has no kernels for gpt2.\n"),
    ],
)
def test_the_log_says_what_is_fused(family, said, capsys):
    assert said in train(tiny.model(family), capsys)


def test_the_probe_takes_back_kernels_that_change_the_answer(monkeypatch, capsys):
    def wrong(decoder, _):
        return [liger.Patch("RMSNorm", decoder.norm, lambda _, hidden: -hidden)]

    monkeypatch.setattr(liger, "patches", wrong)
    assert "with Liger's kernels for llama a probe's log-probabilities moved" in train(tiny.model(), capsys)
    assert launch.curve("run") == pytest.approx([np.log(2)], abs=0.01)


def test_transformers_and_a_callers_model_stay_unpatched(capsys):
    def state():
        file = inspect.getmodule(type(model))
        classes = {name: dict(vars(value)) for name, value in vars(file).items() if name.startswith("Llama")}
        return dict(vars(file)), {name: members.get("forward") for name, members in classes.items()}

    model, ids = tiny.model().to(tiny.DEVICE), torch.arange(3, 9, device=tiny.DEVICE)[None]
    before = state()
    train(tiny.model(), capsys)
    tree_logprobs(model, ids, ids).sum().backward()
    assert state() == before and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("family", "changes", "kernels"),
    [
        ("gemma3_text", {}, ["_rms_norm_backward_kernel", "_triton_rope", "_geglu_tanh_backward_kernel"]),
        ("qwen3_moe", EXPERTS, ["_grouped_mm", "_swiglu_fused_gate_up_backward_kernel"]),
    ],
)
def test_a_run_goes_through_our_kernels_ligers_and_flash_attention(family, changes, kernels, capsys):
    with events.recording() as seen:
        train(tiny.model(family, **changes), capsys)
    ours = ["absorb_kernel", "differentiate_kernel", "gather_rows_kernel", "sum_rows_kernel", "segment_sums_kernel"]
    assert {*ours, *kernels, "_flash_attention_backward"} <= {name for _, name in seen}
