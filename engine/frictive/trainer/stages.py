"""Runs a method that has two stages, such as SFT and then GRPO. Each is a separate run, and can be resumed."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from frictive.config import Settings
from frictive.errors import UserError
from frictive.methods import Method
from frictive.trainer.callbacks import Callback
from frictive.trainer.job import prepare
from frictive.trainer.storage.folder import Run, default_folder

# For a stage that another follows. That one starts from its model, so it must not train further.
BEFORE_ANOTHER_STAGE: dict[str, Any] = {"keep_best": None, "patience": None, "save_last": False}


def train_in_stages(
    method: Method, settings: Settings, given: Collection[str], callbacks: Sequence[Callback] = ()
) -> Run:
    """Returns the run of the last stage, or of the one that a callback stopped."""
    job = prepare(method, settings, given)  # also before a first stage, so that no mistake waits for its end
    if method.first_stage:
        first, changes = method.first_stage
        folder = settings.output_dir or default_folder(f"{first.name}-{method.name}", settings.model, job.identity)
        if (folder / "run.json").exists() and not (folder / first.name).exists():
            raise UserError(f"{folder} holds another run. Pass another --output-dir, or delete that one.")
        del job
        gc.collect()
        first_settings = replace(settings, **changes, output_dir=folder / first.name, reference=None, eval_data=None)
        chosen = {*given} - {*changes} | {name for name, value in changes.items() if value is not None}
        if method.second_stage(settings.model):
            first_settings = replace(first_settings, **BEFORE_ANOTHER_STAGE)
        try:
            run = train_in_stages(first, first_settings, chosen, callbacks)
        except UserError as mistake:
            raise UserError(f"In the first stage, whose own flags start with --{first.name}-: {mistake}") from None
        if not run.finished or not (following := method.second_stage(settings.model)):
            return run
        gc.collect()
        job = prepare(following, replace(settings, model=str(run.model_dir), output_dir=folder), given)

    from frictive.trainer.run import train  # DeepSpeed is slow to import, and most mistakes are found by now

    return train(job, callbacks)
