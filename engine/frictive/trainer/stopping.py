"""Stops a run at a signal or a time limit, with all ranks at the same step."""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from frictive import distributed, process
from frictive.errors import Stopped
from frictive.signals import handling

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
INSISTING = 2.0  # seconds. A launcher repeats a Ctrl-C at once; a person who repeats it later will not wait.


@dataclass
class Watch:
    deadline: float
    received: signal.Signals | None = None
    received_at: float = 0.0

    def reason(self) -> Stopped | None:
        """Every rank must ask, and all get the same answer."""
        mine = self.received or ("the time limit" if time.time() >= self.deadline else None)
        cause = next(filter(None, distributed.all_gather(mine)), None)
        if isinstance(cause, signal.Signals):
            return Stopped(cause.name, 0 if cause == signal.SIGUSR1 else 128 + cause)
        return Stopped(cause, 0) if cause else None

    def note(self, number: int, _: object) -> None:
        if self.received is None:
            self.received, self.received_at = signal.Signals(number), time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self.received_at > INSISTING:
            raise KeyboardInterrupt


@contextmanager
def watching(seconds: float) -> Iterator[Watch]:
    watch = Watch(process.started_at() + seconds)
    with handling(SIGNALS, watch.note):
        yield watch
