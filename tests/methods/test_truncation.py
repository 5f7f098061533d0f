"""With top-p or top-k, the sampler's log-probabilities are compared with ours among the tokens that it kept."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

import launch
import online
import tiny
from frictive.data.example import TokenSequence
from frictive.rollout.builtin.drawing import DecodeState
from frictive.rollout.sampling import Completion
from frictive.tree.batch import collate
from frictive.tree.scoring import Head, ModelScorer
from frictive_kernels import truncation
from frictive_kernels.truncation import Truncation


def warped(logits, top_p, top_k):
    return TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or logits.shape[1])(None, logits))


@pytest.fixture
def flags():
    own = {"model": online.model("model", initializer_range=0.3), "data": tiny.write("rows.jsonl", online.rows())}
    return online.FLAGS | own | {"reward": online.REWARD, "precision": "fp32", "max_steps": 1, "sampler": "builtin"}


@pytest.mark.parametrize("head", [Head(1.0, 3.0), None], ids=["fused", "own"])
@pytest.mark.parametrize(("top_p", "top_k"), [(0.6, 0), (1.0, 4), (0.7, 9)])
def test_the_kept_tokens_are_those_of_transformers(head, top_p, top_k, monkeypatch):
    monkeypatch.setattr(truncation, "LOGITS_AT_ONCE", 3 * tiny.VOCABULARY)
    model = tiny.model("gemma2", final_logit_softcapping=3.0, attention="eager", initializer_range=0.2).to(tiny.DEVICE)
    tokens, expected = [5, 6], []
    for rank in (0, 1, 2, 0, 1):  # a likely token, but not always the likeliest
        logits = model(torch.tensor([tokens], device=tiny.DEVICE)).logits[:, -1].detach().cpu() / 0.7
        tokens.append(logits[0].argsort(descending=True)[rank].item())
        expected.append(warped(logits, top_p, top_k).log_softmax(1)[0, tokens[-1]].item())
    sequence = TokenSequence(np.array(tokens, np.int32), np.arange(len(tokens)) > 1)
    scorer = ModelScorer("tree", head, temperature=0.7, truncation=Truncation(top_p, top_k))
    kept = scorer(model, collate([sequence] * 2, "tree", tiny.DEVICE)).kept_logprobs
    assert kept.tolist() == pytest.approx(expected * 2, abs=1e-4)


def test_a_drawn_token_counts_as_kept_even_if_our_logits_would_drop_it():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    kept = truncation.kept_logprobs(
        lambda rows: logits[rows], torch.tensor([0, 0]), torch.tensor([1, 2]), 4, Truncation(1.0, 2)
    )
    assert kept.exp().tolist() == pytest.approx([0.3 / 0.8, 0.15 / 0.95])


@pytest.mark.parametrize("method", ["grpo", "ppo"])
def test_a_run_draws_only_kept_tokens_and_finds_no_gap_in_any_update(flags, method):
    run = launch.train(method, **flags | {"max_steps": 2}, updates=2, top_k=3, top_p=0.9, temperature=0.8, beta=0.1)
    assert launch.curve(run, "sampler_gap") == pytest.approx([0, 0], abs=1e-4)
    model = AutoModelForCausalLM.from_pretrained(flags["model"])
    for _, prompt, drawn in tiny.read("seen.jsonl"):
        tokens = torch.tensor([tiny.tokenizer()(prompt)["input_ids"] + drawn])
        logits = model(tokens).logits[0, -len(drawn) - 1 : -1].detach() / 0.8
        assert warped(logits, 0.9, 3)[range(len(drawn)), drawn].isfinite().all()


def test_the_weight_is_the_ratio_among_the_kept_tokens(flags):
    def trained(folder, logprobs):
        completion = property(lambda turn: Completion(turn.tokens, logprobs(turn._logprobs)))
        with patch.object(DecodeState, "completion", completion):
            run = launch.train("grpo", folder, **flags, top_k=3)
        return launch.curve(run, "grad_norm")[0], run

    unweighted, _ = trained("unweighted", lambda _: None)
    weighted, run = trained("weighted", lambda logprobs: [logprob + 0.2 for logprob in logprobs])
    assert weighted == pytest.approx(np.exp(-0.2) * unweighted, rel=1e-3)
    assert launch.curve(run, "sampler_gap") == pytest.approx([0.2], abs=1e-4)


@pytest.mark.parametrize(("flag", "value"), [("top_p", 0), ("top_p", 1.5), ("top_k", -1)])
def test_a_value_out_of_range_is_refused(flags, capsys, flag, value):
    assert f"--{flag.replace('_', '-')} must be" in launch.refusal(capsys, "train", "grpo", **flags, **{flag: value})
