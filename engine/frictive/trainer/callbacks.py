"""Calls the user's callbacks with each line of a run's metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from frictive import distributed
from frictive.errors import UserError

Callback = Callable[[dict[str, Any]], object]


@dataclass
class Callbacks:
    functions: Sequence[Callback]
    should_stop: bool = False  # the same on every rank
    error: Exception | None = None  # a callback's. It waits until the run is saved.

    def call(self, line: dict[str, Any]) -> None:
        """Every rank must call this, even one that was given no callbacks. Only the first runs them."""
        should_stop, has_failed = distributed.on_rank_zero(lambda: self._call_each(line))
        self.should_stop |= should_stop or has_failed
        if has_failed and not self.error:
            self.error = UserError("A callback failed on the first rank.")

    def _call_each(self, line: dict[str, Any]) -> tuple[bool, bool]:
        """Whether one returned True, and whether one failed."""
        try:
            answers = [] if self.error else [function(dict(line)) for function in self.functions]
        except Exception as error:
            self.error = error
            return False, True
        return any(answer is True or answer is np.True_ for answer in answers), False
