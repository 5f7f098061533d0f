"""Converts TRL's names for models, data and rewards to the forms that `--model`, `--data` and `--reward` take."""

import glob
import sys
from collections.abc import Sequence
from pathlib import Path

from frictive.cli.trl.trainers import MixturePart
from frictive.data.reading.sources import read_rows
from frictive.errors import UserError
from frictive.options import with_home

FILE_READERS = ("json", "csv", "parquet", "arrow", "text")  # the `path` that goes with local `data_files`
BUILT_IN_REWARDS = {"accuracy_reward": "answer", "reasoning_accuracy_reward": "answer", "think_format_reward": "format"}


def model(name: str | None) -> str | None:
    """TRL saves a model in `output_dir` itself, so the file of a later stage names a run's folder."""
    if name and Path(with_home(name), "run.json").exists():
        return str(Path(name, "model"))
    return name


def source(name: str, config: str | None, split: str) -> str:
    if split == "train" and not config:  # a file takes no split
        return name
    return ":".join(filter(None, [name, config, split]))


def part_sources(part: MixturePart) -> list[str]:
    if part.path in FILE_READERS and (part.data_files or part.data_dir):
        patterns = part.data_files or ""
        if isinstance(patterns, dict):
            patterns = patterns.get(part.split, [])
        elif part.split != "train":
            patterns = []
        if patterns == []:
            raise UserError(f"datasets: the data_files of {part.path} have no split {part.split!r}.")
        paths = [with_home(str(Path(part.data_dir or "", pattern))) for pattern in as_list(patterns) or [""]]
        return [file for path in paths for file in sorted(glob.glob(path, recursive=True)) or [path]]  # noqa: PTH207
    if part.data_files or part.data_dir:
        raise UserError(f"datasets: {part.path} cannot have data_files or data_dir. Name the files with --data.")
    return [source(part.path, part.name, part.split)]


def mixture(parts: Sequence[MixturePart]) -> list[str]:
    """A `fraction` is a share of the largest mixture that repeats no row. Its weight depends on the parts' sizes."""
    sources = [part_sources(part) for part in parts]
    fractions = [part.fraction for part in parts if part.fraction is not None]
    if not fractions:
        return [name for names in sources for name in names]
    if len(fractions) < len(parts) or not any(fractions):
        raise UserError("datasets: give a fraction to every entry or to none, and at least one above 0.")
    drawn = [(names, fraction) for names, fraction in zip(sources, fractions, strict=True) if fraction]
    weights = [fraction / sum(1 for _ in read_rows(tuple(names), ())) for names, fraction in drawn]
    return [
        f"{name}={weight / max(weights):.6g}"
        for (names, _), weight in zip(drawn, weights, strict=True)
        for name in names
    ]


def reward(name: str) -> str:
    """From one of TRL's own rewards, or from MODULE.FUNCTION."""
    if built_in := BUILT_IN_REWARDS.get(name.removeprefix("trl.rewards.")):
        return built_in
    module, _, function = name.rpartition(".")
    if not module or module.startswith("trl."):
        raise UserError(
            f"reward_funcs takes {', '.join(BUILT_IN_REWARDS)} or MODULE.FUNCTION, not {name!r:.60}. "
            "To use another of TRL's rewards, import it in a module of your own."
        )
    for folder in ("", *sys.path):
        stem = Path(folder, *module.split("."))
        for file in filter(Path.is_file, (Path(f"{stem}.py"), stem / "__init__.py")):
            return f"{file}:{function}"
    raise UserError(f"reward_funcs: there is no module {module!r:.60}, in this folder or installed.")


def as_list(value: str | Sequence[str] | None) -> list[str]:
    if not value:
        return []
    return [value] if isinstance(value, str) else list(value)
