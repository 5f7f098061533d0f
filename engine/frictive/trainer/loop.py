"""The one training loop. Methods differ only in the feed that gives it steps."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch

from frictive import distributed
from frictive.data.dataset import Dataset
from frictive.data.example import Example, TokenSequence
from frictive.errors import UserError
from frictive.methods import Method
from frictive.parallel.engine import Engine
from frictive.trainer.meter import Meter
from frictive.trainer.policy import MicroBatch, Policy
from frictive.tree.scores import sequences_of

Metrics = dict[str, float]


@dataclass(frozen=True)
class Step:
    batches: list[MicroBatch]  # this rank's
    rows: int  # what the loss is a mean over, on all ranks, with any that were left out for having no gradient
    metrics: Metrics = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    resumable: bool = True  # no later step uses these batches


class Feed(Protocol):
    def steps(self, done: int) -> Iterator[Step]:
        """Those after the first `done`."""

    def evaluate(self, data: Dataset, loop: "Loop") -> Metrics: ...


@dataclass(frozen=True)
class Loop:
    method: Method
    engine: Engine
    policy: Policy
    feed: Feed
    meter: Meter

    def train(self, done: int) -> Iterator[tuple[Step, Metrics]]:
        began = time.perf_counter()
        for step in self.feed.steps(done):
            metrics = self.measure(step, learn=True) | step.metrics | {"learning_rate": self.engine.learning_rate}
            if (norm := self.engine.step()) is not None:
                if not 0 <= norm < math.inf:  # DeepSpeed has skipped the update, or reports -1
                    raise _not_finite("gradient", [example for batch in step.batches for example in batch.examples])
                metrics["grad_norm"] = norm
            yield (
                step,
                metrics | self.meter(metrics["tokens_flat"], metrics["tokens_computed"], time.perf_counter() - began),
            )
            began = time.perf_counter()

    def evaluate(self, data: Dataset) -> Metrics:
        with torch.no_grad():
            return {f"eval_{name}": value for name, value in self.feed.evaluate(data, self).items()}

    def idle_pass(self) -> None:
        """A forward and a backward pass that add nothing to the gradient."""
        blank = Example(0, "", {"": TokenSequence(np.ones(2, np.int32), np.array([False, True]))})
        for batch in self.policy.split([blank]):
            scores = self.policy.score(batch)
            outputs = [column for column in (scores.token_logprobs, scores.token_values) if column is not None]
            self.engine.backward(torch.cat(outputs).sum() * 0)

    def idle_step(self) -> None:
        """A step with no gradient, after which the optimiser has state for a checkpoint to replace."""
        self.idle_pass()
        self.engine.step()

    def measure(self, step: Step, *, learn: bool) -> Metrics:
        """Means over all rows of the step, so that neither the ranks nor the micro-batches change the result."""
        sums, losses, counted = [], [], np.zeros(3)
        for batch in step.batches:
            result = self.method.objective(self.policy.score(batch))
            if (shape := list(result.losses.shape)) != [len(batch.examples)]:
                raise UserError(f"The objective must return one loss for each row, not a tensor of shape {shape}.")
            if learn and "margin" in result.metrics:
                result = result.with_metrics({"margin_squared": result.metrics["margin"].square()})
            loss = (result.losses * batch.numbers["weight"]).sum() * batch.counts
            if learn:
                self.engine.backward(loss / step.rows)
            losses.append(result.losses.detach())
            sums.append(
                torch.stack([loss, *(values.sum() for values in result.metrics.values())]).detach() * batch.counts
            )
            flat = sum(len(sequence.tokens) for sequence in sequences_of(batch.examples))
            counted += [flat * batch.counts, batch.tokens_computed, len(batch.examples) * batch.counts]

        measured = torch.stack(sums).double().sum(0)  # the step's first wait for the device is next
        total, *totals, flat, computed, rows = distributed.all_reduce(
            torch.cat([measured, measured.new_tensor(counted)])
        ).tolist()
        if not math.isfinite(total):
            examples = [example for batch in step.batches for example in batch.examples]
            raise _not_finite(
                "loss", [one for one, ok in zip(examples, torch.cat(losses).isfinite(), strict=True) if not ok]
            )
        means = {"loss": total / step.rows} | {
            name: one / rows for name, one in zip(result.metrics, totals, strict=True)
        }
        return means | {"tokens_flat": int(flat), "tokens_computed": int(computed)}


def _not_finite(what: str, mine: list[Example]) -> UserError:
    places = sorted(
        {where for wheres in distributed.all_gather([example.where for example in mine]) for where in wheres}
    )
    more = f" and {len(places) - 8} more" if len(places) > 8 else ""
    return UserError(
        f"The {what} is not finite at {'; '.join(places[:8])}{more}. The run stops, and nothing of this step is saved. "
        "Check those rows, or lower --learning-rate."
    )
