"""Several sources in one run: their weights, their names in reports, and the rows that each epoch draws."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from frictive.data.reading.files import EXTENSION
from frictive.errors import UserError
from frictive.options import InMemory, Sources, each_source
from frictive.servers.addresses import without_login

MAX_WEIGHT = 1000  # more is likelier a number of rows than a factor


def with_weight(given: str) -> tuple[str, float]:
    """SOURCE=WEIGHT as its two parts. An `=` belongs to the source if all of it is a path, or if no number follows."""
    source, _, written = given.rpartition("=")
    if not source or os.path.exists(os.path.expanduser(given)):  # noqa: PTH110, PTH111, as pathlib's may raise
        return given, 1.0
    try:
        weight = float(written)
    except ValueError:
        return given, 1.0
    if not 0 < weight <= MAX_WEIGHT:
        raise UserError(
            f"{without_login(given)}: a weight multiplies a source's rows, and must be above 0 and at most "
            f"{MAX_WEIGHT}. If the = is part of the name, add =1."
        )
    return InMemory.named(source, given.value) if isinstance(given, InMemory) else source, weight


def unweighted(sources: Sources) -> tuple[str, ...]:
    return tuple(with_weight(source)[0] for source in each_source(sources))


def source_weights(sources: Sources) -> list[float]:
    return [with_weight(source)[1] for source in each_source(sources)]


def source_names(sources: Sources) -> list[str]:
    """A short name for each, with no more of its path than the folder that tells it from another."""
    paths = [Path(re.sub(r"\A<|( in memory)>\Z", "", source)) for source in unweighted(sources)]
    names = [EXTENSION.sub("", path.name) or "data" for path in paths]
    names = _where_repeated(names, [f"{path.parent.name}/{name}" for path, name in zip(paths, names, strict=True)])
    return _where_repeated(names, [f"{name}#{number}" for number, name in enumerate(names, 1)])


def _where_repeated(names: list[str], longer: list[str]) -> list[str]:
    return [new.lstrip("/") if names.count(name) > 1 else name for name, new in zip(names, longer, strict=True)]


@dataclass(frozen=True)
class Mixture:
    """The rows that each epoch draws. With a weight of 2.25, it draws every row twice and a quarter of them again.

    That quarter changes from epoch to epoch, so at a weight of 0.25 four epochs see every row.
    """

    rows: list[np.ndarray]  # of each source, in the order in which they take turns
    counts: list[int]  # that an epoch draws of each

    @classmethod
    def of(cls, sources: np.ndarray, weights: Sequence[float], seed: int | None) -> "Mixture":
        """`sources` has the number of each row's source. Without a `seed`, rows take turns in the files' order."""
        rows = [np.flatnonzero(sources == source) for source in range(len(weights))]
        if seed is not None:
            rows = [np.random.default_rng([seed, source, 2]).permutation(own) for source, own in enumerate(rows)]
        wanted = [len(own) * weight for own, weight in zip(rows, weights, strict=True)]
        return cls(rows, [max(1, math.floor(count + 0.5)) if count else 0 for count in wanted])

    def __len__(self) -> int:
        return sum(self.counts)

    def draw(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """The epoch's rows, source by source, and for each how often it has come before."""
        parts: list[tuple[int, np.ndarray]] = []
        for rows, count in zip(self.rows, self.counts, strict=True):
            if count:
                passes, rest = divmod(count, len(rows))
                extra = rows[(epoch * rest + np.arange(rest)) % len(rows)]
                parts += enumerate([*[np.sort(rows)] * passes, np.sort(extra)])
        repeats = [np.full(len(part), repeat, np.uint64) for repeat, part in parts]
        return np.concatenate([part for _, part in parts]), np.concatenate(repeats)
