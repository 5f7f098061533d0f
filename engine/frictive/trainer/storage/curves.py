"""Plots of a run's metrics, and of several runs' together."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

PANELS = ("loss", "reward", "accuracy", "margin", "grad_norm")
LINE_STYLES = ("-", "--", ":", "-.")  # for when the ten colours run out


def plot(lines: list[dict], title: str, path: Path) -> None:
    panels = [name for name in PANELS if any(name in line for line in lines)]
    figure = Figure(figsize=(3.4 * len(panels), 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for key, label, style in ((name, "training", ".-"), (f"eval_{name}", "held out", "o--")):
            if points := _points(lines, key):
                axes.plot(*points, style, label=label)
        _label(axes, name)
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)


def plot_together(runs: Mapping[str, list[dict]], metrics: Sequence[str], path: Path) -> None:
    """A column for each metric, with the training curves above the held-out ones. `runs` has each one's lines."""
    known = {name for lines in runs.values() for line in lines for name in line}
    rows = [[prefix + name for name in metrics] for prefix in ("", "eval_")]
    rows = [row for row in rows if known.intersection(row)]
    figure = Figure(figsize=(max(8, 3.6 * len(metrics)), 3 * len(rows) + 0.22 * len(runs)), layout="constrained")
    styles: list[dict] = [{"color": f"C{n % 10}", "linestyle": LINE_STYLES[n // 10 % 4]} for n in range(len(runs))]
    names = [name for row in rows for name in row]
    for axes, name in zip(figure.subplots(len(rows), len(metrics), squeeze=False).flat, names, strict=True):
        for lines, style in zip(runs.values(), styles, strict=True):
            if points := _points(lines, name):
                axes.plot(*points, marker="." if len(points[0]) < 50 else "", **style)
        _label(axes, name)
        axes.set_visible(name in known)
    legend = figure.legend([Line2D([], [], **style) for style in styles], list(runs), loc="outside lower center")
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=120)


def _points(lines: list[dict], name: str) -> list[tuple]:
    """A metric's steps and its values, or an empty list if it was never logged."""
    return list(zip(*((line["step"], line[name]) for line in lines if name in line), strict=True))


def _label(axes: Axes, name: str) -> None:
    axes.set_title(name, parse_math=False)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
