"""Turns a prepared job into a training loop that is ready for its first step."""

import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from frictive import distributed
from frictive.console import console
from frictive.errors import Stopped
from frictive.models import agent_profile, carried, loading, lora
from frictive.models.size import Size
from frictive.models.source import BASE_RECORD
from frictive.parallel.engine import Engine
from frictive.parallel.plan import GIB, Plan
from frictive.parallel.sharding import Root
from frictive.plurals import counted
from frictive.trainer import balance
from frictive.trainer.assembly import assemble_policy, complete_deepspeed_config, plan_memory
from frictive.trainer.feeds.setup import FeedSetup, setup_for
from frictive.trainer.job import Job
from frictive.trainer.loop import Loop
from frictive.trainer.meter import Meter
from frictive.trainer.stopping import Watch
from frictive.trainer.storage.folder import Folder


def start(job: Job, watch: Watch, folder: Folder, cleanup: ExitStack, *, resuming: bool) -> tuple[Loop, dict[str, Any]]:
    """Plans memory, loads the policy and sets up its feed. Returns the loop, and facts about it for `run.json`."""
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()  # an earlier run in this process may have held more
    if job.source.adapter:
        lora.check(job.source, loading.on_meta(job.source.config, torch.float32), job.settings, job.method.scalar_head)
    balance_loss = balance.for_job(job)
    plan = plan_memory(job, Size.of(job.source.config, job.settings, source=job.source, resuming=resuming))
    feed_setup = setup_for(job, folder, cleanup)
    plan = feed_setup.reserve_memory(plan)
    _announce(job, plan)
    feed_setup.before_policy_loads(plan, watch)

    engine, load_facts = _load_engine(job, plan, feed_setup, resuming)
    policy, plan = assemble_policy(job, engine, plan)
    loading.checkpoint_layers(engine.model, plan.checkpointed_layers)
    try:
        feed = feed_setup.make_feed(replace(policy, balance=balance_loss), watch)
    except Stopped:
        engine.close()
        raise

    loop = Loop((job.deciding or job.method).objective, engine, feed.policy, feed, Meter(plan.flops(1)))
    if not plan.replicated:
        _record_prefetch_order(loop)
    return loop, {
        "device": distributed.device().type,
        "max_tokens": policy.max_tokens,
        "checkpointed_layers": plan.checkpointed_layers,
        "weights_whole": plan.replicated,
        "planned_bytes": vars(plan.parts),
        **load_facts,
        "layout": policy.scorer.layout,
        "fused_head": policy.scorer.head is not None,
        "router_aux_loss_coef": balance_loss.coefficient if balance_loss else 0.0,
        **feed_setup.facts,
    }


def _load_engine(job: Job, plan: Plan, feed_setup: FeedSetup, resuming: bool) -> tuple[Engine, dict[str, Any]]:
    """The model to train, under DeepSpeed and with its optimiser, and facts about loading it for `run.json`."""
    settings = job.settings
    began = time.perf_counter()
    reward_pad = job.encoder.pad if job.method.scalar_head else None
    model = loading.load_policy(
        job.source, settings, on_disk=not plan.replicated, reward_pad=reward_pad, resuming=resuming
    )
    if settings.lora_r:
        carried.of(model).files[BASE_RECORD] = f"{distributed.on_rank_zero(job.source.base_hash)}\n".encode()
    if job.agent_profile:
        carried.of(model).files[agent_profile.FILE_NAME] = job.agent_profile.model_dump_json(indent=2).encode()
    feed_setup.extend_model(model)
    ds = complete_deepspeed_config(job, plan)
    root = Root(model, loading.DTYPES[str(settings.precision)], ds, replicated=plan.replicated)
    facts = {
        "deepspeed": ds,
        "load_seconds": time.perf_counter() - began,
        "load_peak_bytes": distributed.all_gather(distributed.peak_bytes()),
    }
    engine = Engine(root, ds, settings, len(job.steps))
    engine.start_from(loading.unrounded_weights(job.source, settings, reward_pad))
    return engine, facts


def _record_prefetch_order(loop: Loop) -> None:
    """ZeRO-3 prefetches weights in the order of a pass that it has recorded.

    The probe's pass and a reference's have no backward half, and every backward pass would discard such a record.
    """
    loop.dummy_pass()  # discards the record
    loop.dummy_pass()  # is recorded for good


def _announce(job: Job, plan: Plan) -> None:
    settings = job.settings
    warmup = counted(settings.num_warmup_steps(len(job.steps)), "warm-up step")
    console.print(
        f"{job.method.name}: {counted(len(job.steps), 'step')} of {counted(settings.batch_size, 'row')} on "
        f"{distributed.world_size()} {distributed.device().type} rank(s), ZeRO-{plan.stage}, {settings.precision}, "
        f"{plan.size.trained:,} of {plan.size.weights:,} weights\n"
        f"AdamW: learning rate {settings.learning_rate:g} ({settings.lr_schedule}, {warmup}), "
        f"weight decay {settings.weight_decay:g}, clipping at {settings.max_grad_norm:g}\n"
        f"Memory: up to {plan.peak / GIB:.1f} GiB a rank, with {plan.max_tokens} tokens a micro-batch, "
        f"{counted(plan.checkpointed_layers, 'layer')} checkpointed and the weights "
        f"{'replicated' if plan.replicated else 'sharded'}"
    )
    if plan.size.is_quantized:
        console.print(plan.size.quantization_note)
