"""What the device was asked to do, for tests and benchmarks to count."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

listeners = []


@dataclass(frozen=True)
class Event:
    """A `view` needs no kernel. A `sync` makes the host wait for the device, and a `copy` between them does not."""

    kind: Literal["kernel", "triton", "view", "collective", "copy", "sync"]
    name: str
    arguments: dict = field(default_factory=dict)  # by name
    outputs: list = field(default_factory=list)
    written: frozenset = frozenset()  # the names of the arguments that change


def emit(*fields):
    for listener in listeners:
        listener(Event(*fields))


@contextmanager
def listening(listener):
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


@contextmanager
def recording():
    """Gives a list that fills with each event's kind and name. Keeping the events would keep their tensors."""
    seen = []
    with listening(lambda event: seen.append((event.kind, event.name))):
        yield seen
