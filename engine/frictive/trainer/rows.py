"""Reads a run's rows, and finds out from them whether the model is to decide when to speak."""

import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from frictive import distributed
from frictive.config import Inputs
from frictive.data import friction, recent
from frictive.data.dataset import Dataset
from frictive.data.deciding_encoder import DecidingEncoder
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.data.mixture import source_names, unweighted
from frictive.data.packing import packed
from frictive.data.reading.sources import read_stored_rows, restored
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.methods import Method
from frictive.methods.deciding import Deciding
from frictive.options import Sources, sources_label


@dataclass(frozen=True)
class Reader:
    method: Method
    encoder: Encoder
    inputs: Inputs

    def training_data(self, sources: Sources, weight: float, *, decides: bool) -> tuple[Dataset, Deciding | None]:
        """`weight` is the decision's, and `decides` says whether the starting model's replies begin with one.

        Without silent rows the decision has no weight, since it could only be pushed towards speaking.
        """
        if not self.method.learns_decision:
            return self.dataset(sources, "train"), None
        with suppress(_SilentRowFound):  # so data with none is read only once
            deciding = self._deciding(sources, 0.0) if decides else None
            return self._encoded(lambda: _until_silent(self.rows(sources, "train")), sources, deciding), deciding
        deciding = self._deciding(sources, weight)
        return self.dataset(sources, "train", deciding), deciding

    def dataset(self, sources: Sources, split: str, deciding: Deciding | None = None) -> Dataset:
        return self._encoded(partial(self.rows, sources, split), sources, deciding)

    def rows(self, sources: Sources, split: str) -> Iterator[Row]:
        return read_stored_rows(unweighted(sources), self.method.known_columns, self.inputs.renames, split)

    def _deciding(self, sources: Sources, weight: float) -> Deciding:
        reason = "every row is silent"
        for row in map(restored, self.rows(sources, "train")):
            try:
                if not friction.is_silent(row):
                    return Deciding(self.method, weight, self.method.encode(row, DecidingEncoder(self.encoder)))
            except UnusableRow as unusable:
                reason = f"{unusable} (as at {row.where})"
        raise UserError(f"{sources_label(sources)} has no reply to learn from: {reason}.")

    def _encoded(self, read: Callable[[], Iterator[Row]], sources: Sources, deciding: Deciding | None) -> Dataset:
        def encode(stored: Row) -> Example:
            row = restored(stored)
            example = (deciding or self.method).encode(row, self.encoder)
            return replace(example, agent_brief=friction.system_prompt(row, is_agents=bool(deciding)))

        workers = min(16, len(os.sched_getaffinity(0)) // distributed.local_world_size()) or 1
        prepare = partial(Dataset, encode=encode, workers=workers, source_names=source_names(sources))
        try:
            if encoding := self._encoding(sources, deciding):
                return recent.dataset(encoding, read, prepare)
            return prepare(read())
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise UserError(
                f"The rows' tokens do not fit in the temporary folder {tempfile.gettempdir()} ({error.strerror}). "
                "Free some space there, or set TMPDIR to another folder."
            ) from None

    def _encoding(self, sources: Sources, deciding: Deciding | None) -> str | None:
        """All that decides what a row becomes, or None where a user's method, tools or environment could."""
        kind = type(self.method)
        if not kind.__module__.startswith("frictive.") or self.method.sampled_per_row.completions:
            return None
        options = {name: value for name, value in vars(self.method).items() if name != "beta"}  # only losses read it
        silent_shape = deciding and packed(deciding.model_example)
        return repr((kind, options, self.encoder.identity, silent_shape, source_names(sources)))


class _SilentRowFound(Exception):
    pass


def _until_silent(rows: Iterator[Row]) -> Iterator[Row]:
    for row in rows:
        if friction.is_silent(row):
            raise _SilentRowFound
        yield row
