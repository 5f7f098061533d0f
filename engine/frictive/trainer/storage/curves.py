"""A run at a glance."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

PANELS = ("loss", "reward", "accuracy", "margin", "grad_norm")


def plot(lines: list[dict], title: str, path: Path) -> None:
    panels = [name for name in PANELS if any(name in line for line in lines)]
    figure = Figure(figsize=(3.4 * len(panels), 3), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, name in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for key, label, style in ((name, "training", ".-"), (f"eval_{name}", "held out", "o--")):
            if points := [(line["step"], line[key]) for line in lines if key in line]:
                axes.plot(*zip(*points, strict=True), style, label=label)
        axes.set(title=name, xlabel="step")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=120)
