"""A method that starts with a run of another. Each stage is a run of its own, so the same command resumes either."""

import gc
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from frictive.errors import UserError
from frictive.methods import Method
from frictive.training.folder import default_folder
from frictive.training.job import prepare
from frictive.training.settings import Settings


def train_in_stages(method: Method, settings: Settings, given: Collection[str]) -> Path:
    """Returns the last stage's model."""
    job = prepare(method, settings, given)  # also before a warm-up, so that no mistake waits for its end
    if method.warm_up:
        first, changes = method.warm_up
        folder = settings.output_dir or default_folder(f"{first.name}-{method.name}", settings.model, job.identity)
        if (folder / "run.json").exists() and not (folder / first.name).exists():
            raise UserError(f"{folder} holds another run. Pass another --output-dir, or delete that one.")
        del job
        gc.collect()
        own = replace(settings, **changes, output_dir=folder / first.name, reference=None, eval_data=None)
        chosen = {*given} - {*changes} | {name for name, value in changes.items() if value is not None}
        try:
            model = train_in_stages(first, own, chosen)
        except UserError as mistake:
            raise UserError(f"In the first stage, whose own flags start with --{first.name}-: {mistake}") from None
        if not (following := method.after_warm_up(settings.model)):
            return model
        gc.collect()
        job = prepare(following, replace(settings, model=str(model), output_dir=folder), given)

    from frictive.training.run import train  # DeepSpeed is slow to import, and most mistakes are found by now

    return train(job)
