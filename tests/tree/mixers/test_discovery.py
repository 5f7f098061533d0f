"""A mixer is found however weakly it mixes, and what cannot run on paths is scored without sharing."""

import numpy as np
import pytest
import torch
from torch import nn

import hybrids
import plain
import simulated_gpu
import tiny
from frictive.data.example import TokenSequence
from frictive.tree.batch import collate
from frictive.tree.mixers.forward import Projections
from frictive.tree.probe import probe

pytestmark = pytest.mark.skipif(simulated_gpu.installed(), reason="slow there, and test_forward.py finds mixers too")


def probed(model):
    return probe(model.to(tiny.DEVICE), 400, tiny.DEVICE)


def assert_exact(model, scorer):
    sequences = hybrids.random_tree(0)
    alone = torch.cat([plain.logprobs(model, sequence.tokens) for sequence in sequences])
    torch.testing.assert_close(
        scorer(model, collate(sequences, scorer.layout, tiny.DEVICE))[0], alone, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("strength", [1.0, 1e-6, 0.0])
def test_a_mixer_is_found_even_before_it_has_learnt_to_mix(strength, dtype):
    scorer = probed(hybrids.made_up(strength=strength).to(dtype))
    assert scorer.mixers == {hybrids.Echo: Projections(inputs=("first", "third"), output="last")}


def test_experts_are_not_taken_for_mixers():
    scorer = probed(tiny.model("mixtral", num_local_experts=4).to(torch.bfloat16))
    assert (scorer.layout, scorer.mixers) == ("tree", {})


class Shift(nn.Module):
    def __init__(self, distance=1):
        super().__init__()
        self.distance = distance

    def forward(self, hidden):
        return hidden + nn.functional.pad(hidden, (0, 0, self.distance, 0))[:, : hidden.shape[1]]


def test_a_mixer_that_reaches_only_far_back_and_follows_the_last_mlp_is_exact():
    model = tiny.model()
    model.model.norm = Shift(distance=40)
    scorer = probed(model)
    assert scorer.mixers.keys() == {Shift}
    sequences = [TokenSequence(s.tokens, np.arange(len(s.tokens)) == len(s.tokens) - 1) for s in hybrids.random_tree(0)]
    alone = torch.stack([plain.logprobs(model, sequence.tokens)[-1] for sequence in sequences])
    torch.testing.assert_close(scorer(model, collate(sequences, "tree", tiny.DEVICE))[0], alone, atol=1e-4, rtol=0)


class ShiftedFirst(nn.Module):
    """Its first projection reads what is mixed already, and its last is not the last step."""

    def __init__(self, width):
        super().__init__()
        self.shift = Shift()
        self.first = nn.Linear(width, width)
        self.last = nn.Linear(width, width)

    def forward(self, hidden):
        return self.last(self.first(self.shift(hidden)).tanh()).cumsum(1).tanh()


def test_projections_in_the_midst_of_the_mixing_run_on_paths():
    model = hybrids.made_up(ShiftedFirst)
    scorer = probed(model)
    assert scorer.mixers == {ShiftedFirst: Projections(inputs=(), output=None)}
    assert_exact(model, scorer)


class Bigrams(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.tokens = tokens
        self.pairs = nn.Embedding(101, tokens.embedding_dim)

    def forward(self, ids):
        return self.tokens(ids) + self.pairs((ids + 7 * nn.functional.pad(ids, (1, -1))) % 101)


def test_an_embedding_of_ngrams_is_a_mixer():
    model = tiny.model()
    model.model.embed_tokens = Bigrams(model.model.embed_tokens)
    scorer = probed(model)
    assert (scorer.why_unshared, set(scorer.mixers)) == ("", {Bigrams})
    assert_exact(model, scorer)


def faintly_mixed(hidden):
    return hidden + 1e-7 * hidden.cumsum(1)


class Flattened(nn.Module):
    """It mixes across the sequences of a batch."""

    def __init__(self, _):
        super().__init__()

    def forward(self, hidden):
        return hidden.flatten(0, 1).cumsum(0).tanh().view(hidden.shape)


def in_layer(model):
    layer = model.model.layers[1]
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: faintly_mixed(forward(*args, **kwargs))


def before_head(model):
    forward = model.lm_head.forward
    model.lm_head.forward = lambda hidden: forward(faintly_mixed(hidden))


def discarding_nan(model):
    model.model.layers[0].register_forward_hook(lambda _, __, hidden: hidden.nan_to_num())


def unused_convolution(model):
    model.model.layers[0].mlp.for_long_inputs = nn.Conv1d(4, 4, 64)


def far_back(model):
    model.model.layers[0].mlp = Shift(distance=100)


def far_back_beside_a_mixer(model):
    far_back(model)
    model.model.layers[1].mlp = hybrids.Echo(model.config.hidden_size)


def unknown_attention(model):
    vars(model.config)["layer_types"] = ["full_attention", "indexed_attention"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (in_layer, "LlamaDecoderLayer mixes tokens"),
        (before_head, "outside its layers"),
        (discarding_nan, "discards NaN"),
        (unused_convolution, "convolutions"),
        (far_back, "only in sequences longer than 67"),
        (far_back_beside_a_mixer, "only in sequences longer than 67"),
        (unknown_attention, "it has indexed_attention layers"),
    ],
)
def test_mixing_that_no_path_can_follow_is_scored_unshared(change, reason):
    model = tiny.model()
    change(model)
    scorer = probed(model)
    assert scorer.layout == "padded" and reason in scorer.why_unshared
    assert_exact(model, scorer)


def test_a_mixer_that_is_wrong_on_paths_is_scored_unshared():
    model = hybrids.made_up(Flattened)
    scorer = probed(model)
    assert scorer.layout == "alone" and "moved by" in scorer.why_unshared
    assert_exact(model, scorer)
