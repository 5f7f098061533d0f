"""The one training loop. Methods differ only in the feed that gives it steps."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from frictive import distributed
from frictive.data.dataset import Dataset
from frictive.data.example import Example
from frictive.errors import UserError
from frictive.methods.checks import check_objective
from frictive.parallel.engine import Engine
from frictive.trainer.meter import Meter
from frictive.trainer.policy import DUMMY, MicroBatch, Policy
from frictive.tree.scores import Scores
from frictive_kernels.objectives import Loss

Metrics = dict[str, float]
ScoresWithBalance = tuple[Scores, Tensor | None]  # with each example's balance loss, if the run has one


@dataclass(frozen=True)
class Step:
    batches: list[MicroBatch]  # this rank's
    num_examples: int  # what the loss is a mean over, on all ranks, with any that were left out for having no gradient
    metrics: Metrics = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    resumable: bool = True  # no later step uses these batches
    forward_only_tokens: int = 0  # that this rank computed to make the step, such as for KTO's baseline

    @property
    def examples(self) -> list[Example]:
        """The examples on this rank."""
        return [example for batch in self.batches for example in batch.examples]


@dataclass(frozen=True)
class HeldOutResult:
    metrics: Metrics
    by_source: dict[str, Metrics]  # if the rows come from several
    samples: list[dict[str, Any]]

    @property
    def line(self) -> Metrics:
        """The line for metrics.jsonl, with names such as `eval_loss` and `eval_loss/SOURCE`."""
        parts = {"": self.metrics} | {f"/{source}": metrics for source, metrics in self.by_source.items()}
        return {f"eval_{name}{suffix}": value for suffix, metrics in parts.items() for name, value in metrics.items()}


class Feed(Protocol):
    """Where steps come from: fixed rows (`feeds/offline.py`), or the policy's own completions (`feeds/online.py`)."""

    @property
    def policy(self) -> Policy:
        """The policy that scores this feed's micro-batches."""

    def steps(self, done: int) -> Iterator[Step]:
        """Yields the steps that follow the first `done`."""

    def evaluate(self, data: Dataset, loop: "Loop") -> HeldOutResult: ...

    def resume(self) -> None:
        """Called before the first step, once the run's folder holds the logs of only the steps that are done."""

    def check_metrics(self, metrics: Metrics) -> None:
        """Raises if a step must not be logged or saved."""

    def after_step(self, step: Step, metrics: Metrics) -> None:
        """Called with the step's line of metrics, once that is logged."""

    def finish(self) -> None:
        """Called once the final model is saved."""


@dataclass(frozen=True)
class _Totals:
    """The sums of the loss and of each metric on all ranks, and how many rows each is over."""

    sums: Metrics = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, other: "_Totals") -> None:
        self.sums.update({name: self.sums.get(name, 0) + total for name, total in other.sums.items()})
        self.counts.update({name: self.counts.get(name, 0) + count for name, count in other.counts.items()})

    @property
    def means(self) -> Metrics:
        """A metric that no row has is left out."""
        counts = self.counts
        return {name.removeprefix("metric/"): total / counts[name] for name, total in self.sums.items() if counts[name]}


