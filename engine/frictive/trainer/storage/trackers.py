"""TensorBoard and Weights & Biases, on request. Only the first rank reports."""

import importlib.util
import sys
import textwrap
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

from frictive import distributed
from frictive.errors import UserError

SAMPLE_COLUMNS = ("prompt", "completion")


class Tracker(Protocol):
    def metrics(self, step: int, metrics: dict[str, float]) -> None: ...

    def samples(self, step: int, samples: list[dict[str, Any]]) -> None: ...


def check(names: Collection[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise UserError(f"--report-to {name} needs its package: pip install {name}")


@contextmanager
def reporting(names: Collection[str], folder: Path, settings: dict[str, Any], done: int) -> Iterator[list[Tracker]]:
    """Opens the named trackers, for a run that goes on after step `done`. Later steps are about to be logged again."""
    trackers: list[Tracker] = []
    with ExitStack() as stack:
        if "tensorboard" in names and distributed.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            writer = SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1 if done else 0)
            trackers.append(_TensorBoard(stack.enter_context(writer)))
        if "wandb" in names and distributed.rank() == 0:
            import wandb

            try:
                with patch.object(sys, "argv", sys.argv[:1]):  # it would store the command line, and any secret in it
                    # Its service outlives a run, and would look for a relative path in the first run's directory.
                    run = wandb.init(dir=folder.resolve(), name=folder.name, group=folder.name, config=settings)
                stack.enter_context(run)
            except wandb.Error as error:
                raise UserError(f"--report-to wandb: {error}") from None
            trackers.append(_WeightsAndBiases(run))
        yield trackers


@dataclass(frozen=True)
class _TensorBoard:
    writer: Any

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)

    def samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """TensorBoard renders Markdown, so the text is indented as code."""
        for number, sample in enumerate(samples, 1):
            parts = [f"{name}\n\n{textwrap.indent(str(sample[name]), '    ')}" for name in SAMPLE_COLUMNS]
            self.writer.add_text(f"samples/{number}", "\n\n".join(parts), step)


@dataclass(frozen=True)
class _WeightsAndBiases:
    run: Any

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.run.log(metrics, step=step)

    def samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        from wandb import Table

        rows = [[step, *(str(sample[name]) for name in SAMPLE_COLUMNS)] for sample in samples]
        self.run.log({"samples": Table(["step", *SAMPLE_COLUMNS], rows)}, step=step)
