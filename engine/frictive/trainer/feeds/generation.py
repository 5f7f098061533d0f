"""Samplers with the policy's present weights. All ranks enter a backend together, and each then samples alone."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from frictive import distributed
from frictive.errors import UserError
from frictive.models import saving
from frictive.parallel.sharding import gathered
from frictive.rollout.builtin.choice import builtin_sampler
from frictive.rollout.sampling import Completion, Key, Request, Sampler, Sampling
from frictive.trainer.policy import Policy

Backend = Callable[[Policy, Sampling], AbstractContextManager[Sampler]]
SERVED_WEIGHTS = ".served"  # in the run's folder, for a vLLM server to load
WIDEST_SAMPLER_GAP = 0.25  # rounding gives a few hundredths


class _WholeGroups:
    """A `Sampler` over a function that completes whole groups. A step finishes every request."""

    def __init__(self, sample_groups: Callable[..., list[list[Completion]]], sampling: Sampling) -> None:
        self._sample_groups = sample_groups
        self._sampling = sampling
        self._queued: list[Request] = []

    def submit(self, requests: Sequence[Request]) -> None:
        self._queued += requests

    def step(self) -> dict[Key, Completion]:
        groups = [
            list(group) for _, group in groupby(self._queued, lambda request: (request.seed, request.prompt.tobytes()))
        ]
        self._queued = []
        finished: dict[Key, Completion] = {}
        for (size, limit), alike in groupby(groups, lambda group: (group[-1].index + 1, group[0].max_new_tokens)):
            batch = list(alike)
            completions = self._sample_groups(
                prompts=[group[0].prompt for group in batch],
                seeds=[group[0].seed for group in batch],
                size=size,
                limit=limit,
                sampling=self._sampling,
            )
            for group, drawn in zip(batch, completions, strict=True):
                finished |= {request.key: drawn[request.index] for request in group}
        return finished

    def release(self, episode: int) -> None:
        """Nothing is cached."""


@contextmanager
def in_process(policy: Policy, sampling: Sampling) -> Iterator[Sampler]:
    with policy.engine.alone() as model:
        yield builtin_sampler(model, policy.scorer, sampling)  # it measures the free memory, so the weights come first


class FromServer:
    """Samples from a vLLM server, to which the first rank gives the weights."""

    def __init__(self, url: str, run_folder: Path, tokenizer: Any) -> None:
        from frictive.rollout.vllm import VLLM

        self._folder = run_folder / SERVED_WEIGHTS
        self._tokenizer = tokenizer
        self._server = VLLM(url)

    @contextmanager
    def __call__(self, policy: Policy, sampling: Sampling) -> Iterator[Sampler]:
        model = policy.engine.model
        weights = saving.weights_of(model, gathered)
        saving.publish(
            self._folder, partial(saving.write_model, model, weights, self._tokenizer, for_rollouts=True), weights
        )
        distributed.on_rank_zero(lambda: self._server.load(self._folder))
        self._server._model = distributed.on_rank_zero(lambda: self._server._model)
        yield _WholeGroups(self._server.sample, sampling)


def check_sampler_gap(gap: float) -> None:
    """`gap` is the mean distance of a server's log-probabilities from the policy's."""
    if gap > WIDEST_SAMPLER_GAP:
        raise UserError(
            f"The vLLM server's log-probabilities are {gap:.2f} a token from ours. "
            "Restart it on this run's base model, with --logprobs-mode processed_logprobs."
        )


def remove_served_weights(run_folder: Path) -> None:
    distributed.on_rank_zero(lambda: shutil.rmtree(run_folder / SERVED_WEIGHTS, ignore_errors=True))