@dataclass(frozen=True)
class Loop:
    objective: Callable[[Scores], Loss]
    engine: Engine
    policy: Policy
    feed: Feed
    meter: Meter

    def train(self, done: int) -> Iterator[tuple[Step, Metrics]]:
        began = time.perf_counter()
        for step in self.feed.steps(done):
            metrics = self.forward_backward(step, learn=True) | step.metrics
            metrics["learning_rate"] = self.engine.learning_rate
            grad_norm = self.engine.step()
            if grad_norm is not None:
                if not 0 <= grad_norm < math.inf:  # DeepSpeed has skipped the update, or reports -1
                    raise _not_finite("gradient", step.examples)
                metrics["grad_norm"] = grad_norm
            metrics |= self.meter(metrics["tokens_flat"], metrics["tokens_computed"], time.perf_counter() - began)
            metrics["tokens_computed"] += metrics.pop("forward_only_tokens")  # the meter assumes a backward pass too
            yield step, metrics
            began = time.perf_counter()

    def evaluate(self, data: Dataset) -> HeldOutResult:
        with torch.no_grad():
            return self.feed.evaluate(data, self)

    def dummy_pass(self) -> None:
        """A forward and a backward pass that add nothing to the gradient."""
        dummy = Example(0, "", {"": DUMMY})
        for batch in self.policy.split([dummy]):
            scores, balance_losses = self.policy.score_with_balance(batch)
            outputs = (scores.token_logprobs, scores.token_values, balance_losses)
            self.engine.backward(torch.cat([output for output in outputs if output is not None]).sum() * 0)

    def dummy_step(self) -> None:
        """Takes a step with no gradient, so that the optimiser creates the state that a checkpoint will overwrite."""
        self.dummy_pass()
        self.engine.step()

    def forward_backward(self, step: Step, *, learn: bool) -> Metrics:
        """Runs each micro-batch forward, and backward too if `learn`. Returns the loss and metrics.

        They are means over the whole step, so that neither the ranks nor the micro-batches change the result.
        """
        totals = self._totals(step, map(self.policy.score_with_balance, step.batches), learn=learn)
        return totals.means | {
            name: totals.counts[name] for name in ("tokens_flat", "tokens_computed", "forward_only_tokens")
        }

    def means_over(self, steps: Iterable[Mapping[str, Step]]) -> tuple[Metrics, dict[str, Metrics]]:
        """The loss and metrics of all the rows, and of each source's. Each step is split into one part for each source.

        A row goes through the model once. Its loss may depend on means over its step, so the loss is computed twice:
        with its own source's means, and with those of all sources.
        """
        overall = _Totals()
        by_source: dict[str, _Totals] = defaultdict(_Totals)
        for parts in steps:
            lengths = _pooled([(part.batches[0].mean_lengths, part.num_examples) for part in parts.values()])
            numbers = _pooled([(part.batches[0].mean_numbers, part.num_examples) for part in parts.values()])
            for source, part in parts.items():
                alone = list(map(self.policy.score_with_balance, part.batches))
                together = [(replace(own, mean_lengths=lengths, mean_numbers=numbers), rest) for own, rest in alone]
                by_source[source].add(self._totals(part, alone, learn=False))
                overall.add(self._totals(part, together, learn=False))
        return overall.means, {source: totals.means for source, totals in by_source.items()}

    def _totals(self, step: Step, scored: Iterable[ScoresWithBalance], *, learn: bool) -> _Totals:
        """`scored` has an item for each micro-batch."""
        example_losses = []
        batch_sums = []
        metric_rows: Counter[str] = Counter()
        for batch, (scores, balance_losses) in zip(step.batches, scored, strict=True):
            result = self._objective(scores, balance_losses, learn=learn)
            batch_weight = 0 if batch.is_dummy else 1  # a dummy still goes backward, since ZeRO-3 waits for it
            loss = (result.losses * batch.numbers["weight"]).sum() * batch_weight
            if learn:
                self.engine.backward(loss / step.num_examples)
            example_losses.append(result.losses.detach())
            sums = {"loss": loss} | {f"metric/{name}": values.sum() for name, values in result.metrics.items()}
            batch_sums.append(torch.stack(list(sums.values())).detach() * batch_weight)
            metric_rows.update({f"metric/{name}": len(rows) * batch_weight for name, rows in result.metrics.items()})

        local_sums = torch.stack(batch_sums).double().sum(0)
        totals = _all_reduce_named(sums.keys(), local_sums)  # the step's first wait for the device
        counts = _count(step, metric_rows)
        if not math.isfinite(totals["loss"]):
            finite = torch.cat(example_losses).isfinite()
            culprits = [example for example, is_finite in zip(step.examples, finite, strict=True) if not is_finite]
            raise _not_finite("loss", culprits)
        return _Totals(totals, counts | {"loss": step.num_examples})

    def _objective(self, scores: Scores, balance_losses: Tensor | None, *, learn: bool) -> Loss:
        result = self.objective(scores)
        check_objective(result, len(scores.examples), learn=learn)
        if self.policy.balance and balance_losses is not None:
            losses = result.losses + self.policy.balance.coefficient * balance_losses
            result = Loss(losses, result.metrics | {"aux_loss": balance_losses.detach()})
        if learn and "margin" in result.metrics:  # from which the run reports rounding noise
            return result.with_metrics({"margin_squared": result.metrics["margin"].square()})
        return result


def _pooled(parts: list[tuple[dict[str, float], int]]) -> dict[str, float]:
    """Means over all rows, from each part's means and number of rows."""
    total_rows = sum(rows for _, rows in parts)
    names = dict.fromkeys(name for means, _ in parts for name in means)
    return {name: sum(means.get(name, 0) * (rows / total_rows) for means, rows in parts) for name in names}


def _count(step: Step, metric_rows: dict[str, int]) -> dict[str, int]:
    """The tokens of a step and the rows that have each metric, on all ranks."""
    examples = [example for batch in step.batches if not batch.is_dummy for example in batch.examples]
    counts = {
        **metric_rows,
        "tokens_flat": sum(example.flat_token_count for example in examples),
        "tokens_computed": sum(batch.tokens_computed for batch in step.batches),
        "forward_only_tokens": step.forward_only_tokens,
    }
    return _all_reduce_named(counts.keys(), torch.tensor(list(counts.values()), device=distributed.device()))


def _all_reduce_named(names: Iterable[str], values: Tensor) -> dict[str, Any]:
    return dict(zip(names, distributed.all_reduce(values).tolist(), strict=True))


def _not_finite(what: str, local_examples: list[Example]) -> UserError:
    by_rank = distributed.all_gather({example.where for example in local_examples})
    locations = sorted(set().union(*by_rank))
    more = f" and {len(locations) - 8} more" if len(locations) > 8 else ""
    return UserError(
        f"The {what} is not finite at {'; '.join(locations[:8])}{more}. The run stops, and nothing of this step is "
        "saved. Check those rows, or lower --learning-rate."
    )
