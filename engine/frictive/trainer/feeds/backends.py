"""Which sampler a run uses, and how each kind of vLLM is given the policy's weights."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from frictive import distributed
from frictive.console import console
from frictive.errors import UnsupportedByVLLM, UserError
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
        if job.source.quantize:
            console.print("The policy's base is in 4 bits. If the server's is not, `sampler_gap` shows the difference.")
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


def in_this_process(
    job: Job, method: Online, plan: Plan, policy: Policy, cleanup: ExitStack
) -> tuple[str, generation.SamplerBackend]:
    """The sampler that the plan chose, unless vLLM then refuses the model, and its name. `cleanup` stops it."""
    layout, rollouts = plan.sampler, plan.rollouts
    assert layout and rollouts
    if layout.name == "builtin":
        reason = _why_not_vllm(job) if method.sampler == "auto" and plan.machine.device == "cuda" else None
    else:
        try:
            vllm = cleanup.enter_context(closing(_start_vllm(job, plan, policy)))
        except UnsupportedByVLLM as refusal:
            layout = rollouts.layouts(plan.machine.ranks)[-1]  # the built-in sampler's, if the run may use that
            if layout.name != "builtin" or not replace(plan, sampler=layout).fits:
                raise
            reason = refusal.reason
        else:
            console.print(f"Rollouts: {layout}")
            return layout.name, lambda _, sampling: vllm.sampler(sampling)
        gc.collect()  # what vLLM had built by then holds memory
    console.print(f"Rollouts: {layout}")
    if reason:
        console.print(f"vLLM would be faster, but {reason}.")
    return layout.name, generation.in_process


def _start_vllm(job: Job, plan: Plan, policy: Policy) -> ColocatedVLLM:
    layout, rollouts, memory = plan.sampler, plan.rollouts, plan.rollout_parts
    assert layout and rollouts and memory
    limits = Limits(
        tensor_parallel=layout.tensor_parallel,
        cache_bytes=memory.cache,
        sequence_tokens=rollouts.tokens,
        step_sequences=min(rollout_memory.STEP_SEQUENCES, rollouts.sequences(layout, plan.machine.ranks)),
        step_tokens=rollout_memory.STEP_TOKENS,
    )
    dtype = loading.DTYPES[str(job.settings.precision)]
    return ColocatedVLLM(policy.engine.model, dtype, gathered_everywhere, limits)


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
