"""TensorBoard and Weights & Biases, on request. Only the first rank reports."""

import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from frictive import distributed
from frictive.errors import UserError


def check(names: Collection[str]) -> None:
    for name in names:
        if not importlib.util.find_spec(name):
            raise UserError(f"--report-to {name} needs its package: pip install {name}")


@contextmanager
def reporting(names: Collection[str], folder: Path, settings: dict[str, Any], done: int) -> Iterator[Callable]:
    """Gives `report(step, metrics)`. What an earlier start logged after step `done` is about to be logged again."""
    reporters: list[Callable[[int, dict[str, float]], None]] = []
    with ExitStack() as stack:
        if "tensorboard" in names and distributed.rank() == 0:
            from torch.utils.tensorboard import SummaryWriter

            writer = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=done + 1))

            def write(step: int, metrics: dict[str, float]) -> None:
                for name, value in metrics.items():
                    writer.add_scalar(name, value, step)

            reporters.append(write)
        if "wandb" in names and distributed.rank() == 0:
            import wandb

            try:
                with patch.object(sys, "argv", sys.argv[:1]):  # it would store the command line, and any secret in it
                    # Its service outlives a run, and would look for a relative path in the first run's directory.
                    run = wandb.init(dir=folder.resolve(), name=folder.name, group=folder.name, config=settings)
                stack.enter_context(run)
            except wandb.Error as error:
                raise UserError(f"--report-to wandb: {error}") from None
            reporters.append(lambda step, metrics: run.log(metrics, step=step))
        yield lambda step, metrics: [report(step, metrics) for report in reporters]
