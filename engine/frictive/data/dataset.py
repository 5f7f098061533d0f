"""A data source as examples, with an account of every row."""

import json
import math
import os
import pickle
import tempfile
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import xxhash

from frictive.data.example import Example, Sequence
from frictive.data.messages import text
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError


@dataclass
class Account:
    read: int = 0
    kept: int = 0
    shortened: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # where, for each reason

    def skip(self, row: Row, reason: UnusableRow) -> None:
        self.skipped[str(reason)] += 1
        self.first_skipped.setdefault(str(reason), row.where)

    def __str__(self) -> str:
        lines = [f"{self.read} rows read, {self.kept} kept, {self.shortened} of those shortened"]
        lines += [f"{n} skipped: {why} (first at {self.first_skipped[why]})" for why, n in self.skipped.items()]
        return "\n  ".join(lines)


def examples(rows: Iterable[Row], encode: Callable[[Row], dict[str, Sequence]], account: Account) -> Iterator[Example]:
    for index, row in enumerate(rows):
        account.read += 1
        try:
            example = Example(index, row.where, encode(row), _weight(row))
        except UnusableRow as reason:
            account.skip(row, reason)
            continue
        account.kept += 1
        account.shortened += any(sequence.shortened for sequence in example.sequences.values())
        yield example
    if not account.kept:
        raise UserError(f"No row can be used: {account}")


class Dataset:
    """Examples by number. They wait in a temporary file, so memory does not grow with the data."""

    def __init__(self, rows: Iterable[Row], encode: Callable[[Row], dict[str, Sequence]]) -> None:
        self.account = Account()
        self.longest = 0
        self._content = xxhash.xxh3_128()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115, as it lives as long as the dataset
        self._offsets = array("q", [0])
        for example in examples(map(self._hashed, rows), encode, self.account):
            self.longest = max(self.longest, *(len(sequence.tokens) for sequence in example.sequences.values()))
            self._offsets.append(self._offsets[-1] + self._file.write(zlib.compress(pickle.dumps(example), 1)))
        self._file.flush()

    @property
    def digest(self) -> str:
        """Names the rows' content, wherever and however they were saved."""
        return self._content.hexdigest()

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self._offsets[index], self._offsets[index + 1]
        return pickle.loads(zlib.decompress(os.pread(self._file.fileno(), end - start, start)))

    def _hashed(self, row: Row) -> Row:
        self._content.update(json.dumps(row.fields, sort_keys=True, default=str).encode())
        return row


def _weight(row: Row) -> float:
    if "weight" not in row.fields or not (written := text(row, "weight").strip()):
        return 1.0
    try:
        weight = float(written)
    except ValueError:
        weight = math.nan
    if not 0 <= weight < math.inf:
        raise UserError(f"{row.where}: 'weight' must be a number of 0 or more, such as 0.5, not {written!r}.")
    return weight
