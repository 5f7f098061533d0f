"""Writes a finished run's outputs: the model and its card, the curves and the final run.json."""

from functools import partial
from pathlib import Path
from typing import Any

from frictive import distributed
from frictive.console import console
from frictive.models import saving
from frictive.trainer.checkpointer import Checkpointer
from frictive.trainer.job import Job
from frictive.trainer.loop import Loop
from frictive.trainer.storage.atomic import write_atomically
from frictive.trainer.storage.best import BestModel
from frictive.trainer.storage.card import CARD, model_card
from frictive.trainer.storage.folder import METRICS, Folder
from frictive.trainer.storage.links import link_folder


def finish(loop: Loop, checkpointer: Checkpointer, best: BestModel | None, record: dict[str, Any], last: int) -> None:
    """The checkpoint comes last, so that a kill or a full disk during it leaves a finished run."""
    job = checkpointer.job
    folder = checkpointer.folder
    model_step = best.step if best and best.step is not None else last
    record = record | {"last_step": last, "model_step": model_step}
    if best and best.step is not None:
        saving.publish(folder.model, partial(link_folder, best.path(model_step)))
        untrained = "" if model_step else " No evaluation beat the start, so this is the model before training."
        console.print(f"The saved model is that of step {model_step}, which has {best.criterion}.{untrained}")
    else:
        checkpointer.save_model(folder.model)
    loop.feed.finish()
    record |= {"finished": True, "peak_bytes": distributed.all_gather(distributed.peak_bytes())}
    distributed.on_rank_zero(partial(_describe, job, folder, record))
    console.print(f"The model, metrics.jsonl, run.json and curves.png are in {folder.path}")
    checkpointer.save_last(last)
    if best:
        distributed.on_rank_zero(best.prune)


def _describe(job: Job, folder: Folder, record: dict[str, Any]) -> None:
    from frictive.trainer.storage import curves  # matplotlib is slow to import, and only the first rank needs it

    lines = folder.lines(METRICS)
    write_atomically(folder.model / CARD, model_card(job, record, lines).encode())
    curves.plot(lines, f"{job.method.name} on {Path(job.settings.model).name}", folder.path / "curves.png")
    folder.describe(record)
