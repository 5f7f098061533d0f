"""Training a finished run further, when the same command asks for more steps, epochs or patience."""

from functools import partial
from typing import Any

from frictive import distributed
from frictive.console import console
from frictive.errors import UserError
from frictive.models import saving
from frictive.plurals import counted
from frictive.trainer.job import Job
from frictive.trainer.storage import checkpoints
from frictive.trainer.storage.best import BestModel
from frictive.trainer.storage.folder import ADVICE, METRICS, Folder, changes
from frictive.trainer.storage.links import link_folder


def reopened(job: Job, folder: Folder, record: dict[str, Any]) -> dict[str, Any]:
    """If the job is longer than the finished run, keeps a copy of its model and marks its record as unfinished."""
    if not (changed := changes(record["identity"], job.identity)):
        return record
    last = _last_step(job, folder, "; ".join(changed.values()))
    kept = folder.path / f"model-of-{last}-steps"
    saving.publish(kept, partial(link_folder, folder.model))
    console.print(f"This run finished at step {last}, and now goes on to {len(job.steps)}. Its model stays in {kept}")
    return record | {"finished": False, "earlier_ends": [*record.get("earlier_ends", []), last]}


def _last_step(job: Job, folder: Folder, changed: str) -> int:
    """The step at which the run finished. Raises if the run cannot go on from there as the job asks."""
    last = distributed.on_rank_zero(lambda: max((line["step"] for line in folder.lines(METRICS)), default=0))
    if len(job.steps) <= last:
        done = counted(last, "step")
        raise UserError(f"{folder.path} holds another run ({changed}), which has done {done}. {ADVICE}")
    if not checkpoints.verified(checkpoints.path_of(folder.checkpoints, last)):
        raise UserError(
            f"{folder.path} holds another run ({changed}). It has no checkpoint of its last step to go on from, "
            f"which --save-last would have saved. To start a new optimiser from its weights, pass "
            f"--model {folder.model} and another --output-dir."
        )
    if job.criterion and job.settings.patience:
        waited = BestModel(job.criterion, folder, distributed.on_rank_zero(folder.evaluations)).evaluations_since
        if waited >= job.settings.patience:
            raise UserError(
                f"{folder.path} ended after {counted(waited, 'evaluation')} without a gain. To go on, raise --patience."
            )
    return last
