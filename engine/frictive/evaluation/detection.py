"""How well probabilities of speaking match the moments at which speaking is right."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from frictive.evaluation.intervals import Estimate, of_weighted_rows

BINS = 10  # of equal width, for calibration


@dataclass(frozen=True)
class Detection:
    probabilities: np.ndarray  # [rows]
    labels: np.ndarray  # bool [rows]: whether to speak
    groups: Sequence[Hashable]

    @classmethod
    def of_known(cls, probabilities: np.ndarray, labels: np.ndarray, groups: Sequence[Hashable]) -> "Detection":
        """Leaves out the rows whose probability is NaN."""
        known = np.flatnonzero(~np.isnan(probabilities))
        return cls(probabilities[known], labels[known], [groups[index] for index in known.tolist()])

    def estimates(self, threshold: float) -> dict[str, Estimate]:
        """Every measure with its interval. The suggested threshold is chosen again in each bootstrap resample."""
        speaks = self.probabilities >= threshold
        bins = self._bins
        residuals = self.labels - self.probabilities

        def measures(weights: np.ndarray) -> dict[str, float]:
            missed, needless = self.rates(weights)
            best = self.best(missed + needless)
            has_both = 1 if np.isfinite(missed[best] + needless[best]) else np.nan
            return {
                "auroc": _area(missed, needless),
                "missed": weights[self.labels & ~speaks].sum() / weights[self.labels].sum(),
                "needless": weights[~self.labels & speaks].sum() / weights[~self.labels].sum(),
                "calibration_error": np.abs(np.bincount(bins, weights * residuals)).sum() / weights.sum(),
                "suggested_threshold": self.thresholds[best] * has_both,
                "missed_at_suggested": missed[best] * has_both,
                "needless_at_suggested": needless[best] * has_both,
            }

        counts = {"missed": int(self.labels.sum()), "needless": int((~self.labels).sum())}
        return {
            name: replace(estimate, rows=counts.get(name.removesuffix("_at_suggested"), estimate.rows))
            for name, estimate in of_weighted_rows(measures, self.groups).items()
        }

    @cached_property
    def thresholds(self) -> np.ndarray:
        """The thresholds worth trying, ascending: 0, the midpoints between neighbouring probabilities, and 1."""
        levels, _ = self._levels
        middles = np.maximum((levels[:-1] + levels[1:]) / 2, np.nextafter(levels[:-1], 1))
        return np.array([0, *middles, 1])

    def rates(self, weights: np.ndarray | float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """The missed and needless rates at each of the `thresholds`. A rate is NaN if no row has its label."""
        _, ranks = self._levels
        positive, negative = (
            np.append(0, np.bincount(ranks, weights * kind).cumsum()) for kind in (self.labels, ~self.labels)
        )
        with np.errstate(invalid="ignore"):
            return positive / positive[-1], 1 - negative / negative[-1]

    def best(self, errors: np.ndarray) -> int:
        """The index of the threshold with the lowest error. A tie goes to the one furthest from any probability."""
        gaps = np.diff(self._levels[0], prepend=0, append=1)
        return int(np.where(errors <= errors.min() + 1e-12, gaps, -1).argmax())

    def calibration(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each bin that has rows: their mean probability, the share that are right to speak, and their number."""
        counts = np.bincount(self._bins)
        probabilities, labels = (
            np.bincount(self._bins, values)[counts > 0] for values in (self.probabilities, self.labels)
        )
        counts = counts[counts > 0]
        return probabilities / counts, labels / counts, counts

    @cached_property
    def _levels(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct probabilities, and which of them each row has."""
        return np.unique(self.probabilities, return_inverse=True)

    @cached_property
    def _bins(self) -> np.ndarray:
        return np.minimum((self.probabilities * BINS).astype(int), BINS - 1)


def _area(missed: np.ndarray, needless: np.ndarray) -> float:
    """The area under the receiver operating characteristic (ROC) curve."""
    return float(np.trapezoid(1 - missed, 1 - needless))


def plot(systems: Mapping[str, Detection], threshold: float, title: str, path: Path) -> None:
    """Plots every system's ROC curve and calibration, and the first system's error rates at each threshold."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.8), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    roc, calibration, tradeoff = figure.subplots(1, 3, sharey=True)
    roc.set(title="ROC curve", xlabel="needless", ylabel="1 − missed")
    calibration.set(
        title="Calibration (area shows rows)", xlabel="probability of speaking", ylabel="share right to speak"
    )
    for index, (name, system) in enumerate(systems.items()):
        missed, needless = system.rates()
        area = _area(missed, needless)
        style: dict[str, Any] = {"color": f"C{index}", "zorder": 10 - index}
        roc.plot(needless, 1 - missed, label=f"{name} ({area:.2f})" if np.isfinite(area) else name, **style)
        probabilities, frequencies, counts = system.calibration()
        calibration.plot(probabilities, frequencies, linewidth=0.8, **style)
        calibration.scatter(probabilities, frequencies, 10 + 200 * counts / counts.sum(), alpha=0.7, **style)
    roc.legend(title="area under the curve", loc="lower right")
    for axes in (roc, calibration):
        axes.plot([0, 1], [0, 1], ":", color="grey")
    _plot_tradeoff(tradeoff, next(iter(systems.values())), threshold)
    for axes in (roc, calibration, tradeoff):
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def _plot_tradeoff(axes: Any, system: Detection, threshold: float) -> None:
    missed, needless = system.rates()
    steps = [0, *np.unique(system.probabilities), 1]
    axes.set(title="The model at each threshold", xlabel="threshold", ylabel="rate")
    axes.step(steps, [0, *missed], label="missed", color="black")
    axes.step(steps, [1, *needless], label="needless", color="C5", linestyle="-.")
    axes.axvline(threshold, color="grey", linestyle=":", label=f"--threshold {threshold:g}")
    if np.isfinite(errors := missed + needless).all():
        best = system.thresholds[system.best(errors)]
        axes.axvline(best, color="C0", linestyle="--", label=f"suggested {best:.3g}")
    axes.legend()
