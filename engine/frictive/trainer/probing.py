"""Probes a run's models, and remembers the results, so that a sweep of runs in one process probes each model once."""

from functools import partial

import torch

from frictive import distributed
from frictive.parallel.engine import ScoringEngine
from frictive.trainer.job import Job
from frictive.tree.probe import probe
from frictive.tree.scoring import ModelScorer, language_model

_scorers: dict[tuple, ModelScorer] = {}


@torch.no_grad()
def scorer_for(job: Job, engine: ScoringEngine) -> ModelScorer:
    """Every rank must call it for the same models, so that all of them probe or none does."""
    key = _probe_inputs(job, engine)
    if key not in _scorers:
        _scorers[key] = engine.run(partial(probe, longest=job.tokens.per_sequence, device=distributed.device()))
        engine.release()
    return _scorers[key]


def _probe_inputs(job: Job, engine: ScoringEngine) -> tuple:
    """What the result depends on. A library may patch a module's class or its `forward` between two runs."""
    model = engine.model
    config = language_model(model).config
    return (
        tuple(job.fingerprints.items()),
        config.name_or_path,
        config.to_json_string(),
        tuple((type(module), type(module).forward) for module in model.modules()),
        engine.is_sharded,
        job.settings.precision,
        torch.backends.cuda.matmul.fp32_precision,
        job.tokens.per_sequence,
        distributed.device(),
        distributed.world_size(),
    )
