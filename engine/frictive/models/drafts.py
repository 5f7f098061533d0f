"""Folders that appear complete or not at all. Each is written under a hidden name, and renamed once it is on disk."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError

from frictive import distributed
from frictive.errors import UserError

T = TypeVar("T")
PATTERN = ".*.draft"


@dataclass(frozen=True)
class Draft:
    """Every rank must make the same calls on one. If writing fails on any rank, all of them raise the error."""

    target: Path

    @property
    def path(self) -> Path:
        return self.target.with_name(PATTERN.replace("*", self.target.name))

    def on_every_rank(self, write: Callable[[Path], T]) -> list[T]:
        return distributed.on_every_rank(lambda: self._attempt(write))

    def on_rank_zero(self, write: Callable[[Path], object], *collectives: Iterator) -> None:
        """Every rank runs the `collectives` to their ends, also when writing fails, so that none is left waiting."""
        failure = None
        if distributed.rank() == 0:
            try:
                self._attempt(write)
            except UserError as error:
                failure = error
        for _ in chain(*collectives):
            pass
        distributed.on_rank_zero(lambda: failure)  # which raises a UserError on every rank

    def _attempt(self, write: Callable[[Path], T]) -> T:
        try:
            return write(self.path)
        except (OSError, SafetensorError) as error:
            reason = getattr(error, "strerror", None) or error
            raise UserError(f"Cannot write {self.target}: {reason}. What was saved before is intact.") from None


@contextmanager
def drafting(target: Path) -> Iterator[Draft]:
    """An empty folder that replaces `target` when the block ends, or is deleted if it could not be written."""

    def create(path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)

    def commit(path: Path) -> None:
        for written in [*path.rglob("*"), path]:
            sync(written)
        shutil.rmtree(target, ignore_errors=True)
        path.replace(target)
        sync(target.parent)

    draft = Draft(target)
    try:
        draft.on_rank_zero(create)
        yield draft
        draft.on_rank_zero(commit)
    except UserError:
        if distributed.rank() == 0:
            shutil.rmtree(draft.path, ignore_errors=True)
        raise


def sync(path: Path) -> None:
    """Waits until a file or a folder is on disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
