"""The weights of the best evaluated step, in RUN/checkpoints/best-N.

The best step is always read from metrics.jsonl, so it cannot disagree with the log. A resumed run drops the lines after
its checkpoint, which can make an earlier step the best again. So each kept checkpoint also keeps the best model so far.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from frictive import distributed
from frictive.console import console
from frictive.errors import UserError
from frictive.options import nearest
from frictive.trainer.criterion import Criterion
from frictive.trainer.storage import checkpoints
from frictive.trainer.storage.folder import OR_RESTART, Folder


@dataclass(frozen=True)
class BestModel:
    criterion: Criterion
    folder: Folder
    evaluations: list[dict[str, Any]]  # the evaluations' lines of metrics so far, the same on every rank

    @property
    def step(self) -> int | None:
        return self._best_of(self.evaluations)

    @property
    def evaluations_since(self) -> int:
        best = self.step
        return sum(line["step"] > best for line in self.evaluations) if best is not None else 0

    def path(self, step: int | None) -> Path:
        return self.folder.checkpoints / f"best-{step}"

    def check(self) -> None:
        if self.step is not None and not distributed.on_rank_zero(self.path(self.step).is_dir):
            raise UserError(f"{self.path(self.step)}, the best step so far, is missing. Put it back. {OR_RESTART}")

    def offer(self, line: dict[str, Any], save_model: Callable[[Path], None]) -> None:
        """Saves the model if this evaluation is the best. Call it before the line is logged."""
        metric = self.criterion.metric
        if metric not in line:
            names = [name.removeprefix("eval_") for name in line if name != "step"]
            if not self.evaluations:
                advice = nearest(metric.removeprefix("eval_"), names)
                raise UserError(f"--keep-best: the evaluation has no {metric}.{advice} It has {', '.join(names)}.")
            console.print(f"This evaluation has no {metric}, so it counts as no gain.")
        if self._best_of([*self.evaluations, line]) == line["step"]:
            save_model(self.path(line["step"]))

    def prune(self) -> None:
        """Deletes the saved models that no checkpoint needs any more. Only the first rank calls it."""
        starts = checkpoints.steps(self.folder.checkpoints)
        best_then = [self._best_of([line for line in self.evaluations if line["step"] <= start]) for start in starts]
        for path in set(self.folder.checkpoints.glob("best-*")) - set(map(self.path, [self.step, *best_then])):
            shutil.rmtree(path, ignore_errors=True)

    def _best_of(self, evaluations: list[dict[str, Any]]) -> int | None:
        best = self.criterion.best(evaluations)
        return best["step"] if best else None
