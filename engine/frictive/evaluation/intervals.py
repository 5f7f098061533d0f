"""95% bootstrap intervals. Whole groups are resampled, because the rows of one dialogue are not independent."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    value: float | None  # None without a usable row
    low: float | None = None  # None with fewer than two groups
    high: float | None = None
    rows: int = 0
    groups: int = 0


def mean(values: Sequence[float | None] | np.ndarray, groups: Sequence[Hashable]) -> Estimate:
    """The mean of the values that are not None or NaN."""
    return ratio(values, [1] * len(values), groups)


def ratio(tops: Sequence[float | None] | np.ndarray, bottoms: Sequence[float], groups: Sequence[Hashable]) -> Estimate:
    """The sum of `tops` divided by the sum of `bottoms`."""
    return _resampled(np.array([tops, bottoms], float).T, groups, lambda sums: sums[:, 0] / sums[:, 1])


def kappa(first: Sequence[Hashable], second: Sequence[Hashable], groups: Sequence[Hashable]) -> Estimate:
    """Cohen's kappa: how much better than chance two sets of labels agree."""
    labels = list(dict.fromkeys([*first, *second]))
    cells = [labels.index(a) * len(labels) + labels.index(b) for a, b in zip(first, second, strict=True)]

    def statistic(sums: np.ndarray) -> np.ndarray:
        table = (sums / sums.sum(1, keepdims=True)).reshape(-1, len(labels), len(labels))
        chance = (table.sum(1) * table.sum(2)).sum(1)
        return (np.trace(table, axis1=1, axis2=2) - chance) / (1 - chance)

    return _resampled(np.eye(len(labels) ** 2)[cells], groups, statistic)


def of_weighted_rows(
    statistics: Callable[[np.ndarray], Mapping[str, float]], groups: Sequence[Hashable]
) -> dict[str, Estimate]:
    """Intervals for any statistics. `statistics` takes how often each row was drawn, [rows], and may return NaN."""
    members = _numbered(groups)
    count = int(members.max()) + 1
    with np.errstate(invalid="ignore", divide="ignore"):
        values = statistics(np.ones(len(members)))
        others = [statistics(drawn[members].astype(float)) for drawn in _draws(count)]
    return {name: _estimate(values[name], [other[name] for other in others], len(members), count) for name in values}


def _resampled(rows: np.ndarray, groups: Sequence[Hashable], statistic: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """`statistic` takes sums of `rows` [n, k] and gives one value for each. [draws, k] -> [draws]"""
    usable = ~np.isnan(rows).any(1)
    members = _numbered([group for group, ok in zip(groups, usable, strict=True) if ok])
    if not len(members):
        return Estimate(None)
    sums = np.zeros((members.max() + 1, rows.shape[1]))
    np.add.at(sums, members, rows[usable])
    draws = [drawn @ sums for drawn in _draws(len(sums))]
    with np.errstate(invalid="ignore", divide="ignore"):
        value, *others = statistic(np.array([sums.sum(0), *draws]))
    return _estimate(value, others, len(members), len(sums))


def _numbered(groups: Sequence[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups], int)


def _draws(count: int) -> Iterator[np.ndarray]:
    """For each resample, how often each group is drawn. [count]"""
    random = np.random.default_rng(0)
    return (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(RESAMPLES))


def _estimate(value: float, resampled: Sequence[float], rows: int, groups: int) -> Estimate:
    if not np.isfinite(value):
        return Estimate(None, rows=rows, groups=groups)
    low, high = np.nanpercentile(resampled, [2.5, 97.5]).tolist() if groups > 1 else (None, None)
    return Estimate(float(value), low, high, rows, groups)
