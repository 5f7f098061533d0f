"""Opens a sampler on the policy's current weights. All ranks enter a backend together, then sample separately."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from frictive import distributed
from frictive.errors import UserError
from frictive.rollout.builtin.choice import builtin_sampler
from frictive.rollout.sampling import Sampler, Sampling
from frictive.trainer.policy import Policy

SamplerBackend = Callable[[Policy, Sampling], AbstractContextManager[Sampler]]
SERVED_WEIGHTS = ".served"  # in the run's folder, for a vLLM server to load
WIDEST_SAMPLER_GAP = 0.25  # rounding gives a few hundredths


@contextmanager
def in_process(policy: Policy, sampling: Sampling) -> Iterator[Sampler]:
    with policy.engine.alone() as model:
        yield builtin_sampler(model, policy.scorer, sampling)  # it measures the free memory, so the weights come first


def check_sampler_gap(gap: float) -> None:
    """`gap` is the mean distance of the sampler's log-probabilities from the policy's."""
    if gap > WIDEST_SAMPLER_GAP:
        raise UserError(
            f"The sampler's log-probabilities differ from the policy's by {gap:.2f} per token. If it is a vLLM "
            "server, restart it on this run's base model, with --logprobs-mode processed_logprobs. If it is vLLM in "
            "this process, pass --sampler builtin."
        )


def remove_served_weights(run_folder: Path) -> None:
    distributed.on_rank_zero(lambda: shutil.rmtree(run_folder / SERVED_WEIGHTS, ignore_errors=True))
