"""Completions from the policy as it now is. Every rank asks for the same prompts, and gets them all."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from frictive import distributed
from frictive.models import saving
from frictive.parallel.sharding import gathered
from frictive.rollout.sampler import Completion, Sampling, sample
from frictive.trainer.policy import Policy


def in_process(
    policy: Policy, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling
) -> list[list[Completion]]:
    mine = slice(distributed.rank(), None, distributed.world_size())
    options = {
        "prompts": prompts[mine],
        "seeds": seeds[mine],
        "sampling": sampling,
        "max_tokens": policy.max_tokens,
        "memory": distributed.free_bytes() // 3,
    }
    shares = distributed.all_gather(policy.engine.run_alone(partial(sample, layout=policy.scorer.layout, **options)))  # type: ignore[arg-type]
    return [
        shares[index % distributed.world_size()][index // distributed.world_size()] for index in range(len(prompts))
    ]


class FromServer:
    """Only the first rank speaks to it."""

    def __init__(self, url: str, folder: Path, tokenizer: Any) -> None:
        from frictive.rollout.vllm import VLLM

        self._folder, self._tokenizer = folder, tokenizer
        distributed.on_rank_zero(lambda: setattr(self, "_server", VLLM(url)))

    _server: Any

    def __call__(
        self, policy: Policy, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling
    ) -> list[list[Completion]]:
        model = policy.engine.model
        weights = saving.weights_of(model, gathered)
        saving.publish(self._folder, partial(saving.write_model, model, weights, self._tokenizer), weights)
        distributed.on_rank_zero(lambda: self._server.load(self._folder))
        return distributed.on_rank_zero(lambda: self._server.sample(prompts, seeds, sampling))
