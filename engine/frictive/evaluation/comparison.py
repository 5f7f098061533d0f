"""Runs side by side: the settings in which they differ, and their results."""

from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonpath
from pathlib import Path
from typing import Any

from frictive.errors import UserError
from frictive.options import nearest
from frictive.trainer.storage.folder import METRICS, Folder, is_evaluation

USUAL_METRICS = ("loss", "reward", "accuracy", "margin")
SETTINGS_IN_LEGEND = 3
# Settings that change no weight.
IGNORED = {
    *("output_dir", "cache_dir", "report_to", "save_every", "save_last", "keep_checkpoints", "time_limit"),
    *("eval_every", "eval_on_start", "eval_samples", "eval_sample_tokens"),
}
BY_CONTENT = ("model", "data", "eval_data")  # the identity has a hash of each


@dataclass(frozen=True)
class StoredRun:
    name: str
    record: dict[str, Any]
    lines: list[dict[str, Any]]

    @property
    def step(self) -> int:
        """The step of the saved model, or the latest step of an unfinished run."""
        return self.record.get("model_step", self.lines[-1]["step"] if self.lines else 0)

    @property
    def results(self) -> dict[str, float]:
        """The metrics of that step, and of the latest evaluation up to it."""
        latest = {is_evaluation(line): line for line in self.lines if line["step"] <= self.step}
        return latest.get(False, {}) | latest.get(True, {})

    @property
    def settings(self) -> dict[str, Any]:
        return {"method": self.record["method"]} | self.record["settings"]


def read_runs(paths: Sequence[Path]) -> list[StoredRun]:
    """Reads the runs without changing their folders. Each is named by the part of its path that is not shared."""
    folders = {path.resolve(): path for path in paths}
    shared = commonpath([folder.parent for folder in folders])
    return [_read(given, str(folder.relative_to(shared))) for folder, given in folders.items()]


def differences(runs: Sequence[StoredRun]) -> dict[str, list[Any]]:
    """For each setting that differs, every run's value. It is None for a run whose method or release lacks it."""
    differing = {}
    for name in dict.fromkeys(name for run in runs for name in run.settings if name not in IGNORED):
        values = [run.settings.get(name) for run in runs]
        decisive = [run.record["identity"].get(name) for run in runs]
        if _differ([run.settings[name] for run in runs if name in run.settings]):
            differing[name] = values
        elif name in BY_CONTENT and any(values) and _differ(decisive):  # one name, for what has changed in between
            differing[name] = [
                f"{shown(value)} ({digest!s:.6})" for value, digest in zip(values, decisive, strict=True)
            ]
        elif _differ(values) and _differ(decisive):  # an identity leaves out a newer setting that is at its default
            differing[name] = values
    return differing


def compared_metrics(runs: Sequence[StoredRun], asked: Sequence[str]) -> list[str]:
    """The names of the metrics to show, without `eval_`. By default, the usual ones that any run has logged."""
    known = {name.removeprefix("eval_") for run in runs for line in run.lines for name in line}
    names = [name.removeprefix("eval_") for name in asked]
    if unknown := [name for name in names if name not in known]:
        raise UserError(f"No run has the metric {unknown[0]}.{nearest(unknown[0], known)}")
    return list(dict.fromkeys(names)) or [name for name in USUAL_METRICS if name in known]


def table(runs: Sequence[StoredRun], metrics: Sequence[str]) -> str:
    columns = {
        "run": [run.name for run in runs],
        **{name: list(map(shown, values)) for name, values in differences(runs).items()},
    }
    results = {"step": [f"{run.step}{'' if run.record.get('finished') else ' (unfinished)'}" for run in runs]}
    latest = [run.results for run in runs]
    for name in (prefix + metric for prefix in ("", "eval_") for metric in metrics):
        if any(name in values for values in latest):
            header = name if name.startswith("eval_") else f"train_{name}"  # `loss` and `reward` are settings too
            results[header] = [f"{values[name]:.4g}" if name in values else "-" for values in latest]
    cells = [[name, *values] for name, values in (*columns.items(), *results.items())]
    padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded, strict=True))


def labelled(runs: Sequence[StoredRun]) -> dict[str, list[dict[str, Any]]]:
    """Each run's logged metrics, by its label in a plot: its name and the first few settings that differ."""
    settings = list(differences(runs).items())[:SETTINGS_IN_LEGEND]
    return {
        "  ".join([run.name, *(f"{name}={shown(values[index]):.24}" for name, values in settings)]): run.lines
        for index, run in enumerate(runs)
    }


def share_held_out_rows(runs: Sequence[StoredRun]) -> bool:
    """Whether all runs that have an evaluation used the same rows for it."""
    identities = [run.record["identity"] for run in runs if run.record["identity"].get("eval_data")]
    splits = [[identity["held_out"], identity["seed"]] if "held_out" in identity else None for identity in identities]
    return not _differ(splits) and not _differ([identity["eval_data"] for identity in identities])


def shown(value: Any) -> str:
    """A setting's value on one line, with control characters escaped."""
    text = " ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text) or "-"


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def _read(path: Path, name: str) -> StoredRun:
    folder = Folder(path)
    try:
        record = folder.record()
        if not {"method", "settings", "identity"} <= record.keys():
            raise ValueError("run.json is another program's")
        return StoredRun(shown(name), record, folder.lines(METRICS))
    except (FileNotFoundError, NotADirectoryError):
        raise UserError(f"{path} is not a run's folder: it has no run.json.") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} cannot be read as a run: {error}.") from None
