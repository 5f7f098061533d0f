"""Which sampler a run uses, and how each kind of vLLM is given the policy's weights."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from frictive import distributed
from frictive.console import console
from frictive.errors import UserError
from frictive.methods import Online
from frictive.models import loading, saving
from frictive.parallel import rollout_memory
from frictive.parallel.plan import Plan
from frictive.parallel.rollout_memory import Rollouts
from frictive.parallel.sharding import gathered, gathered_everywhere
from frictive.rollout import choice
from frictive.rollout.sampling import Sampler, Sampling
from frictive.rollout.vllm.colocated import ColocatedVLLM, Limits
from frictive.trainer.feeds import generation
from frictive.trainer.job import Job
from frictive.trainer.policy import Policy


def rollouts_of(job: Job, method: Online) -> Rollouts | None:
    """For the memory plan. A server's rollouts take none of the run's memory."""
    if method.vllm:
        return None
    if method.sampler == "vllm" and not choice.has_vllm():
        raise UserError("--sampler vllm needs vLLM. Install Frictive with its extra: pip install '.[vllm]'")
    return Rollouts(
        choice.samplers(method.sampler, job.source, job.settings, distributed.device().type),
        prompts=job.settings.batch_size,
        group_size=method.group_size,
        tokens=job.tokens.per_sequence,
        config=job.source.config.get_text_config(),
        ranks_per_machine=distributed.local_world_size(),
        tensor_parallel=method.vllm_tensor_parallel_size,
    )


def in_this_process(job: Job, method: Online, plan: Plan, policy: Policy, cleanup: ExitStack) -> generation.Backend:
    """The sampler that the plan chose. `cleanup` stops it."""
    layout, rollouts, memory = plan.sampler, plan.rollouts, plan.rollout_parts
    assert layout and rollouts and memory
    console.print(f"Rollouts: {layout}")
    if layout.name == "builtin":
        if method.sampler == "auto" and plan.machine.device == "cuda":
            console.print(f"vLLM would be faster, but {_why_not_vllm(job)}.")
        return generation.in_process
    limits = Limits(
        tensor_parallel=layout.tensor_parallel,
        cache_bytes=memory.cache,
        sequence_tokens=rollouts.tokens,
        step_sequences=min(rollout_memory.STEP_SEQUENCES, rollouts.sequences(layout, plan.machine.ranks)),
        step_tokens=rollout_memory.STEP_TOKENS,
    )
    dtype = loading.DTYPES[str(job.settings.precision)]
    vllm = cleanup.enter_context(closing(ColocatedVLLM(policy.engine.model, dtype, gathered_everywhere, limits)))
    return lambda _, sampling: vllm.sampler(sampling)


def _why_not_vllm(job: Job) -> str:
    if not choice.has_vllm():
        return "it is not installed. Frictive's extra `vllm` has it"
    return choice.obstacle_to_vllm(job.source, job.settings, "cuda") or "its copy of the weights does not fit"


class FromServer:
    """The first rank gives a vLLM server the weights, and every rank samples from it."""

    def __init__(self, url: str, run_folder: Path, tokenizer: Any) -> None:
        from frictive.rollout.vllm.server import VLLMServer  # its client is slow to import

        self._folder = run_folder / generation.SERVED_WEIGHTS
        self._tokenizer = tokenizer
        self._server = VLLMServer(url)

    @contextmanager
    def __call__(self, policy: Policy, sampling: Sampling) -> Iterator[Sampler]:
        model = policy.engine.model
        weights = saving.weights_of(model, gathered)
        saving.publish(
            self._folder, partial(saving.write_model, model, weights, self._tokenizer, for_rollouts=True), weights
        )
        served_name = distributed.on_rank_zero(lambda: self._server.load(self._folder))
        with self._server.sampler(served_name, sampling) as sampler:
            yield sampler
