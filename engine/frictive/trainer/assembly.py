"""Plans a model's memory and wraps it in a `Policy`, either to train it or only to score with it."""

from dataclasses import replace

from frictive import allocator, distributed
from frictive.console import console
from frictive.data.example import Example
from frictive.models import loading
from frictive.models.size import Size
from frictive.models.source import Source
from frictive.parallel import deepspeed_config
from frictive.parallel.engine import ScoringEngine
from frictive.parallel.plan import Machine, Plan
from frictive.parallel.planner import choose, revise
from frictive.parallel.rollout_memory import Rollouts
from frictive.parallel.sharding import Root
from frictive.plurals import counted
from frictive.trainer.fusing import fuse_layers
from frictive.trainer.job import Job
from frictive.trainer.policy import Policy
from frictive.trainer.probing import scorer_for
from frictive.tree.scoring import is_reward_model, language_model


def plan_memory(job: Job, size: Size, rollouts: Rollouts | None = None) -> Plan:
    """Plans for the memory that is free now."""
    machine = Machine(distributed.world_size(), distributed.free_bytes(), distributed.device().type)
    blank = Plan(size, machine, job.ds, loading.DTYPES[str(job.settings.precision)].itemsize, rollouts=rollouts)
    tokens = job.tokens
    return choose(blank, tokens.per_example, tokens.per_rank, job.settings.max_tokens, job.settings.checkpointed_layers)


def complete_deepspeed_config(job: Job, plan: Plan) -> deepspeed_config.Config:
    sizes = {"steps": len(job.steps), "ranks": distributed.world_size(), "hidden": plan.size.hidden}
    return deepspeed_config.complete(
        job.ds, job.settings, replicated=plan.replicated, device=plan.machine.device, **sizes
    )


def load_frozen(job: Job, source: Source, reward_pad: int | None = None) -> Policy:
    """A model that only scores: a reference or a reward model."""
    plan = plan_memory(job, Size.of_frozen(source, job.settings))
    dtype = loading.DTYPES[str(job.settings.precision)]
    ds = {key: value for key, value in complete_deepspeed_config(job, plan).items() if key != "scheduler"}
    model = loading.load(source, dtype, on_disk=not plan.replicated, reward_pad=reward_pad).requires_grad_(False)
    engine = ScoringEngine(Root(model, dtype, ds, replicated=plan.replicated), ds)
    policy, _ = assemble_policy(job, engine, plan)
    return policy


def assemble_policy(job: Job, engine: ScoringEngine, plan: Plan) -> tuple[Policy, Plan]:
    """Probes the model and fuses its layers. The plan is then revised for what the probe found."""
    scorer = scorer_for(job, engine)
    if scorer.why_unshared:
        console.print(f"This model is scored without sharing tokens, because {scorer.why_unshared}.")
    if distributed.device().type == "cuda":
        plan = replace(plan, plain_parts=fuse_layers(engine, scorer))
    else:
        allocator.keep_freed_memory()
    largest_example = job.tokens.per_example
    if scorer.layout != "tree":
        largest_example = max(largest_example, *map(_padded_size, job.used_examples()))
    revised = revise(
        plan, largest_example, job.tokens.per_rank, job.settings.max_tokens, job.settings.checkpointed_layers
    )
    if (revised.max_tokens, revised.checkpointed_layers) != (plan.max_tokens, plan.checkpointed_layers):
        console.print(
            f"So a micro-batch has {revised.max_tokens} tokens, with {counted(revised.checkpointed_layers, 'layer')} "
            "checkpointed."
        )
    keeps_budget = scorer.head or job.settings.max_tokens or is_reward_model(language_model(engine.model))
    max_tokens = revised.max_tokens if keeps_budget else revised.tokens_with_full_logits
    return Policy(engine, replace(scorer, planned_tokens=max_tokens), max_tokens), revised


def _padded_size(example: Example) -> int:
    return len(example.sequences) * max(len(sequence.tokens) - 1 for sequence in example.sequences.values())
