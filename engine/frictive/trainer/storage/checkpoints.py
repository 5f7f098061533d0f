"""Checkpoints. They hold unsharded tensors, so any number of ranks and any ZeRO stage can resume from one.

    RUN/checkpoints/step-N/checkpoint.json      format, step, counters, and the hash of every other file
                           model/               as the finished run's
                           state*.safetensors   NAME/master, NAME/exp_avg and NAME/exp_avg_sq, in fp32

Only the first rank touches them, so other machines need not see the folder.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from frictive import distributed
from frictive.console import console
from frictive.errors import UserError
from frictive.models import lazy_weights, saving
from frictive.parallel.engine import Engine

FORMAT = 1
MANIFEST = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    counters: dict[str, Any]

    def restore(self, engine: Engine) -> None:
        stored = (
            lazy_weights.state_dict(sorted(self.path.glob("state*.safetensors"))) if distributed.rank() == 0 else {}
        )

        def read(name: str, shape: torch.Size) -> Tensor:
            value = torch.empty(shape, dtype=torch.float32, device=distributed.device())
            if stored:
                value.copy_(lazy_weights.read(stored[name]))
            torch.distributed.broadcast(value, 0)
            return value

        engine.restore(self.counters, read)


def save(folder: Path, step: int, engine: Engine, tokenizer: Any, keep: int) -> None:
    weights, state, counters = engine.weights(), engine.state(), engine.counters()

    def write(draft: Path) -> None:
        saving.write_model(engine.model, weights, tokenizer, draft / "model")
        saving.write_shards(state, draft, "state")
        manifest = {"format": FORMAT, "step": step, "counters": counters, "files": _hashes(draft)}
        (draft / MANIFEST).write_text(json.dumps(manifest | {"hash": _hash_of(manifest)}, indent=1))

    def prune() -> None:
        for old in _newest_first(folder)[keep:]:
            old.replace(old.with_name(f".{old.name}.old"))  # so that a half-deleted one is not taken for damaged
        for leftover in folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    saving.publish(folder / f"step-{step}", write, weights, state)
    distributed.on_rank_zero(prune)


def latest(folder: Path) -> Checkpoint | None:
    """The newest that is intact. A damaged one is set aside, not deleted."""
    for path in _newest_first(folder):
        if checkpoint := verified(path):
            return checkpoint
        aside = path.with_name(f"damaged-{path.name}")
        shutil.rmtree(aside, ignore_errors=True)
        path.replace(aside)
        fallback = next(iter(_newest_first(folder)), "the start")
        console.print(f"The checkpoint {path} is damaged, and is now {aside.name}. Falling back to {fallback}.")
    return None


def verified(path: Path) -> Checkpoint | None:
    try:
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise UserError(f"{path} has format {manifest['format']}, from a newer Frictive. Upgrade to open it.")
        is_intact = manifest.pop("hash") == _hash_of(manifest) and manifest["files"].items() <= _hashes(path).items()
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return Checkpoint(path, manifest["step"], manifest["counters"]) if is_intact else None


def steps(folder: Path) -> dict[int, Path]:
    return {int(path.name[5:]): path for path in folder.glob("step-*") if path.name[5:].isdecimal()}


def _newest_first(folder: Path) -> list[Path]:
    return [path for _, path in sorted(steps(folder).items(), reverse=True)]


def _hashes(folder: Path) -> dict[str, str]:
    hashes = {}
    for path in sorted(filter(Path.is_file, folder.rglob("*"))):
        with path.open("rb") as file:
            hashes[str(path.relative_to(folder))] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
    return hashes


def _hash_of(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
