"""An evaluation's result, as `report.json`, `rows.jsonl`, a table and a plot."""

import json
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from frictive.console import console
from frictive.errors import UserError
from frictive.evaluation.intervals import Estimate
from frictive.evaluation.overlap import Overlap
from frictive.inference.requests import CUT_OFF
from frictive.markdown import escaped

FORMAT = 1
FILES = ("report.json", "rows.jsonl", "table.md", "plot.png")
SHEET = "to_label.jsonl"
Results = dict[str, dict[str, Estimate]]  # by system, then by measure


@dataclass(frozen=True)
class Report:
    title: str
    results: Results  # the first system is the one under test
    unusable: Counter[str]  # replies that no figure includes, by cause
    rows: list[dict[str, Any]]
    notes: list[str] = field(default_factory=list)
    sheet: list[dict[str, Any]] = field(default_factory=list)  # for the user to label
    failures: Counter[str] = field(default_factory=Counter)  # replies that count against their model, by cause
    overlap: Overlap | None = None
    draw: Callable[[Path], None] | None = None  # a plot of its own, in place of that of the intervals

    def save(self, folder: Path, settings: dict[str, Any]) -> None:
        notes = [*(self.overlap.notes if self.overlap else ()), *self.notes]
        record = {
            "format": FORMAT,
            "title": self.title,
            **{name: estimate.value for name, estimate in next(iter(self.results.values())).items()},
            "results": {system: {k: asdict(v) for k, v in row.items()} for system, row in self.results.items()},
            "unusable": self.unusable,
            "failures": self.failures,
            "overlap": self.overlap.counts if self.overlap else {},
            "notes": notes,
            "settings": settings,
        }
        causes = f"Failures, which count as losses: {_listed(self.failures)}. Left out: {_listed(self.unusable)}."
        below = ["Each figure has its 95% interval, and the number of rows in it.", causes, *notes]
        if CUT_OFF in causes:
            below.append("For fewer cut-off replies, raise --max-new-tokens, or --thinking-tokens for the --endpoint.")
        if self.sheet and not _may_hold_labels(folder / SHEET):
            (folder / SHEET).write_text("".join(json.dumps(row) + "\n" for row in self.sheet))
        text = "\n\n".join([escaped(self.title), table(self.results), *map(escaped, below)]) + "\n"
        (folder / "report.json").write_text(json.dumps(record, indent=2, default=str) + "\n")
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in self.rows))
        (folder / "table.md").write_text(text, encoding="utf-8")
        draw = self.draw or partial(plot, self.results, self.title)
        draw(folder / "plot.png")
        console.print(f"\n{text}\n{', '.join(FILES)} are in {folder}")


def claim(folder: Path, *inputs: str | None) -> None:
    """Makes the report's folder, and refuses it if anything but an earlier report would be overwritten."""
    for name in filter(None, inputs):
        if Path(name).resolve() in [(folder / own).resolve() for own in FILES]:
            raise UserError(f"The report would replace {name}. Copy it to another name first.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        taken = [name for name in FILES if (folder / name).exists()]
        is_ours = "report.json" in taken and b'"unusable":' in (folder / "report.json").read_bytes()
    except OSError as error:
        raise UserError(f"--output-dir {folder}: {error.strerror}.") from None
    if taken and not is_ours:
        raise UserError(f"{folder} already holds {taken[0]}, which is not from a report. Pass another --output-dir.")


def results_in(record: dict[str, Any]) -> Results:
    """The results in the contents of a `report.json`."""
    return {
        system: {measure: Estimate(**estimate) for measure, estimate in row.items()}
        for system, row in record["results"].items()
    }


def table(results: Results) -> str:
    """A Markdown table. Its rows are the systems or the measures, whichever are more numerous."""
    systems = list(results)
    measures = _measures(results)
    grid = [["", *measures], *([escaped(s), *(_cell(results[s].get(m)) for m in measures)] for s in systems)]
    grid = grid if len(systems) > len(measures) else [list(column) for column in zip(*grid, strict=True)]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in grid]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(results: Results, title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    measures = _measures(results)
    across = min(4, len(measures))
    down = math.ceil(len(measures) / across)
    figure = Figure(figsize=(2 + 2.6 * across, 0.5 + down * (0.9 + 0.3 * len(results))), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    for index, measure in enumerate(measures):
        axes = figure.add_subplot(down, across, index + 1, title=measure, ylim=(len(results) - 0.5, -0.5))
        for height, row in enumerate(results.values()):
            if (estimate := row.get(measure)) and estimate.value is not None:
                axes.plot(estimate.value, height, "o", color=f"C{height}")
                if estimate.low is not None and estimate.high is not None:
                    axes.plot([estimate.low, estimate.high], [height, height], color=f"C{height}")
        labels = [name if index % across == 0 else "" for name in results]
        axes.set_yticks(range(len(results)), labels, parse_math=False)
        axes.grid(axis="x", alpha=0.3)
    figure.savefig(path, dpi=120)


def _may_hold_labels(sheet: Path) -> bool:
    try:
        return sheet.exists() and any(json.loads(line)["label"] != "" for line in sheet.read_text().splitlines())
    except (ValueError, KeyError, TypeError):
        return True


def _listed(causes: Counter[str]) -> str:
    return "; ".join(f"{count} {cause}" for cause, count in causes.items()) or "none"


def _measures(results: Results) -> list[str]:
    return list(dict.fromkeys(measure for row in results.values() for measure in row))


def _cell(estimate: Estimate | None) -> str:
    if not estimate or estimate.value is None:
        return "" if estimate is None else "none"
    digits = 3 if abs(estimate.value) < 10 else 1
    interval = "" if estimate.low is None else f" [{estimate.low:.{digits}f}, {estimate.high:.{digits}f}]"
    return f"{estimate.value:.{digits}f}{interval} ({estimate.rows})"
