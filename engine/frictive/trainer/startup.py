"""From a prepared job to a loop that is ready for its first step."""

import gc
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frictive import allocator, distributed
from frictive.console import console
from frictive.data.example import Example
from frictive.errors import Stopped
from frictive.methods import Online
from frictive.models import carried, loading, lora
from frictive.models.size import Size
from frictive.models.source import BASE_RECORD, Source
from frictive.parallel import deepspeed_config
from frictive.parallel.engine import Engine, Frozen
from frictive.parallel.plan import GIB, Machine, Plan, choose, revise
from frictive.parallel.sharding import Root
from frictive.trainer.feeds.generation import FromServer, in_process
from frictive.trainer.feeds.offline import Rows
from frictive.trainer.feeds.online import Rollouts
from frictive.trainer.feeds.rating import RewardModel
from frictive.trainer.feeds.reference import Reference, ReferenceCache
from frictive.trainer.fusing import fuse_layers
from frictive.trainer.job import Job
from frictive.trainer.loop import Feed, Loop
from frictive.trainer.meter import Meter
from frictive.trainer.policy import MicroBatch, Policy
from frictive.trainer.stopping import Watch
from frictive.tree.batch import collate
from frictive.tree.probe import probe
from frictive.tree.scores import sequences_of
from frictive.tree.scoring import is_reward_model, language_model


def start(job: Job, watch: Watch, served: Path) -> tuple[Loop, dict[str, Any]]:
    """Loads the policy and scores the reference. Returns the loop, and the facts of both for `run.json`."""
    settings = job.settings
    lora.check(job.source, settings, job.method.scalar_head)
    plan = _plan(job, size := Size.of(job.source.config, settings))
    online = job.method if isinstance(job.method, Online) else None
    if online:
        generate = FromServer(online.vllm, served, job.encoder.tokenizer) if online.vllm else in_process
        for reward in job.rewards:
            reward.load()
        raters = {r.name: _reward_model(job, r.source) for r in job.rewards if isinstance(r.source, str)}
        second = frozen(job, job.reference or job.source) if online.beta and (job.reference or not size.lora) else None
        plan = _plan(job, size)  # in the memory that those leave
    _announce(job, plan)
    reference = _recall(job, size) if job.method.uses_reference else None
    if reference and reference.missing and job.reference:
        other = frozen(job, job.reference)
        reference.compute(_used(job), other, watch)
        other.engine.close()
        del other
        gc.collect()

    began = time.perf_counter()
    pad = job.encoder.pad if job.method.scalar_head else None
    model = loading.load_policy(job.source, settings, on_disk=not plan.replicated, reward_pad=pad)
    if settings.lora_r:
        carried.of(model).files[BASE_RECORD] = f"{_base_fingerprint(job)}\n".encode()
    if online and online.beta and not second:
        lora.keep_start(model, job.source)
    if online and online.has_values:
        loading.add_value_head(model)
    ds = _deepspeed_config(job, plan)
    root = Root(model, loading.DTYPES[str(settings.precision)], ds, replicated=plan.replicated)
    load_facts = {
        "load_seconds": time.perf_counter() - began,
        "load_peak_bytes": distributed.all_gather(distributed.peak_bytes()),
    }
    engine = Engine(root, ds, settings, len(job.steps), deepspeed_config.adam_options(job.ds))
    engine.start_from(loading.unrounded_weights(job.source, settings, pad))
    policy, plan = _policy(job, engine, plan)
    loading.checkpoint_layers(model, plan.checkpointed_layers)
    if reference and reference.missing:
        try:
            reference.compute(_used(job), policy, watch)
        except Stopped:
            engine.close()
            raise
    feed: Feed = Rows(job, policy, reference)
    if online:
        policy = replace(
            policy, scorer=replace(policy.scorer, temperature=online.temperature, values=online.has_values)
        )
        feed = Rollouts(
            job, online, policy, generate, raters, partial(_as_reference, policy, second) if online.beta else None
        )
    loop = Loop(job.method, engine, policy, feed, Meter(plan.flops(1)))
    # ZeRO-3 prefetches weights in the order of a pass that it has recorded. If that pass had no backward half, as
    # the probe's and a reference's have not, every backward pass discards the record. Here the first discards it,
    # and the second is recorded for good.
    for _ in range(0 if plan.replicated else 2):
        loop.idle_pass()
    return loop, {
        "device": distributed.device().type,
        "deepspeed": ds,
        "max_tokens": policy.max_tokens,
        "checkpointed_layers": plan.checkpointed_layers,
        "weights_whole": plan.replicated,
        "planned_bytes": vars(plan.parts),
        **load_facts,
        "layout": policy.scorer.layout,
        "fused_head": policy.scorer.head is not None,
        "reference_tokens_computed": reference.tokens_computed if reference else 0,
        "reference_seconds": reference.seconds if reference else 0,
    }


def frozen(job: Job, source: Source, reward_pad: int | None = None) -> Policy:
    """Another model, to score with."""
    size = replace(Size.of(source.config, replace(job.settings, lora_r=0)), trained=0, lora=True, trains_mlp=False)
    plan, dtype = _plan(job, size), loading.DTYPES[str(job.settings.precision)]
    ds = {key: value for key, value in _deepspeed_config(job, plan).items() if key != "scheduler"}
    model = loading.load(source, dtype, on_disk=not plan.replicated, reward_pad=reward_pad).requires_grad_(False)
    return _policy(job, Frozen(Root(model, dtype, ds, replicated=plan.replicated), ds), plan)[0]


