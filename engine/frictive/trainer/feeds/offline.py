"""Steps from rows that are fixed beforehand."""

import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from frictive.data.dataset import Dataset
from frictive.trainer.job import Job
from frictive.trainer.loop import Loop, Metrics, Step
from frictive.trainer.policy import Policy, ReferenceLookup

EVALUATED_AT_ONCE = 4096


@dataclass(frozen=True)
class Rows:
    job: Job
    policy: Policy
    reference: ReferenceLookup | None

    def steps(self, done: int) -> Iterator[Step]:
        """Each one's trees are built while the one before it runs."""
        with ThreadPoolExecutor(1) as background:
            ready = None
            for rows in self.job.steps[done:]:
                upcoming = background.submit(self._step, self.job.data, rows)
                if ready:
                    yield ready.result()
                ready = upcoming
            if ready:
                yield ready.result()

    def evaluate(self, data: Dataset, loop: Loop) -> Metrics:
        means: Metrics = defaultdict(float)
        for rows in np.array_split(np.arange(len(data)), math.ceil(len(data) / EVALUATED_AT_ONCE)):
            for name, value in loop.measure(self._step(data, rows), learn=False).items():
                if not name.startswith("tokens_"):
                    means[name] += value * len(rows) / len(data)
        return means

    def _step(self, data: Dataset, rows: np.ndarray) -> Step:
        return Step(self.policy.split([data[row] for row in rows], self.reference), len(rows))
