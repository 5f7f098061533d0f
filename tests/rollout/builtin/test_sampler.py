"""The built-in sampler gives a plain forward pass's log-probabilities, however its batch and its cache are filled."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import TopKLogitsWarper, TopPLogitsWarper

import families
import hybrids
import plain
import simulated_gpu
import tiny
from frictive.errors import UserError
from frictive.rollout.builtin import cohorts, runner
from frictive.rollout.builtin.choice import builtin_sampler, complete
from frictive.rollout.builtin.generate import GenerateSampler
from frictive.rollout.builtin.sampler import REWRITTEN_TOKENS, BatchSampler
from frictive.rollout.sampling import Key, Request, Sampling
from frictive.tree.probe import probe
from frictive.tree.scoring import ModelScorer, language_model
from frictive_kernels.truncation import BYTES_PER_LOGIT
from simulated_gpu import events

WINDOWED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 0.5, "attention": "eager"},
    "deepseek_v3": {},
    "gpt_oss": {"sliding_window": 6},
    "llama4_text": {"attention_chunk_size": 6, "floor_scale": 4, "attn_scale": 0.5, "no_rope_layers": [1, 0]},
    "gemma4": {"sliding_window": 6},
    "qwen3_5": {},
    "qwen3_next": {},
    "lfm2": {},
    "granitemoehybrid": {},
    "falcon_h1": families.MAMBA | {"mamba_d_ssm": 64},
    "mamba2": {"num_heads": 8, "state_size": 8, "n_groups": 1, "chunk_size": 16},
    "olmo_hybrid": families.DELTA_NET,
}
# A real GPU takes the whole sweep in seconds. Elsewhere most of it is left to `make test-families`.
SLOW = () if tiny.DEVICE.type == "cuda" and not simulated_gpu.installed() else pytest.mark.families
SWEEP = [pytest.param(family, marks=() if family in ("gpt_oss", "qwen3_5") else SLOW) for family in FAMILIES]
TREE = ModelScorer("tree", None)
PROMPTS = [np.array(tokens, np.int32) for tokens in (range(5, 19), [5, 6, 7], [40], [5, 6, 7])]
ENDS = frozenset(range(0, tiny.VOCABULARY, 5))  # so that completions end at different times
WITH_LOGPROBS = Sampling(1.0, ENDS, top_k=tiny.VOCABULARY)


def built(family="llama", **changes):
    build = families.model if family in families.ALL else tiny.model
    return build(family, **FAMILIES.get(family, {}) | changes).to(tiny.DEVICE)


def batching(model, sampling=WITH_LOGPROBS, memory=2**30):
    return BatchSampler(runner.Runner(model), sampling, memory)


def requests(prompts=PROMPTS, size=2, max_new_tokens=6):
    return [
        Request(Key(size * group + index), prompt, group, index, max_new_tokens)
        for group, prompt in enumerate(prompts)
        for index in range(size)
    ]


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def inputs_of(model):
    """A list that fills with the number of tokens in each call of the model."""
    sizes = []
    language_model(model).get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    return sizes


@torch.no_grad()
def assert_plain(model, answered):
    for request, completion in answered:
        expected = plain.logprobs(model, [*request.prompt, *completion.tokens])[len(request.prompt) - 1 :]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def play(sampler, first_turns, next_prompt, turns):
    """Each episode goes on as soon as its own turn has ended. Returns every request with its completion."""
    under_way = {request.key: request for request in first_turns}
    answered = []
    sampler.submit(first_turns)
    while under_way:
        for key, completion in sampler.step().items():
            request = under_way.pop(key)
            answered.append((request, completion))
            if key.turn + 1 == turns:
                sampler.release(key.episode)
                continue
            later = Key(key.episode, key.turn + 1)
            prompt = next_prompt(request.prompt, completion.tokens).astype(np.int32)
            under_way[later] = Request(later, prompt, 100 * key.episode + later.turn, 0, request.max_new_tokens)
            sampler.submit([under_way[later]])
    return answered


def extended(prompt, reply):
    return np.concatenate([prompt, reply, [21, 22, 23]])


def rewritten(prompt, reply):
    """As a template does that drops the reasoning, and the tokens with which the prompt opened it."""
    return np.concatenate([prompt[:-2], [31], reply[-1:], np.arange(41, 51)])


@pytest.mark.parametrize("family", SWEEP)
def test_prompts_go_together_and_every_turn_has_a_plain_forwards_log_probabilities(family):
    model = built(family)
    sampler = builtin_sampler(model, TREE, WITH_LOGPROBS)
    sampler.step = Mock(wraps=sampler.step)
    answered = play(sampler, requests(PROMPTS[:3]), extended, turns=2)
    drawn = np.bincount([request.key.episode for request, completion in answered for _ in completion.tokens])
    assert isinstance(sampler, BatchSampler) and sampler.step.call_count == drawn.max() > drawn.min()
    assert_plain(model, answered)


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_so_they_have_where_prompts_take_several_calls_and_several_cohorts(family, monkeypatch):
    monkeypatch.setattr(runner, "TOKENS_PER_CALL", 5)
    monkeypatch.setattr(cohorts, "FREE_PADDING", 0)
    model = built(family)
    assert_plain(model, play(batching(model), requests(), rewritten, turns=2))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=SLOW) for seed in (1, 2))])
@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_so_they_have_where_episodes_compete_for_memory(family, seed):
    rng = np.random.default_rng(seed)
    model = built(family, vocab_size=64)

    def anyhow(prompt, reply):
        whole = np.concatenate([prompt, reply])
        return np.concatenate([whole[: rng.integers(1, 2 * len(whole))], rng.integers(3, 6, rng.integers(4))])

    sampler = batching(model, memory=int(rng.integers(4_000, 30_000)))
    assert_plain(model, play(sampler, requests(max_new_tokens=3), anyhow, turns=3))


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_greedy_output_is_generates(family):
    model = built(family, tie_word_embeddings=False)
    asked = requests(size=1, max_new_tokens=10)
    for prompt, completion in zip(PROMPTS, complete(batching(model, Sampling(0.0, ENDS)), asked), strict=True):
        input_ids = torch.tensor(prompt[None], device=tiny.DEVICE).long()
        expected = model.generate(input_ids, max_new_tokens=10, do_sample=False, eos_token_id=sorted(ENDS))
        assert completion.tokens == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("top_p", "top_k"), [(1.0, 0), (0.8, 0), (1.0, 3), (0.7, 4)])
def test_draws_follow_the_distribution_that_transformers_would_sample(top_p, top_k):
    count = 600
    model = built(vocab_size=8, initializer_range=0.25)
    sampler = batching(model, Sampling(0.7, frozenset(), top_p, top_k))
    completions = complete(sampler, requests([np.array([3, 4], np.int32)], count, 1))
    logits = model(torch.tensor([[3, 4]], device=tiny.DEVICE)).logits[:, -1].detach().cpu() / 0.7
    chances = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 8)(None, logits)).softmax(1)[0].numpy()
    drawn = np.concatenate(tokens_of(completions))
    assert (np.abs(np.bincount(drawn, minlength=8) - count * chances) <= 4 * np.sqrt(count * chances)).all()
    if top_k or top_p < 1:
        assert 1 < np.count_nonzero(chances) < 8
        assert [each.logprobs[0] for each in completions] == pytest.approx(np.log(chances[drawn]), abs=1e-4)


def test_the_draws_are_those_on_generates_own_cache_whatever_the_batch():
    model = built()
    sampling = Sampling(1.0, ENDS, top_p=0.9)
    expected = tokens_of(complete(GenerateSampler(model, sampling), requests()))
    assert tokens_of(complete(batching(model, sampling), requests())) == expected
    assert tokens_of(complete(batching(model, sampling, memory=1), requests()[::-1])) == expected[::-1]
    assert len({tuple(tokens) for tokens in expected}) == len(expected)


def test_a_turn_ends_neither_before_its_least_length_nor_after_its_stop():
    sampling = Sampling(1.0, frozenset(range(1100)), min_new_tokens=3, stop=lambda tokens: tokens[-1] % 4 == 0)
    completions = tokens_of(complete(batching(built(), sampling), requests()))
    assert all(token >= 1100 for tokens in completions for token in tokens[:3])
    assert all(token % 4 for tokens in completions for token in tokens[:-1])
    assert min(map(len, completions)) < 3 < max(map(len, completions))


@pytest.mark.parametrize("sampling", [Sampling(0.0, ENDS), Sampling(1.0, ENDS), Sampling(1.0, ENDS, 0.9, 5)])
def test_logits_that_are_not_finite_are_refused(sampling):
    model = built()
    model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(UserError, match="not finite"):
        complete(batching(model, sampling), requests(PROMPTS[:1], 1))


def test_a_prefix_is_computed_once_and_a_finished_completion_no_more():
    model = built()
    sampler = batching(model)
    sizes = inputs_of(model)
    completions = complete(sampler, requests())
    assert sizes[0] == 14 + 1 and sum(sizes[1:]) == sum(len(tokens) - 1 for tokens in tokens_of(completions))


@pytest.mark.parametrize(
    ("family", "next_prompt", "read"),
    [
        ("llama", extended, 1 + 3),  # the last drawn token, and the new ones
        ("lfm2", extended, 1 + 3),
        ("llama", rewritten, 12),
        ("lfm2", rewritten, REWRITTEN_TOKENS - 2 + 12),  # from the state that was kept
    ],
)
def test_a_later_turn_reads_only_what_is_new(family, next_prompt, read):
    model = built(family)
    sampler = batching(model, Sampling(1.0, frozenset()))
    sizes = inputs_of(model)
    play(sampler, requests([np.arange(100, 130, dtype=np.int32)], 1, 4), next_prompt, turns=3)
    assert sum(sizes) == 30 + 2 * read + 3 * 3


@pytest.mark.parametrize(("spare", "widest"), [(0, 2), (-1, 1)])
def test_turns_go_together_if_their_keys_values_and_logits_fit(spare, widest):
    model = built("gemma4")
    per_token = 4 * 2 * 2 * (8 + 16)  # fp32, keys and values, two heads, and the two layers whose keys the others read
    tokens = 1 + 2 * 2 + (1 + 2 * 3 if tiny.DEVICE.type == "cpu" else 0)  # a CPU holds copies
    sampler = batching(model, Sampling(1.0, frozenset()), tokens * per_token + 2 * BYTES_PER_LOGIT * 1200 + spare)
    sizes = inputs_of(model)
    complete(sampler, requests(PROMPTS[2:3], 2, 3))
    assert max(sizes) == widest


@pytest.mark.parametrize(
    ("family", "reason"),
    [("mamba", "it resumes from"), ("recurrent_gemma", "it keeps its recurrent state"), ("minimax", "it refuses")],
)
def test_a_model_that_cannot_resume_from_our_cache_samples_through_generate(family, reason, capsys):
    model = hybrids.model(family).to(tiny.DEVICE)
    sampler = builtin_sampler(model, probe(model, 64, tiny.DEVICE), WITH_LOGPROBS)
    asked = requests(PROMPTS[:2], 1, 3)
    assert_plain(model, zip(asked, complete(sampler, asked), strict=True))
    assert f"one prompt at a time with this model, because {reason}" in " ".join(capsys.readouterr().out.split())


def test_so_it_does_in_bf16_where_the_error_would_pass_for_rounding():
    model = hybrids.model("mamba").to(tiny.DEVICE, torch.bfloat16)
    assert isinstance(builtin_sampler(model, TREE, WITH_LOGPROBS), GenerateSampler)


def test_generate_draws_from_the_model_itself_whatever_its_generation_config_says():
    model = built("bloom")
    model.generation_config.update(no_repeat_ngram_size=1, forced_eos_token_id=2, stop_strings=["a"])
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    asked = requests(PROMPTS[:1], 2, 3)
    assert_plain(adapted, zip(asked, complete(GenerateSampler(adapted, WITH_LOGPROBS), asked), strict=True))
    assert adapted.generation_config.no_repeat_ngram_size == 1


def test_the_completions_of_a_group_do_not_mix_in_rwkvs_cache():
    model = built("rwkv")
    asked = requests(PROMPTS[:1], 2, 3)
    assert_plain(model, zip(asked, complete(GenerateSampler(model, WITH_LOGPROBS), asked), strict=True))


@pytest.mark.simulated
@pytest.mark.parametrize("family", SWEEP)
def test_the_host_waits_for_the_device_once_a_token(family):
    model = built(family).bfloat16()
    sampler = batching(model, Sampling(0.8, ENDS, top_p=0.9, min_new_tokens=1))
    waits = []
    step = sampler.step

    def counted():
        with events.recording() as seen:
            finished = step()
        waits.append([name for kind, name in seen if kind == "sync"])
        return finished

    sampler.step = counted
    play(sampler, requests(PROMPTS[1:3], 1, 3), extended, turns=2)
    assert [len(names) for names in waits] == [1] * len(waits), waits
