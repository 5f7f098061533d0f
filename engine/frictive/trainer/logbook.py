"""Where a run's metrics and samples go: to its folder, the trackers and the callbacks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from frictive import distributed
from frictive.trainer.callbacks import Callbacks
from frictive.trainer.loop import Metrics
from frictive.trainer.storage.folder import METRICS, SAMPLES, Folder
from frictive.trainer.storage.trackers import Tracker

SHOWN = ("loss", "accuracy", "margin", "reward")


@dataclass(frozen=True)
class Logbook:
    folder: Folder
    trackers: Sequence[Tracker]
    callbacks: Callbacks

    def metrics(self, step: int, metrics: Metrics) -> None:
        for tracker in self.trackers:
            tracker.metrics(step, metrics)
        distributed.on_rank_zero(partial(self.folder.log, METRICS, step, [metrics]))
        self.callbacks.call({"step": step} | metrics)

    def samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        for tracker in self.trackers if samples else ():
            tracker.samples(step, samples)
        distributed.on_rank_zero(partial(self.folder.log, SAMPLES, step, samples))


def brief(metrics: Metrics) -> str:
    """For the terminal."""
    return "  ".join(f"{name} {metrics[name]:.3f}" for name in SHOWN if name in metrics)
