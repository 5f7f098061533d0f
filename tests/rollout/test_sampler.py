import numpy as np
import pytest
import torch

import families
import tiny
from frictive.rollout.sampler import Sampling, sample
from frictive.tree.probe import probe

WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
PROMPTS = [np.array(tokens, np.int32) for tokens in ([5, 6, 7, 8, 9, 10, 11, 12], [5, 6, 7], [40], [5, 6, 7])]
ENDS = frozenset(range(0, tiny.VOCABULARY, 12))  # so that completions end at different times


def sampled(model, sampling, prompts=PROMPTS, seeds=(0, 1, 2, 3), max_tokens=1000):
    groups = sample(model, probe(model, 64, tiny.DEVICE).layout, prompts, list(seeds), sampling, max_tokens)
    return [[completion.tokens for completion in group] for group in groups]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("gpt2", {}),
        ("gemma2", WINDOWED | {"attn_logit_softcapping": 0.5, "attention": "eager", "tie_word_embeddings": False}),
        ("lfm2", {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": False}),
    ],
)
def test_greedy_output_is_generates(kind, changes):
    model = tiny.model(kind, **changes).to(tiny.DEVICE)
    for prompt, group in zip(PROMPTS, sampled(model, Sampling(2, 16, 0.0, ENDS)), strict=True):
        input_ids = torch.tensor(prompt[None], device=tiny.DEVICE).long()
        expected = model.generate(input_ids, max_new_tokens=16, do_sample=False, eos_token_id=sorted(ENDS))
        assert group == [expected[0, len(prompt) :].tolist()] * 2


def test_samples_follow_the_models_distribution_at_the_temperature():
    model, count = tiny.model(vocab_size=8, initializer_range=0.25).to(tiny.DEVICE), 6000
    [group] = sampled(model, Sampling(count, 2, 0.7, frozenset()), [np.array([3, 4], np.int32)], [0])
    paths = torch.tensor([[3, 4, first] for first in range(8)], device=tiny.DEVICE)
    chances = (model(paths).logits / 0.7).softmax(-1).detach().cpu().numpy()
    expected = count * (chances[0, 1, :, None] * chances[:, 2]).flatten()
    seen = np.bincount([8 * first + second for first, second in group], minlength=64)
    assert (np.abs(seen - expected) < 4 * np.sqrt(expected) + 2).all()


def test_the_tree_samples_what_generates_own_cache_does_whatever_the_batch():
    model, sampling = tiny.model().to(tiny.DEVICE), Sampling(4, 16, 1.0, ENDS)
    unshared = [[one.tokens for one in group] for group in sample(model, "padded", PROMPTS, [0, 1, 2, 3], sampling, 1)]
    assert sampled(model, sampling) == sampled(model, sampling, max_tokens=1) == unshared
    assert len({len(tokens) for group in unshared for tokens in group}) > 3


def test_a_prompt_is_computed_once_and_a_finished_completion_no_more():
    model, computed = tiny.model().to(tiny.DEVICE), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    groups = sample(model, "tree", PROMPTS, [0, 1, 2, 3], Sampling(4, 16, 1.0, ENDS), 1000)
    assert sum(computed[1:]) == 9 + sum(len(one.tokens) - 1 for group in groups for one in group)  # one measures


@pytest.mark.parametrize(("spare", "prefills"), [(0, 1), (-1, 2)])
def test_prompts_go_together_if_every_layers_keys_and_values_fit(spare, prefills):
    model, calls = families.model("gemma4").to(tiny.DEVICE), []
    model.register_forward_hook(lambda *_: calls.append(None))
    per_token = 4 * 2 * 2 * (8 + 16 + 8 + 16)  # fp32, keys and values, two heads, and each layer's head size
    needed = 2 * ((3 + 1) * per_token + 24 * tiny.VOCABULARY)
    sample(model, "tree", [PROMPTS[1]] * 2, [0, 1], Sampling(1, 1, 0.0, ENDS), 1000, needed + spare)
    assert len(calls) == 1 + prefills
