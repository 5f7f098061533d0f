"""Steps from rows that are fixed beforehand."""

import gc
import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from frictive import distributed
from frictive.data.dataset import Dataset
from frictive.models.size import Size
from frictive.parallel.plan import Plan
from frictive.trainer.assembly import load_frozen
from frictive.trainer.feeds.reference import ReferenceCache, ReferenceLogprobs
from frictive.trainer.job import Job
from frictive.trainer.loop import Loop, Metrics, Step
from frictive.trainer.policy import Policy, ReferenceLookup
from frictive.trainer.stopping import Watch

EVALUATED_AT_ONCE = 4096


@dataclass(frozen=True)
class OfflineFeed:
    job: Job
    policy: Policy
    reference: ReferenceLookup | None

    def steps(self, done: int) -> Iterator[Step]:
        """Each step's trees are built while the step before it runs."""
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
            for name, value in loop.forward_backward(self._step(data, rows), learn=False).items():
                if not name.startswith("tokens_"):
                    means[name] += value * len(rows) / len(data)
        return means

    def resume(self) -> None:
        """Fixed rows keep no state between steps, so this and the next three have nothing to do."""

    def check_metrics(self, metrics: Metrics) -> None:
        pass

    def after_step(self, step: Step, metrics: Metrics) -> None:
        pass

    def finish(self) -> None:
        pass

    def _step(self, data: Dataset, rows: np.ndarray) -> Step:
        return Step(self.policy.split([data[row] for row in rows], self.reference), len(rows))


class OfflineSetup:
    """Scores the reference before the first step, so that no second model stays in memory."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._reference: ReferenceLogprobs | None = None

    def reserve_memory(self, plan: Plan) -> Plan:
        return plan

    def before_policy_loads(self, plan: Plan, watch: Watch) -> None:
        job = self._job
        if not job.method.uses_reference:
            return
        self._reference = _cached_reference(job, plan.size)
        if self._reference.missing and job.reference:
            reference_model = load_frozen(job, job.reference)
            self._reference.compute(job.used_examples(), reference_model, watch)
            reference_model.engine.close()
            del reference_model
            gc.collect()

    def extend_model(self, model: Any) -> None:
        pass

    def make_feed(self, policy: Policy, watch: Watch) -> OfflineFeed:
        if self._reference and self._reference.missing:  # the policy has not moved yet, so it is its own reference
            self._reference.compute(self._job.used_examples(), policy, watch)
        return OfflineFeed(self._job, policy, self._reference)

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "reference_tokens_computed": self._reference.tokens_computed if self._reference else 0,
            "reference_seconds": self._reference.seconds if self._reference else 0,
        }


def _cached_reference(job: Job, size: Size) -> ReferenceLogprobs:
    root = Path(str(job.settings.cache_dir))
    precision = str(job.settings.precision)
    if job.source.adapter and not job.reference and not job.settings.lora_r and precision != "fp32":
        precision += "-merged"  # merging in 16 bits rounds the weights
    if job.reference:
        size = Size.of(job.reference.config, replace(job.settings, lora_r=0))
    if size.kept_in_fp32:
        precision += "-mixed"  # what is cached without this may have been computed with those weights rounded
    precision += (job.reference or job.source).cache_suffix
    reference = ReferenceLogprobs(
        distributed.on_rank_zero(lambda: ReferenceCache.open(root, job.fingerprints["reference"], precision))
    )
    reference.recall(job.used_examples())
    return reference
