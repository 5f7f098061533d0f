"""A method that starts with a run of another. Each stage is a run of its own, so the same command resumes either."""

import gc
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from frictive.methods import Method
from frictive.training.job import prepare
from frictive.training.settings import Settings


def train_in_stages(method: Method, settings: Settings, given: Collection[str]) -> Path:
    """Returns the last stage's model."""
    if method.warm_up:
        first, changes = method.warm_up
        following = method.after_warm_up(settings.model)
        folder = settings.output_dir and settings.output_dir / first.name
        own = replace(settings, **changes, output_dir=folder, reference=None)
        model = train_in_stages(first, own, {*given} - {*changes} | {k for k, v in changes.items() if v is not None})
        if following is None:
            return model
        method, settings = following, replace(settings, model=str(model))
        gc.collect()
    job = prepare(method, settings, given)

    from frictive.training.run import train  # DeepSpeed is slow to import, and most mistakes are found by now

    return train(job)
