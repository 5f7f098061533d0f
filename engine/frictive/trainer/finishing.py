"""What a run leaves once its last step is done: the model with its card, the curves and the finished record."""

from pathlib import Path
from typing import Any

from frictive import distributed
from frictive.console import console
from frictive.errors import UserError
from frictive.models import saving
from frictive.trainer.checkpointer import Checkpointer
from frictive.trainer.job import Job
from frictive.trainer.loop import Loop
from frictive.trainer.storage import curves
from frictive.trainer.storage.atomic import write_atomically
from frictive.trainer.storage.best import BestModel
from frictive.trainer.storage.card import model_card
from frictive.trainer.storage.folder import METRICS, Folder
from frictive.trainer.storage.links import link_folder


def _publish_model(job: Job, loop: Loop, folder: Folder, record: dict[str, Any], best: BestModel | None) -> None:
    """The best step's weights if there is one, and otherwise the engine's."""
    best_path = best.path(best.step) if best and best.step is not None else None
    weights = iter(()) if best_path else loop.engine.weights()

    def write(draft: Path) -> None:
        if best_path:
            link_folder(best_path, draft)
        else:
            saving.write_model(loop.engine.model, weights, job.encoder.tokenizer, draft)
        write_atomically(draft / "README.md", model_card(job, record, folder.lines(METRICS)).encode())

    saving.publish(folder.model, write, weights)


def finish(loop: Loop, checkpointer: Checkpointer, best: BestModel | None, record: dict[str, Any], last: int) -> None:
    job = checkpointer.job
    folder = checkpointer.folder
    model_step = best.step if best and best.step is not None else last
    record = record | {"last_step": last, "model_step": model_step}
    _publish_model(job, loop, folder, record, best)
    if job.settings.save_last:
        try:
            checkpointer.save(last)
        except UserError as failure:
            console.print(f"{failure} The model is saved, but without this checkpoint the run cannot train further.")
    if best:
        distributed.on_rank_zero(best.prune)
        untrained = "" if model_step else " No evaluation beat the start, so this is the model before training."
        console.print(f"The saved model is that of step {model_step}, which has {best.criterion}.{untrained}")
    loop.feed.finish()
    title = f"{job.method.name} on {Path(job.settings.model).name}"
    distributed.on_rank_zero(lambda: curves.plot(folder.lines(METRICS), title, folder.path / "curves.png"))
    record |= {"finished": True, "peak_bytes": distributed.all_gather(distributed.peak_bytes())}
    distributed.on_rank_zero(lambda: folder.describe(record))
    console.print(f"The model, metrics.jsonl, run.json and curves.png are in {folder.path}")
