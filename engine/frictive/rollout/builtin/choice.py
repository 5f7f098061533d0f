"""Picks the built-in sampler that gives a model's own answer, and its memory."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from frictive import distributed
from frictive.console import console
from frictive.rollout.builtin.attention import Segment
from frictive.rollout.builtin.generate import GenerateSampler
from frictive.rollout.builtin.runner import Runner
from frictive.rollout.builtin.sampler import BatchSampler
from frictive.rollout.sampling import Completion, Key, Request, Sampler, Sampling
from frictive.tree.probe import TOLERANCE
from frictive.tree.scoring import ModelScorer, language_model

SHARE_OF_FREE_MEMORY = 0.5  # the rest is for a prefill's activations
_objections: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # so that each model is tried once


def builtin_sampler(model: nn.Module, scorer: ModelScorer, sampling: Sampling, memory: int | None = None) -> Sampler:
    """`scorer` is the model's, from the probe. `memory` is in bytes, by default a share of what is free now."""
    if not suits_our_cache(model, scorer):
        return GenerateSampler(model, sampling)
    memory = int(SHARE_OF_FREE_MEMORY * distributed.own_free_bytes()) if memory is None else memory
    return BatchSampler(Runner(model), sampling, memory)


def suits_our_cache(model: nn.Module, scorer: ModelScorer) -> bool:
    """Whether a `Runner` gives this model's own logits."""
    if scorer.layout != "tree":
        return False
    if model not in _objections:
        _objections[model] = _objection(model, scorer)
        if _objections[model]:
            console.print(f"The sampler takes one prompt at a time with this model, because {_objections[model]}.")
    return not _objections[model]


def complete(sampler: Sampler, requests: Sequence[Request], *, release: bool = True) -> list[Completion]:
    """A completion for each request, in order. Without `release`, the episodes stay cached for their next turns."""
    finished: dict[Key, Completion] = {}
    sampler.submit(requests)
    while len(finished) < len(requests):
        for key, completion in sampler.step().items():
            finished[key] = completion
            if release:
                sampler.release(key.episode)
    return [finished[request.key] for request in requests]


@torch.no_grad()
def _objection(model: nn.Module, scorer: ModelScorer) -> str:
    """Why two sequences, read in pieces at different positions, do not get the logits of a plain call, if they do not.

    A model that scores on the tree may still keep a state of its own kind, or resume from it only a token at a time.
    Rounding in 16 bits could hide either, so they have exact checks of their own.
    """
    inner = language_model(model)
    tokens = np.random.default_rng(0).integers(min(inner.config.get_text_config().vocab_size // 2, 5000), size=(2, 9))
    paths = np.arange(tokens.size, dtype=np.int32).reshape(tokens.shape)
    try:
        runner = Runner(model)  # none of our kernels runs in this
    except (TypeError, ValueError, AttributeError) as error:
        return f"it refuses the standard cache of transformers ({error!r:.200})"
    runner.resize(tokens.size)
    if scorer.mixers and not runner.empty_state:
        return "it keeps its recurrent state outside the standard cache of transformers"
    if _ignores_state(runner, Segment(tokens[0, :2], paths[0, :2])):
        return "it resumes from its recurrent state only a token at a time"
    plain = model(input_ids=torch.from_numpy(tokens).to(runner.device), use_cache=False).logits
    states = [runner.empty_state] * 2
    starts = (0, 0)
    for ends in ((4, 6), (6, 8), (7, 9)):
        segments = [Segment(tokens[row, starts[row] : ends[row]], paths[row, : ends[row]]) for row in (0, 1)]
        logits, states = runner.read_apart(segments, states)
        expected = torch.stack([plain[row, ends[row] - 1] for row in (0, 1)]).float().log_softmax(1)
        moved = (torch.cat(logits).float().log_softmax(1) - expected).abs().mean().item()
        if not moved <= TOLERANCE[inner.dtype]:
            return f"its log-probabilities move by {moved:.2g} when it resumes from a cache"
        starts = ends
    return ""


def _ignores_state(runner: Runner, segment: Segment) -> bool:
    """Each kind of tensor in the state, as told by its shape, is made NaN in turn, and that must reach the logits."""
    for shape in {tensor.shape for tensor in runner.empty_state}:
        state = [torch.full_like(tensor, torch.nan if tensor.shape == shape else 0) for tensor in runner.empty_state]
        logits, _ = runner.read([segment], state)
        if not logits.isnan().any():
            return True
    return False
