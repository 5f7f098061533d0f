"""Completions from the policy as it now is. Every rank asks for the same prompts, and gets them all."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from frictive.rollout.sampler import Completion, Sampling, sample
from frictive.training import ranks, saving
from frictive.training.policy import Policy
from frictive.training.sharding import gathered


def in_process(
    policy: Policy, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling
) -> list[list[Completion]]:
    mine = slice(ranks.rank(), None, ranks.count())
    options = {
        "prompts": prompts[mine],
        "seeds": seeds[mine],
        "sampling": sampling,
        "max_tokens": policy.max_tokens,
        "memory": ranks.free_bytes() // 3,
    }
    shares = ranks.gather(policy.engine.run_alone(partial(sample, layout=policy.scorer.layout, **options)))  # type: ignore[arg-type]
    return [shares[index % ranks.count()][index // ranks.count()] for index in range(len(prompts))]


class FromServer:
    """Only the first rank speaks to it."""

    def __init__(self, url: str, folder: Path, tokenizer: Any) -> None:
        from frictive.rollout.vllm import VLLM

        self._folder, self._tokenizer = folder, tokenizer
        ranks.on_first(lambda: setattr(self, "_server", VLLM(url)))

    _server: Any

    def __call__(
        self, policy: Policy, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling
    ) -> list[list[Completion]]:
        model = policy.engine.model
        weights = saving.weights_of(model, gathered)
        saving.publish(self._folder, partial(saving.write_model, model, weights, self._tokenizer), weights)
        ranks.on_first(lambda: self._server.load(self._folder))
        return ranks.on_first(lambda: self._server.sample(prompts, seeds, sampling))
