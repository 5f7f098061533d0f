"""Whatever way the probe picks for an architecture gives the model's own log-probabilities and gradients."""

import functools

import numpy as np
import pytest
import torch

import families
import plain
import tiny
from frictive.data.example import TokenSequence
from frictive.errors import UserError
from frictive.tree.attention import cpu, dense
from frictive.tree.batch import collate
from frictive.tree.probe import probe
from frictive_kernels import head

WINDOW = {"sliding_window": 24}  # longer than the probe's sequences, shorter than the test's
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 4.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ARCHITECTURES = [
    ("llama", "tree", {}),
    ("qwen3", "tree", {"tie_word_embeddings": True}),
    ("qwen3", "tree", MIXED | {"use_sliding_window": True}),
    ("mistral", "tree", WINDOW),
    ("gpt2", "tree", {}),
    ("gpt2", "tree", {"scale_attn_by_inverse_layer_idx": True}),
    ("gemma2", "tree", MIXED | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "attention": "eager"}),
    ("gemma3_text", "tree", MIXED),
    ("gemma4_text", "tree", families.GEMMA4),
    ("cohere", "tree", {"logit_scale": 0.3}),
    ("granite", "tree", {"logits_scaling": 3.0, "attention_multiplier": 0.7}),
    ("phi", "tree", {}),
    ("qwen3_moe", "tree", EXPERTS),
    ("qwen2_moe", "tree", EXPERTS | MIXED | {"use_sliding_window": True, "shared_expert_intermediate_size": 16}),
    ("phimoe", "tree", WINDOW | {"num_local_experts": 4}),
    ("phi3", "alone", families.LONG_ROPE),
    ("llama", "tree", {"rope_parameters": DYNAMIC_ROPE, "max_position_embeddings": 80}),
    ("llama4_text", "tree", {"attention_chunk_size": 24, "num_local_experts": 2, "intermediate_size_mlp": 32}),
    ("gpt_oss", "tree", MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ("lfm2", "tree", {"layer_types": ["conv", "full_attention"]}),
    ("mamba", "tree", {}),
    ("bloom", "padded", {}),
]


def forking_sequences():
    trunk, left, right, other = np.random.default_rng(1).integers(3, tiny.VOCABULARY, size=(4, 30), dtype=np.int32)
    paths = [(trunk, left), (trunk, right[:5]), (trunk, left[:20], other), (other[:9],), (trunk, left)]
    return [TokenSequence(tokens, np.arange(len(tokens)) >= 4) for tokens in map(np.concatenate, paths)]


@pytest.mark.parametrize(("kind", "layout", "changes"), ARCHITECTURES, ids=[case[0] for case in ARCHITECTURES])
def test_scoring_gives_the_models_own_answer(kind, layout, changes):
    model, sequences = tiny.model(kind, **changes).to(tiny.DEVICE), forking_sequences()
    scorer = probe(model, 80, tiny.DEVICE)
    assert (scorer.layout, bool(scorer.why_unshared)) == (layout, layout != "tree")
    assert scorer.head is not None
    ours = scorer(model, collate(sequences, scorer.layout, tiny.DEVICE)).logprobs
    theirs = torch.cat([plain.logprobs(model, sequence.tokens)[3:] for sequence in sequences])
    torch.testing.assert_close(ours, theirs, atol=5e-5, rtol=0)
    weights = torch.linspace(-1, 1, len(ours), device=tiny.DEVICE)
    ours, theirs = (torch.autograd.grad(values @ weights, list(model.parameters())) for values in (ours, theirs))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "layout", "changes"),
    [("roberta", "padded", {"is_decoder": True, "initializer_range": 0.02}), ("mamba", "tree", {})],
)
def test_bf16_leads_to_the_same_choice(kind, layout, changes):
    assert probe(tiny.model(kind, **changes).to(tiny.DEVICE, torch.bfloat16), 80, tiny.DEVICE).layout == layout


def test_dynamic_rope_is_refused_where_it_has_no_one_answer():
    with pytest.raises(UserError, match="up to 40 tokens"):
        probe(tiny.model(rope_parameters=DYNAMIC_ROPE, max_position_embeddings=40), 80, torch.device("cpu"))


@pytest.mark.parametrize(
    ("kind", "changes"), [("deepseek_v32", families.SPARSE | {"index_topk": 24}), ("doge", {"keep_window_size": 24})]
)
def test_sparse_attention_is_scored_alone_once_it_drops_keys(kind, changes):
    model = tiny.model(kind, **changes)
    device = torch.device("cpu")
    assert probe(model, 24, device).layout == "padded"
    scorer = probe(model, 25, device)
    assert scorer.layout == "alone"
    assert "the best 24 keys" in scorer.why_unshared
    sequences = forking_sequences()
    theirs = torch.cat([plain.logprobs(model, sequence.tokens)[3:] for sequence in sequences])
    torch.testing.assert_close(scorer(model, collate(sequences, "alone", device))[0], theirs)
    assert (scorer(model, collate(sequences, "padded", device))[0] - theirs).abs().max() > 1e-3


def test_a_model_that_looks_ahead_is_refused():
    with pytest.raises(UserError, match="not a causal language model"):
        probe(tiny.model("bert", is_decoder=False, initializer_range=0.5), 80, torch.device("cpu"))


def test_a_head_that_cannot_be_fused_is_left_to_the_model():
    model, sequences = tiny.model(), forking_sequences()
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Softplus())
    scorer = probe(model, 80, torch.device("cpu"))
    assert (scorer.layout, scorer.head) == ("tree", None)
    theirs = torch.cat([plain.logprobs(model, sequence.tokens)[3:] for sequence in sequences])
    torch.testing.assert_close(scorer(model, collate(sequences, "tree", torch.device("cpu")))[0], theirs)


@pytest.mark.parametrize("failure", [TypeError, ValueError, AttributeError, IndexError])
def test_an_error_in_our_attention_is_raised(monkeypatch, failure):
    def broken(*_, **__):
        raise failure("ours")

    monkeypatch.setattr(cpu, "suits", broken)
    with pytest.raises(failure, match="ours"):
        probe(tiny.model(), 80, torch.device("cpu"))


def test_a_wrong_answer_from_our_attention_is_raised(monkeypatch):
    by_segment = dense.by_segment
    monkeypatch.setattr(cpu, "suits", lambda *_: False)
    monkeypatch.setattr(dense, "by_segment", functools.wraps(by_segment)(lambda *args: by_segment(*args).roll(1, 0)))
    with pytest.raises(RuntimeError, match="tree attention is off by"):
        probe(tiny.model(), 80, torch.device("cpu"))


def test_a_wrong_answer_from_our_head_is_raised(monkeypatch):
    matmul_fp32 = head.matmul_fp32
    monkeypatch.setattr(head, "matmul_fp32", lambda a, b: 2 * matmul_fp32(a, b))
    with pytest.raises(RuntimeError, match="fused head is off by"):
        probe(tiny.model(), 80, torch.device("cpu"))


def test_a_model_that_takes_our_mask_for_a_tensor_is_padded():
    scorer = probe(tiny.model("doge"), 80, torch.device("cpu"))
    assert (scorer.layout, scorer.why_unshared) == ("padded", "it reads `dtype` of its attention mask")
