"""`frictive compare RUN…`"""

from dataclasses import dataclass
from pathlib import Path

import tyro

from frictive.cli.flags import parse
from frictive.console import console
from frictive.errors import UserError
from frictive.evaluation import comparison


@dataclass(frozen=True)
class Options:
    """Prints a table of several runs' results, with the settings in which they differ, and plots their curves."""

    runs: tyro.conf.Positional[tuple[Path, ...]]
    """The output folders of the runs."""
    metrics: tuple[str, ...] = ()
    """The metrics to compare, by their names in metrics.jsonl. By default loss, reward, accuracy and margin, if the
    runs have them."""
    output: Path = Path("compare.png")
    """The file for the plot: .png, .svg or .pdf."""


def main(arguments: list[str]) -> None:
    (options,), _ = parse("frictive compare", arguments, Options)
    if not options.runs:
        raise UserError("Name the runs' folders, as in: frictive compare runs/*")
    if options.output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UserError(f"--output {options.output} must end in .png, .svg or .pdf.")
    runs = comparison.read_runs(options.runs)
    metrics = comparison.compared_metrics(runs, options.metrics)
    console.print(comparison.table(runs, metrics))
    if not comparison.share_held_out_rows(runs):
        console.print("\nThe runs were evaluated on different rows, so their eval_ columns are not comparable.")
    if not metrics:
        return

    from frictive.trainer.storage import curves

    try:
        curves.plot_together(comparison.labelled(runs), metrics, options.output)
    except OSError as error:
        raise UserError(f"--output {options.output}: {error.strerror}.") from None
    console.print(f"\nThe curves are in {options.output}")
