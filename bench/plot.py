"""Draws every race in bench/results as one picture, for the README."""

from matplotlib.figure import Figure

import machine
import saved


def main() -> None:
    races = saved.races(machine.DEVICE.type)
    hardware = " and ".join({result["hardware"] for result in races.values()})
    figure = Figure(figsize=(7, 0.9 + 0.24 * len(races)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(races), [result["speed_up"] for result in races.values()])
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel=f"TRL's step time over Frictive's\n{hardware}", xmargin=0.1, ymargin=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(machine.RESULTS / f"races-{machine.DEVICE.type}.png", dpi=110)


if __name__ == "__main__":
    main()
