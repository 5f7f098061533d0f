"""A run's output folder. Only the first rank uses this module; see `checkpoints` for what all ranks write."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from frictive.errors import UserError
from frictive.servers.addresses import concealed
from frictive.trainer.storage.atomic import write_atomically

FORMAT = 2
ADVICE = "Pass another --output-dir, or delete that one."
OR_RESTART = "Or start again: pass another --output-dir, or delete that one."
METRICS = "metrics.jsonl"
COMPLETIONS = "completions.jsonl"
SAMPLES = "samples.jsonl"
LOGS = (METRICS, COMPLETIONS, SAMPLES)
LENGTH = {"max_steps", "epochs", "patience"}  # may change for a finished run, which `further` then extends
SELECTION = {"keep_best", "patience", "eval_every", "eval_on_start"}  # may change until an evaluation is logged
_held: dict[Path, FileLock] = {}  # the system frees a lock when its process ends, however it ends


def default_folder(method: str, model: str, identity: dict[str, Any]) -> Path:
    digest = xxhash.xxh3_64_hexdigest(json.dumps(identity, sort_keys=True).encode())
    return Path("runs") / f"{method}-{Path(model).name}-{digest[:8]}"


def changes(recorded: dict[str, Any], identity: dict[str, Any]) -> dict[str, str]:
    """For each key in which an identity differs from a recorded one, a phrase that says how."""
    identity = concealed(identity)
    if "router_aux_loss_coef" not in recorded:  # `resuming.as_it_began` compares it with the value that was in force
        identity.pop("router_aux_loss_coef", None)
    return {
        key: f"{key} was {recorded.get(key, 'not set')}, now {identity.get(key, 'not set')}"
        for key in recorded | identity
        if recorded.get(key) != identity.get(key)
    }


def is_evaluation(line: dict[str, Any]) -> bool:
    """Whether a line of metrics.jsonl comes from an evaluation. The others come from training steps."""
    return "loss" not in line


@dataclass(frozen=True)
class Run:
    """What `frictive.train` returns, the same on every rank."""

    output_dir: Path
    model_dir: Path
    """A folder that transformers or peft loads. If a callback stopped the run, it is in the last checkpoint."""
    metrics: list[dict[str, Any]] = field(repr=False)
    """The lines of metrics.jsonl."""
    finished: bool
    """False if a callback stopped the run. The same call then resumes it."""


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def claim(self, identity: dict[str, Any]) -> dict[str, Any]:
        """Takes the folder for the run that `identity` describes. Returns its `run.json` so far, if any."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            _held[self.path] = lock = FileLock(self.path / ".lock")
            lock.acquire(blocking=False)
        except Timeout:
            raise UserError(f"Another run is using {self.path}. Wait for it, or pass another --output-dir.") from None
        except OSError as error:
            raise UserError(f"--output-dir {self.path}: {error.strerror}.") from None
        if not (self.path / "run.json").exists():
            if taken := [name for name in ("model", "checkpoints", *LOGS, "curves.png") if (self.path / name).exists()]:
                raise UserError(f"{self.path} already holds {taken[0]}, but is not a Frictive run. {ADVICE}")
            return {}
        try:
            record = self.record()
            before = dict(record["identity"])
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{self.path} holds a run.json that is not a Frictive run's. {ADVICE}") from None
        changed = changes(before, identity)
        if record.get("finished"):
            is_same_run = changed.keys() <= LENGTH
        else:  # a mistyped metric shows only at the first evaluation
            is_same_run = not changed or (changed.keys() <= SELECTION and not self.evaluations())
        if not is_same_run:
            raise UserError(f"{self.path} holds another run ({'; '.join(changed.values())}). {ADVICE}")
        return record

    def record(self) -> dict[str, Any]:
        """The content of `run.json`, converted to the current format."""
        record = json.loads((self.path / "run.json").read_text())
        if (stored := record.get("format", 1)) > FORMAT:
            raise UserError(f"{self.path} has format {stored}, from a newer Frictive. Upgrade to open it.")
        if stored == 1:  # it has no digests, and holds passwords and the values of --request as they were given
            record |= {"format": 2, "digests": {}} | _without_secrets(record)
        return record

    def release(self) -> None:
        if lock := _held.pop(self.path, None):
            lock.release()

    def describe(self, record: dict[str, Any]) -> None:
        record = {"format": FORMAT} | record | _without_secrets(record)
        self._replace("run.json", json.dumps(record, indent=2, default=str) + "\n")

    def log(self, name: str, step: int, lines: list[dict[str, Any]]) -> None:
        for line in lines:
            with (self.path / name).open("a") as file:
                file.write(json.dumps({"step": step} | line) + "\n")

    def lines(self, name: str) -> list[dict[str, Any]]:
        """The lines of a log. A last line that a kill cut short is left out."""
        path = self.path / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def evaluations(self) -> list[dict[str, Any]]:
        return list(filter(is_evaluation, self.lines(METRICS)))

    def keep_logs(self, steps: int) -> None:
        """Drops the log lines after step `steps`, which are about to be written again. With 0, it drops them all."""
        for name in LOGS:
            if (self.path / name).exists():
                lines = [line for line in self.lines(name) if steps and line["step"] <= steps]
                self._replace(name, "".join(json.dumps(line) + "\n" for line in lines))

    def _replace(self, name: str, content: str) -> None:
        write_atomically(self.path / name, content.encode())


def _without_secrets(record: dict[str, Any]) -> dict[str, Any]:
    return {name: concealed(record[name]) for name in ("settings", "identity")}
