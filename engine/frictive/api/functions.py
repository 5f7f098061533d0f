"""The Python interface: `train`, `build` and `evaluate`. The command line calls these too."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from frictive import process
from frictive.api import registry
from frictive.api.arguments import changed_fields, instantiate, split_settings
from frictive.api.keywords import TrainKeywords
from frictive.config import Settings
from frictive.console import console
from frictive.errors import UserError
from frictive.inference.access import Access
from frictive.methods import Method
from frictive.options import check_bounds
from frictive.trainer.storage.folder import Run


def train(
    method: str | Path | Method | type[Method],
    *,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
    **settings: Unpack[TrainKeywords],
) -> Run:
    """Trains a model. If the same call was stopped earlier, this resumes it.

    Args:
        method: A name such as "dpo", a `Method`, or a Python file that defines one.
        callbacks: Functions that are called on the first rank with each line of metrics. If one returns True, the
            run is saved and stops.
        **settings: The flags of `frictive train`, with underscores. `TrainKeywords` describes them.

    Returns:
        The run, with its model's folder and its metrics.

    Raises:
        UserError: For a mistake in the settings, the data or a reward.
        Stopped: After a signal such as Ctrl-C, or at `time_limit`. The run is saved first.
    """
    if not isinstance(callbacks, list | tuple) or not all(map(callable, callbacks)):
        raise UserError(f"callbacks takes a list of functions, not {callbacks!r:.60}.")
    method_class = registry.method_class(type(method) if isinstance(method, Method) else method)
    if isinstance(method, Method):
        method_settings, run_settings = split_settings(changed_fields(method) | settings, method_class, Settings)
        method = replace(method, **method_settings)
    else:
        method_settings, run_settings = split_settings(settings, method_class, Settings)
        method = instantiate(method_class, method_settings)
    check_bounds(method)
    shared = Settings(**run_settings)
    if shared.data is None and not method.makes_prompts:
        raise UserError("Pass data: a path, a Hub id, a datasets.Dataset or a list of dictionaries.")
    if shared.data is None and not shared.max_steps:
        raise UserError("Without --data the environment makes the prompts, so pass --max-steps for the run's length.")
    if "model" not in settings:
        console.print(f"No --model, so this trains {shared.model}.")

    with process.borrowed():
        from frictive.trainer.stages import train_in_stages  # it imports torch

        return train_in_stages(method, shared, run_settings.keys(), callbacks)


def build(kind: str, **settings: Any) -> Path:
    """Builds training data and returns the file's path. The settings are the flags of `frictive build KIND`."""
    return _run_task(registry.lookup(kind, registry.BUILDS, "kind of data"), settings)


def evaluate(kind: str, **settings: Any) -> dict[str, Any]:
    """Evaluates a model, and returns its `report.json`. The settings are the flags of `frictive eval KIND`."""
    return _run_task(registry.lookup(kind, registry.EVALUATIONS, "evaluation"), settings)


def _run_task(task_class: type, settings: dict[str, Any]) -> Any:
    task_settings, access_settings = split_settings(settings, task_class, Access)
    task: Any = instantiate(task_class, task_settings)
    access = Access(**access_settings)
    with process.borrowed():
        return task.run(access)
