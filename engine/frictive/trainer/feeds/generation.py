"""Completions from the policy as it now is. Every rank asks for the same prompts, and gets them all."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from frictive import distributed
from frictive.errors import UserError
from frictive.models import saving
from frictive.parallel.sharding import gathered
from frictive.rollout.sampler import Completion, Sampling, sample
from frictive.trainer.policy import Policy

SERVED_WEIGHTS = ".served"  # in the run's folder, for a vLLM server to load
WIDEST_SAMPLER_GAP = 0.25  # rounding gives a few hundredths


def in_process(
    policy: Policy, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling
) -> list[list[Completion]]:
    shard = slice(distributed.rank(), None, distributed.world_size())
    options = {
        "prompts": prompts[shard],
        "seeds": seeds[shard],
        "sampling": sampling,
        "max_tokens": policy.max_tokens,
        "memory": distributed.free_bytes() // 3,
    }
    by_rank = distributed.all_gather(policy.engine.run_alone(partial(sample, layout=policy.scorer.layout, **options)))  # type: ignore[arg-type]
    return [
        by_rank[index % distributed.world_size()][index // distributed.world_size()] for index in range(len(prompts))
    ]


class FromServer:
    """Samples from a vLLM server, to which only the first rank speaks."""

    def __init__(self, url: str, run_folder: Path, tokenizer: Any) -> None:
        from frictive.rollout.vllm import VLLM

        self._folder = run_folder / SERVED_WEIGHTS
        self._tokenizer = tokenizer
        distributed.on_rank_zero(lambda: setattr(self, "_server", VLLM(url)))

    _server: Any

    def __call__(
        self, policy: Policy, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling
    ) -> list[list[Completion]]:
        model = policy.engine.model
        weights = saving.weights_of(model, gathered)
        saving.publish(
            self._folder, partial(saving.write_model, model, weights, self._tokenizer, for_rollouts=True), weights
        )
        distributed.on_rank_zero(lambda: self._server.load(self._folder))
        return distributed.on_rank_zero(lambda: self._server.sample(prompts, seeds, sampling))


def check_sampler_gap(gap: float) -> None:
    """`gap` is the mean distance of a server's log-probabilities from the policy's."""
    if gap > WIDEST_SAMPLER_GAP:
        raise UserError(
            f"The vLLM server's log-probabilities are {gap:.2f} a token from ours. "
            "Restart it on this run's base model, with --logprobs-mode processed_logprobs."
        )


def remove_served_weights(run_folder: Path) -> None:
    distributed.on_rank_zero(lambda: shutil.rmtree(run_folder / SERVED_WEIGHTS, ignore_errors=True))
