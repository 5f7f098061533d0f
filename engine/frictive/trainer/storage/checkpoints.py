"""Saving, checking and restoring checkpoints. Any number of ranks and any ZeRO stage can resume from one.

    RUN/checkpoints/step-N/checkpoint.json            format, step, counters, and the hash of every other file
                           model/                     the same as a finished run's
                           state-RANK-N.safetensors   a rank's shards of NAME/master, NAME/exp_avg and NAME/exp_avg_sq

Every rank must call `save`, `latest`, `verified` and `restore`, since they share out the reading and writing.
"""

import hashlib
import json
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from frictive import distributed
from frictive.console import console
from frictive.errors import UserError
from frictive.models import drafts, saving
from frictive.parallel.engine import Engine
from frictive.trainer.storage import state_files
from frictive.trainer.storage.relay import Relay

FORMAT = 2
MANIFEST = "checkpoint.json"
DISCARDED = ".step-*.old"


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    step: int
    counters: dict[str, Any]
    hashes: dict[str, str]  # of its files

    @property
    def state(self) -> state_files.StoredState:
        files = [self.path / name for name in self.hashes if name.startswith("state") and name.endswith(".safetensors")]
        return state_files.StoredState(files)

    def restore(self, engine: Engine) -> None:
        relay = Relay.to(self.path)

        def load_own_shards() -> None:
            with relay.calling(self.state.read) as read:
                engine.load_state(read)

        distributed.on_every_rank(load_own_shards)
        engine.resume(self.counters)


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step}"


def save(folder: Path, step: int, engine: Engine, tokenizer: Any, keep: int) -> None:
    """Saves a checkpoint, and then deletes all but the latest `keep`."""
    with drafts.drafting(path_of(folder, step)) as draft:
        hashes_by_rank = draft.on_every_rank(partial(_write_state, engine, Relay.to(draft.path)))
        hashes = {name: digest for hashes in hashes_by_rank for name, digest in hashes.items()}
        weights = engine.weights()

        def write_model_and_manifest(path: Path) -> None:
            saving.write_model(engine.model, weights, tokenizer, path / "model")
            for file in sorted(filter(Path.is_file, (path / "model").rglob("*"))):
                hashes[str(file.relative_to(path))] = _hash_of_file(file)
            manifest = {"format": FORMAT, "step": step, "counters": engine.counters(), "files": hashes}
            (path / MANIFEST).write_text(json.dumps(manifest | {"hash": _hash_of(manifest)}, indent=1))

        draft.on_rank_zero(write_model_and_manifest, weights)
    distributed.on_rank_zero(partial(_prune, folder, keep))


def latest(folder: Path) -> Checkpoint | None:
    """The newest that is intact. A damaged one is set aside, not deleted."""
    for path in distributed.on_rank_zero(partial(_newest_first, folder)):
        if checkpoint := verified(path):
            return checkpoint
        distributed.on_rank_zero(partial(_set_aside, path))
    return None


def verified(path: Path) -> Checkpoint | None:
    """The checkpoint, or None if it is missing or damaged."""
    checkpoint = distributed.on_rank_zero(partial(read_manifest, path))
    if checkpoint is None:
        return None
    hashes = checkpoint.hashes
    own_names = Relay.to(path).own_share(list(hashes))

    def are_intact() -> bool:
        return all((path / name).is_file() and _hash_of_file(path / name) == hashes[name] for name in own_names)

    return checkpoint if all(distributed.on_every_rank(are_intact)) else None


def read_manifest(path: Path) -> Checkpoint | None:
    """Like `verified`, but it checks no file besides the manifest."""
    try:
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > FORMAT:
            raise UserError(f"{path} has format {manifest['format']}, from a newer Frictive. Upgrade to open it.")
        is_intact = manifest.pop("hash") == _hash_of(manifest)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    return Checkpoint(path, manifest["step"], manifest["counters"], manifest["files"]) if is_intact else None


def remove_leftovers(folder: Path) -> None:
    """Deletes the folders that a killed run was still writing or deleting."""
    for leftover in [*folder.glob(drafts.PATTERN), *folder.glob(DISCARDED)]:
        shutil.rmtree(leftover, ignore_errors=True)


def steps(folder: Path) -> dict[int, Path]:
    return {int(path.name[5:]): path for path in folder.glob("step-*") if path.name[5:].isdecimal()}


def _write_state(engine: Engine, relay: Relay, folder: Path) -> dict[str, str]:
    """Writes this rank's shards, and returns the hash of each file."""

    def write_file(name: str, content: bytes) -> None:
        (folder / name).write_bytes(content)
        drafts.sync(folder / name)

    hashes: dict[str, str] = {}
    with relay.calling(write_file) as write:
        for content in state_files.serialize(engine.state()):
            name = f"state-{distributed.rank()}-{len(hashes)}.safetensors"
            write(name, content)
            hashes[name] = xxhash.xxh3_128_hexdigest(content)
    return hashes


def _prune(folder: Path, keep: int) -> None:
    for old in _newest_first(folder)[keep:]:
        old.replace(old.with_name(f".{old.name}.old"))  # so that a half-deleted one is not taken for damaged
    remove_leftovers(folder)


def _set_aside(path: Path) -> None:
    aside = path.with_name(f"damaged-{path.name}")
    shutil.rmtree(aside, ignore_errors=True)
    path.replace(aside)
    fallback = next(iter(_newest_first(path.parent)), "the start")
    console.print(f"The checkpoint {path} is damaged, and is now {aside.name}. Falling back to {fallback}.")


def _newest_first(folder: Path) -> list[Path]:
    return [path for _, path in sorted(steps(folder).items(), reverse=True)]


def _hash_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def _hash_of(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())
