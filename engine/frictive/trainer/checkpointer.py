"""When a run saves a checkpoint, and how it saves its model."""

import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from frictive import distributed
from frictive.console import console
from frictive.errors import UserError
from frictive.models import saving
from frictive.parallel.engine import Engine
from frictive.trainer.job import Job
from frictive.trainer.storage import checkpoints
from frictive.trainer.storage.folder import Folder

SAVE_INTERVAL = 1800.0  # seconds


@dataclass
class Checkpointer:
    job: Job
    engine: Engine
    folder: Folder
    saved_step: int
    _saved_at: float = field(default_factory=time.monotonic)
    _is_due: bool = False

    def save_if_due(self, step: int, *, resumable: bool) -> None:
        """A checkpoint that is due between two updates on one rollout waits until the last of them."""
        every = self.job.steps_in(self.job.settings.save_every)
        is_overdue = step < len(self.job.steps) and time.monotonic() - self._saved_at > SAVE_INTERVAL
        self._is_due |= any(distributed.all_gather(is_overdue)) or bool(every and step % every == 0)
        if self._is_due and resumable:
            self.save(step)

    def save_last(self, step: int) -> None:
        """Saves the final checkpoint. Without LoRA it is seven times the model's size, so short runs skip it."""
        settings = self.job.settings
        is_usual = settings.lora_r > 0 or self.saved_step > 0
        if is_usual if settings.save_last is None else settings.save_last:
            try:
                self.save(step)
            except UserError as failure:
                console.print(f"{failure} The run has finished, but without this checkpoint it cannot train further.")

    def save(self, step: int) -> None:
        if step == self.saved_step:
            return
        keep = self.job.settings.keep_checkpoints
        checkpoints.save(self.folder.checkpoints, step, self.engine, self.job.encoder.tokenizer, keep)
        self.saved_step = step
        self._saved_at = time.monotonic()
        self._is_due = False

    def save_model(self, path: Path) -> None:
        """The weights as they are now, without the optimiser."""
        weights = self.engine.weights()
        write = partial(saving.write_model, self.engine.model, weights, self.job.encoder.tokenizer)
        saving.publish(path, write, weights)
