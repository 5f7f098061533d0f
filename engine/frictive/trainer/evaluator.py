"""Schedules evaluations, logs their metrics and samples, and tracks the best model and early stopping."""

import math

from frictive import distributed
from frictive.console import console
from frictive.plurals import counted
from frictive.trainer.checkpointer import Checkpointer
from frictive.trainer.logbook import Logbook, brief
from frictive.trainer.loop import Loop
from frictive.trainer.storage import digests, resuming
from frictive.trainer.storage.best import BestModel

EVALUATIONS_FOR_BEST = 10  # in a run with --keep-best and no --eval-every


class Evaluator:
    """Every rank makes the same calls. The folder must hold the logs of only the steps that are done."""

    def __init__(self, loop: Loop, checkpointer: Checkpointer, logbook: Logbook) -> None:
        job = checkpointer.job
        folder = checkpointer.folder
        self._job = job
        self._loop = loop
        self._folder = folder
        self._save_model = checkpointer.save_model
        self._logbook = logbook
        self._interval = job.steps_in(job.settings.eval_every)
        self._lines = distributed.on_rank_zero(folder.evaluations)
        self.best = BestModel(job.criterion, folder, self._lines) if job.criterion else None
        if self.best:
            self.best.check()
            self._interval = self._interval or math.ceil(len(job.steps) / EVALUATIONS_FOR_BEST)
            console.print(f"Keeping the step with {job.criterion}, evaluated every {counted(self._interval, 'step')}.")

    @property
    def is_out_of_patience(self) -> bool:
        return bool(self.best and self.best.evaluations_since >= (self._job.settings.patience or math.inf))

    def evaluate_if_due(self, step: int) -> None:
        if not (self._job.eval_data and self._is_due(step)):
            return
        with resuming.blaming(self._folder, digests.METHOD):
            evaluation = self._loop.evaluate(self._job.eval_data)
        line = {"step": step} | evaluation.line
        if self.best:
            self.best.offer(line, self._save_model)
        self._lines.append(line)
        self._logbook.metrics(step, evaluation.line)
        self._logbook.samples(step, evaluation.samples)
        if self.best:
            distributed.on_rank_zero(self.best.prune)
        when = f"after step {step}" if step else "before training"
        mark = "  (the best so far)" if step and self.best and self.best.step == step else ""
        console.print(f"held out, {when}: {brief(evaluation.metrics)}{mark}")
        for source, metrics in evaluation.by_source.items():
            console.print(f"  {source}: {brief(metrics)}")

    def _is_due(self, step: int) -> bool:
        if self._lines and self._lines[-1]["step"] == step:  # before the run was stopped
            return False
        if not step:
            return self._job.settings.eval_on_start
        return step == len(self._job.steps) or bool(self._interval and step % self._interval == 0)
