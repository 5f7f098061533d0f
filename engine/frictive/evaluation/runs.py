"""The training runs that a local model came from."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunRecord:
    method: str
    settings: dict[str, Any]
    data_digest: str
    working_directory: Path  # where the paths in its settings start

    @property
    def start(self) -> str:
        """The model that it started from."""
        name = self.settings["model"]
        return name if Path(name).exists() or not (there := self.working_directory / name).exists() else str(there)


def runs_behind(model: str | None) -> Iterator[RunRecord]:
    """Yields the run that saved this model or checkpoint, then the run whose model it started from, and so on."""
    seen = set()
    while model and Path(model).is_dir():
        folder = Path(model).resolve().parent
        folder = folder.parent if folder.parent.name == "checkpoints" and folder.name.startswith("step-") else folder
        folder = folder.parent if folder.name == "checkpoints" else folder
        if folder in seen or not (run := _read(folder / "run.json")):
            return
        seen.add(folder)
        yield run
        model = run.start


def _read(path: Path) -> RunRecord | None:
    try:
        record = json.loads(path.read_text())
        directory = Path(record.get("working_directory", ""))
        digest = record["identity"]["data"]
        return RunRecord(record["method"], record["settings"], digest, directory if directory.is_dir() else Path())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # none, or another program's
        return None