def _reward_model(job: Job, name: str) -> RewardModel:
    source = Source.find(name)
    encoder = source.encoder(min(source.positions, 2 * job.encoder.max_length))  # its tokenizer may need more tokens
    policy = frozen(job, source, encoder.pad)
    return RewardModel(replace(policy, max_tokens=job.tokens[1] * 4), encoder)


def _as_reference(policy: Policy, second: Policy | None, batch: MicroBatch) -> Tensor:
    """On the policy's own micro-batch and at its temperature, so that equal weights give equal numbers."""
    if second is None:
        with lora.as_it_started(policy.engine.model):
            return policy.score(batch).token_logprobs
    scorer = replace(second.scorer, temperature=policy.scorer.temperature)
    if scorer.layout != policy.scorer.layout:
        batch = replace(batch, passes=collate(sequences_of(batch.examples), scorer.layout, distributed.device()))
    return replace(second, scorer=scorer).score(batch).token_logprobs


def _plan(job: Job, size: Size) -> Plan:
    machine = Machine(distributed.world_size(), distributed.free_bytes(), distributed.device().type)
    blank = Plan(size, machine, job.ds, loading.DTYPES[str(job.settings.precision)].itemsize)
    return choose(blank, *job.tokens[1:], job.settings.max_tokens, job.settings.checkpointed_layers)


def _deepspeed_config(job: Job, plan: Plan) -> deepspeed_config.Config:
    counts = {"steps": len(job.steps), "ranks": distributed.world_size(), "hidden": plan.size.hidden}
    return deepspeed_config.complete(
        job.ds, job.settings, replicated=plan.replicated, device=plan.machine.device, **counts
    )


def _policy(job: Job, engine: Frozen, plan: Plan) -> tuple[Policy, Plan]:
    """Probes the model and fuses its layers. The plan is then made again for what they turned out to be."""
    with torch.no_grad():
        scorer = engine.run(partial(probe, longest=job.tokens[0], device=distributed.device()))
    engine.release()
    if scorer.why_unshared:
        console.print(f"This model is scored without sharing tokens, because {scorer.why_unshared}.")
    if distributed.device().type == "cuda":
        plan = replace(plan, plain_parts=fuse_layers(engine, scorer))
    else:
        allocator.keep_freed_memory()
    _, largest_row, step = job.tokens
    if scorer.layout != "tree":
        largest_row = max(largest_row, *map(_padded_size, _used(job)))
    revised = revise(plan, largest_row, step, job.settings.max_tokens, job.settings.checkpointed_layers)
    if (revised.max_tokens, revised.checkpointed_layers) != (plan.max_tokens, plan.checkpointed_layers):
        console.print(
            f"So a micro-batch has {revised.max_tokens} tokens, and {revised.checkpointed_layers} layers are "
            "checkpointed."
        )
    fused = scorer.head or job.settings.max_tokens or is_reward_model(language_model(engine.model))
    return Policy(engine, scorer, revised.max_tokens if fused else revised.tokens_with_full_logits), revised


def _padded_size(example: Example) -> int:
    return len(example.sequences) * max(len(sequence.tokens) - 1 for sequence in example.sequences.values())


def _base_fingerprint(job: Job) -> str:
    base = replace(job.source, adapter=None)
    return distributed.on_rank_zero(base.fingerprint) if job.source.adapter else job.fingerprints["model"]


def _recall(job: Job, size: Size) -> Reference:
    root, precision = Path(str(job.settings.cache_dir)), str(job.settings.precision)
    if job.source.adapter and not job.reference and not job.settings.lora_r and precision != "fp32":
        precision += "-merged"  # merging in 16 bits rounds the weights
    if job.reference:
        size = Size.of(job.reference.config, replace(job.settings, lora_r=0))
    if size.kept_in_fp32:
        precision += "-mixed"  # what is cached without this may have been computed with those weights rounded
    reference = Reference(
        distributed.on_rank_zero(lambda: ReferenceCache.open(root, job.fingerprints["reference"], precision))
    )
    reference.recall(_used(job))
    return reference


def _used(job: Job) -> Iterator[Example]:
    yield from (job.data[row] for row in np.unique(np.concatenate(job.steps)))
    yield from job.eval_data or ()


def _announce(job: Job, plan: Plan) -> None:
    settings = job.settings
    console.print(
        f"{job.method.name}: {len(job.steps)} steps of {settings.batch_size} rows on {distributed.world_size()} "
        f"{distributed.device().type} rank(s), ZeRO-{plan.stage}, {settings.precision}, "
        f"{plan.size.trained:,} of {plan.size.weights:,} weights\n"
        f"AdamW: learning rate {settings.learning_rate:g} ({settings.lr_schedule}, {settings.warmup_steps} warm-up "
        f"steps), weight decay {settings.weight_decay:g}, clipping at {settings.max_grad_norm:g}\n"
        f"Memory: up to {plan.parts.total / GIB:.1f} GiB a rank, with {plan.max_tokens} tokens a micro-batch, "
        f"{plan.checkpointed_layers} layers checkpointed and the weights {'whole' if plan.replicated else 'sharded'}"
    )
