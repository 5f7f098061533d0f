"""What the person at the terminal sees. Only the first rank speaks."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

REDRAW_INTERVAL = 0.1  # seconds
LOG_INTERVAL = 5.0  # seconds between lines, where the output is a file and cannot hold a bar

# Markup is off, since paths and rows are the user's text.
_PLAIN: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False, "soft_wrap": True}
if "ipykernel" in sys.modules:  # a notebook gets lines of text, which need no widgets and stay in its file
    _PLAIN |= {"force_jupyter": False, "force_terminal": False}
console = Console(quiet=os.environ.get("RANK", "0") != "0", **_PLAIN)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Gives `advance(amount, note)`."""
    columns = (title, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("left  {task.description}"))
    with Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=600) as bar:
        task = bar.add_task("", total=total, completed=done)
        began = spoke = time.monotonic()

        def advance(amount: int, note: str) -> None:
            nonlocal spoke
            bar.update(task, advance=amount, description=note)
            now, reached = time.monotonic(), int(bar.tasks[0].completed)
            if not console.is_terminal and reached > done and (now - spoke >= LOG_INTERVAL or reached == total):
                left = timedelta(seconds=round((now - began) / (reached - done) * (total - reached)))
                console.print(f"{title} {reached}/{total}  {left} left  {note}".rstrip())
                spoke = now

        yield advance


@contextmanager
def counting(things: str) -> Iterator[Callable[[int], None]]:
    """Gives `advance(amount)`, for reading whose end is not known. It shows on standard error, and leaves no trace."""
    errors = Console(stderr=True, quiet=console.quiet, **_PLAIN)
    columns = ("reading", BarColumn(), TextColumn(f"{{task.completed:,.0f}} {things}"), TimeElapsedColumn())
    # With no thread of its own and no redirected streams, since the reader forks.
    plain: dict[str, Any] = dict.fromkeys(("auto_refresh", "redirect_stdout", "redirect_stderr"), False)
    with Progress(*columns, console=errors, disable=not errors.is_terminal, transient=True, **plain) as bar:
        task = bar.add_task("", total=None)
        began = shown = time.monotonic()

        def advance(amount: int) -> None:
            nonlocal shown
            bar.advance(task, amount)
            if (now := time.monotonic()) - shown < (REDRAW_INTERVAL if errors.is_terminal else LOG_INTERVAL):
                return
            shown = now
            bar.refresh()
            if not errors.is_terminal:
                errors.print(f"reading: {bar.tasks[0].completed:,.0f} {things} in {now - began:.0f} s")

        yield advance
