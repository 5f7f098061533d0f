"""Searches for the fastest settings that fit in memory. `frictive plan` and the trainer both use this."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from frictive.errors import UserError
from frictive.parallel.deepspeed_config import explicit
from frictive.parallel.plan import GIB, Plan, offloads
from frictive.parallel.rollout_memory import SamplerLayout

MAX_MICRO_BATCH_TOKENS = {"cuda": 16_384, "cpu": 4096}  # larger micro-batches are no faster
MIN_SHARDED_TOKENS = 4096  # in a smaller micro-batch, a GPU waits for sharded weights
TOKEN_STRIDE = 256  # between the micro-batch sizes that are tried
# Replicated weights may take this fraction of memory. A CPU computes so slowly that gathers cost it little.
REPLICATED_FRACTION = {"cuda": 0.4, "cpu": 0.1}


@dataclass(frozen=True)
class _Workload:
    """What a plan must hold, in tree tokens, and the two settings that the user may have fixed."""

    row_tokens: int  # of the largest row
    step_tokens: int  # on one rank
    max_tokens: int | None = None
    checkpointed_layers: int | None = None


def choose(
    blank: Plan, row_tokens: int, step_tokens: int, max_tokens: int | None, checkpointed_layers: int | None
) -> Plan:
    """The fastest plan that fits. The tokens are tree tokens: of the largest row, and of a step on one rank."""
    if not _replication_choices(blank):
        raise UserError(
            "4-bit weights cannot be sharded or offloaded. In the --ds file, remove offload_param, and set "
            'stage3_param_persistence_threshold to "auto".'
        )
    workload = _Workload(row_tokens, step_tokens, max_tokens, checkpointed_layers)
    if plan := _best_plan(blank, workload):
        return plan
    smallest = replace(
        blank,
        sampler=_sampler_choices(blank)[-1],
        replicated=_replication_choices(blank)[-1],
        max_tokens=_micro_batch_sizes(blank, workload)[-1],
        checkpointed_layers=_checkpointing_choices(blank, workload)[-1],
    )
    parts = ", ".join(f"{name} {amount / GIB:.1f}" for name, amount in vars(smallest.parts).items())
    if rollout := smallest.rollout_parts:
        parts += f"; {rollout.total / GIB:.1f} for the sampler, in place of the last two"
    advice = "; or ".join(_remedies(blank, row_tokens)) or "a smaller model, or devices with more memory"
    raise UserError(
        f"This run needs {smallest.peak / GIB:.1f} GiB on each of {blank.machine.ranks} device(s) ({parts}), "
        f"and {blank.machine.usable / GIB:.1f} can be used. What would fit: {advice}."
    )


def revise(
    plan: Plan, row_tokens: int, step_tokens: int, max_tokens: int | None, checkpointed_layers: int | None
) -> Plan:
    """As `choose`, for a model that is loaded already, so that its weights stay replicated or sharded."""
    revised = _fit_activations(plan, _Workload(row_tokens, step_tokens, max_tokens, checkpointed_layers))
    if revised is None:
        raise UserError(
            f"The largest row has {row_tokens} tokens as this model computes it, and does not fit in memory. "
            "Lower --max-length, and leave --max-tokens and --checkpointed-layers unset."
        )
    return revised


def _best_plan(blank: Plan, workload: _Workload) -> Plan | None:
    """The best sampler that fits. Replicated weights, unless sharding them spares some recomputation."""
    for sampler in _sampler_choices(blank):
        layouts = [replace(blank, sampler=sampler, replicated=replicated) for replicated in _replication_choices(blank)]
        if plans := [plan for layout in layouts if (plan := _fit_activations(layout, workload))]:
            return min(plans, key=lambda plan: plan.checkpointed_layers)
    return None


def _fit_activations(layout: Plan, workload: _Workload) -> Plan | None:
    """Checkpoints as few layers as let a micro-batch fit, and then makes the micro-batch as large as fits."""
    for tokens in _micro_batch_sizes(layout, workload):
        for layers in _checkpointing_choices(layout, workload):
            plan = replace(layout, max_tokens=tokens, checkpointed_layers=layers)
            if plan.fits:
                return replace(plan, max_tokens=workload.max_tokens or _largest_micro_batch(plan))
    return None


def _sampler_choices(blank: Plan) -> Sequence[SamplerLayout | None]:
    """The values that `Plan.sampler` may take, best first."""
    if blank.sampler or not blank.rollouts:  # a revised plan keeps its sampler
        return [blank.sampler]
    return blank.rollouts.layouts(blank.machine.ranks)


def _replication_choices(blank: Plan) -> list[bool]:
    """The values that `Plan.replicated` may take, best first."""
    if blank.stage < 3:
        return [True]
    threshold = explicit(blank.ds, "zero_optimization.stage3_param_persistence_threshold")
    if threshold is not None or offloads(blank.ds, "param"):
        return [] if blank.size.is_quantized else [False]
    if blank.machine.ranks == 1 or blank.size.is_quantized:
        return [True]
    is_small = blank.size.weights * blank.itemsize <= REPLICATED_FRACTION[blank.machine.device] * blank.machine.memory
    return [True, False] if is_small else [False]


def _micro_batch_sizes(layout: Plan, workload: _Workload) -> list[int]:
    """The sizes that are worth checkpointing layers for, in tokens, best first."""

    def reachable(tokens: int) -> int:
        """A micro-batch holds at least one row and at most one step."""
        return max(workload.row_tokens, min(tokens, workload.step_tokens))

    if workload.max_tokens:
        return [reachable(workload.max_tokens)]
    if layout.replicated or layout.machine.device == "cpu":
        return [workload.row_tokens]
    # A mixture of experts gathers all its weights, and a token computes with few of them.
    hides_gathers = min(int(MIN_SHARDED_TOKENS * layout.size.sparsity), MAX_MICRO_BATCH_TOKENS["cuda"])
    return [reachable(hides_gathers), reachable(MIN_SHARDED_TOKENS), workload.row_tokens]


def _checkpointing_choices(layout: Plan, workload: _Workload) -> list[int]:
    """The values that `Plan.checkpointed_layers` may take, best first."""
    if workload.checkpointed_layers is None:
        return list(range(layout.size.layers + 1))
    return [min(workload.checkpointed_layers, layout.size.layers)]


def _largest_micro_batch(plan: Plan) -> int:
    """The most tokens with which the plan still fits."""
    for tokens in range(MAX_MICRO_BATCH_TOKENS[plan.machine.device], plan.max_tokens, -TOKEN_STRIDE):
        if replace(plan, max_tokens=tokens).fits:
            return tokens
    return plan.max_tokens


def _remedies(blank: Plan, row_tokens: int) -> list[str]:
    """Changes to the run, any one of which would make it fit."""

    def fits(tokens: int = row_tokens, **changes: Any) -> bool:
        return _best_plan(replace(blank, **changes), _Workload(tokens, tokens)) is not None

    if fits():
        return ["leaving --max-tokens and --checkpointed-layers unset"]
    size = blank.size
    remedies = []
    adapter_weights = 16 * size.layers * (9 * size.hidden + 3 * size.mlp)
    adapted = size if size.lora else replace(size, lora=True, trained=adapter_weights)
    if not size.lora and fits(size=adapted):
        remedies.append("--lora-r 16")
    elif fits(size=replace(adapted, is_quantized=True)):
        remedies.append("--quantize nf4" if size.lora else "--lora-r 16 --quantize nf4")
    if rollouts := blank.rollouts:
        for name in ("vllm", "builtin"):
            if fits(rollouts=replace(rollouts, samplers=(name,))):
                remedies.append(f"--sampler {name}")
        if rollouts.tensor_parallel and fits(rollouts=replace(rollouts, tensor_parallel=None)):
            remedies.append("leaving --vllm-tensor-parallel-size unset")
        if fits(rollouts=None):
            remedies.append("a vLLM server on other GPUs, with --vllm URL")
    if fits(itemsize=2):
        remedies.append("--precision bf16")
    if fits(ds={"zero_optimization": {"stage": 3}}):
        remedies.append("the packaged ZeRO-3 file, with no --ds")
    offload = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    if fits(ds={"zero_optimization": offload}):
        host_bytes = 20 * size.trained + blank.itemsize * size.weights
        remedies.append(f"--ds zero3-offload.json, with at least {host_bytes / GIB:.0f} GiB of host memory")
    if fits(row_tokens // 2):
        remedies.append(f"a --max-length that gives examples half as long (the largest has {row_tokens} tokens)")
    if blank.machine.device != "cpu":
        for ranks in (blank.machine.ranks * 2**power for power in range(1, 8)):
            if fits(machine=replace(blank.machine, ranks=ranks)):
                remedies.append(f"{ranks} GPUs")
                break
    return remedies
