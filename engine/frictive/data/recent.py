"""The rows that this process prepared last, so that a sweep of runs tokenises them once."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import xxhash

from frictive.data.dataset import Dataset
from frictive.data.row import Row

KEPT = 2  # a run's training rows and its evaluation rows


class _Prepared(NamedTuple):
    encoding: str
    rows: bytes  # a hash of them
    dataset: Dataset


_prepared: list[_Prepared] = []


def dataset(encoding: str, read: Callable[[], Iterator[Row]], prepare: Callable[[Iterator[Row]], Dataset]) -> Dataset:
    """`prepare(read())`, or its earlier result. `encoding` must name all that `prepare` depends on besides the rows.

    The rows are read and compared each time, because a file or a list may have changed.
    """
    if candidates := [prepared for prepared in _prepared if prepared.encoding == encoding]:
        digest = xxhash.xxh3_128()
        deque(_hashed(read(), digest), maxlen=0)
        for prepared in candidates:
            if prepared.rows == digest.digest():
                return prepared.dataset
    digest = xxhash.xxh3_128()
    result = prepare(_hashed(read(), digest))
    _prepared.append(_Prepared(encoding, digest.digest(), result))
    del _prepared[:-KEPT]
    return result


def _hashed(rows: Iterable[Row], digest: xxhash.xxh3_128) -> Iterator[Row]:
    """Unlike a run's identity, this hash covers where a row is and the order of its keys, which a template may show."""
    for row in rows:
        digest.update(ascii(row).encode())
        yield row
