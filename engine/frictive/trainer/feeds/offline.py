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
from frictive.data.example import Example
from frictive.models.size import Size
from frictive.parallel.plan import Plan
from frictive.trainer.assembly import load_frozen
from frictive.trainer.feeds import baseline
from frictive.trainer.feeds.reference import ReferenceCache, ReferenceLogprobs
from frictive.trainer.feeds.samples import greedy_samples
from frictive.trainer.job import Job
from frictive.trainer.loop import HeldOutResult, Loop, Metrics, Step
from frictive.trainer.policy import MicroBatch, Policy, ReferenceLookup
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
                upcoming = background.submit(self._packed, self.job.data, rows)
                if ready:
                    yield self._with_baseline(*ready.result())
                ready = upcoming
            if ready:
                yield self._with_baseline(*ready.result())

    def evaluate(self, data: Dataset, loop: Loop) -> HeldOutResult:
        metrics, by_source = loop.means_over(self._by_source(data, rows) for rows in _evaluation_steps(data))
        samples = greedy_samples(self.job, self.policy, data)
        return HeldOutResult(metrics, by_source if data.by_source() else {}, samples)

    def resume(self) -> None:
        """Fixed rows keep no state between steps, so this and the next three have nothing to do."""

    def check_metrics(self, metrics: Metrics) -> None:
        pass

    def after_step(self, step: Step, metrics: Metrics) -> None:
        pass

    def finish(self) -> None:
        pass

    def _by_source(self, data: Dataset, rows: np.ndarray) -> dict[str, Step]:
        """A step in parts, which share its baseline."""
        examples = [data[row] for row in rows]
        by_source: dict[str, list[Example]] = defaultdict(list)
        for example, source in zip(examples, data.sources[rows], strict=True):
            by_source[data.source_names[source]].append(example)
        parts = baseline.added_to(list(map(self._step, by_source.values())), self._for_baseline(examples), self.policy)
        return dict(zip(by_source, parts, strict=True))

    def _packed(self, data: Dataset, rows: np.ndarray) -> tuple[Step, list[MicroBatch] | None]:
        examples = [data[row] for row in rows]
        return self._step(examples), self._for_baseline(examples)

    def _step(self, examples: list[Example]) -> Step:
        return Step(self.policy.split(examples, self.reference), len(examples))

    def _for_baseline(self, examples: list[Example]) -> list[MicroBatch] | None:
        """The micro-batches of a step's baseline, if the method has one."""
        if not self.job.method.uses_baseline:
            return None
        for_baseline = baseline.examples_for(self.job, examples)
        return self.policy.split(for_baseline, self.reference) if for_baseline else []

    def _with_baseline(self, step: Step, batches: list[MicroBatch] | None) -> Step:
        [step] = baseline.added_to([step], batches, self.policy)
        return replace(step, forward_only_tokens=sum(batch.tokens_computed for batch in batches or ()))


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
            self._reference.compute(_scored_by_reference(job), reference_model, watch)
            reference_model.engine.close()
            del reference_model
            gc.collect()

    def extend_model(self, model: Any) -> None:
        pass

    def make_feed(self, policy: Policy, watch: Watch) -> OfflineFeed:
        if self._reference and self._reference.missing:  # the policy has not moved yet, so it is its own reference
            self._reference.compute(_scored_by_reference(self._job), policy, watch)
        return OfflineFeed(self._job, policy, self._reference)

    @property
    def facts(self) -> dict[str, Any]:
        return {
            "reference_tokens_computed": self._reference.tokens_computed if self._reference else 0,
            "reference_seconds": self._reference.seconds if self._reference else 0,
        }


def _evaluation_steps(data: Dataset) -> list[np.ndarray]:
    return np.array_split(np.arange(len(data)), math.ceil(len(data) / EVALUATED_AT_ONCE))


def _scored_by_reference(job: Job) -> Iterator[Example]:
    """A step's baseline follows its rows, so that the two share their prompts."""
    if not job.method.uses_baseline:
        yield from job.used_examples()
        return
    steps = [(job.data, rows) for rows in job.steps]
    if held_out := job.eval_data:
        steps += [(held_out, rows) for rows in _evaluation_steps(held_out)]
    for data, rows in steps:
        examples = [data[row] for row in rows]
        yield from examples + baseline.examples_for(job, examples)


def _cached_reference(job: Job, size: Size) -> ReferenceLogprobs:
    root = Path(str(job.settings.cache_dir))
    precision = str(job.settings.precision)
    if job.source.adapter and not job.reference and not job.settings.lora_r and precision != "fp32":
        precision += "-merged"  # merging in 16 bits rounds the weights
    if job.reference:
        size = Size.of_frozen(job.reference, job.settings)
    if size.kept_in_fp32:
        precision += "-mixed"  # what is cached without this may have been computed with those weights rounded
    precision += (job.reference or job.source).cache_suffix
    reference = ReferenceLogprobs(
        distributed.on_rank_zero(lambda: ReferenceCache.open(root, job.fingerprints["reference"], precision))
    )
    reference.recall(_scored_by_reference(job))
    return reference
