"""The one training loop."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from frictive.data.dataset import Dataset
from frictive.errors import UserError
from frictive.methods import Method
from frictive.training import ranks
from frictive.training.engine import Engine
from frictive.training.policy import MicroBatch, Policy, Reference
from frictive.tree.scores import sequences_of

Metrics = dict[str, float]
EVALUATED_AT_ONCE = 4096


@dataclass(frozen=True)
class Loop:
    method: Method
    engine: Engine
    policy: Policy
    reference: Reference | None

    def train(self, data: Dataset, steps: list[np.ndarray]) -> Iterator[Metrics]:
        """Takes the steps one by one. Each one's trees are built while the one before it runs."""
        with ThreadPoolExecutor(1) as background:
            upcoming = background.submit(self._split, data, steps[0]) if steps else None
            for index, rows in enumerate(steps):
                began = time.perf_counter()
                batches = upcoming.result() if upcoming else []
                upcoming = background.submit(self._split, data, steps[index + 1]) if index + 1 < len(steps) else None
                metrics = self._measure(batches, len(rows), learn=True)
                metrics["learning_rate"] = self.engine.learning_rate
                if (norm := self.engine.step()) is not None:
                    if not 0 <= norm < math.inf:  # DeepSpeed has skipped the update, or reports -1
                        raise _not_finite("gradient", [data[row].where for row in rows])
                    metrics["grad_norm"] = norm
                yield metrics | {"seconds": time.perf_counter() - began}

    def idle_step(self, data: Dataset) -> None:
        """A step with no gradient, after which the optimiser has state for a checkpoint to replace."""
        for batch in self.policy.split([data[0]]):
            self.engine.backward(self.policy.score(batch).token_logprobs.sum() * 0)
        self.engine.step()

    @torch.no_grad()
    def evaluate(self, data: Dataset) -> Metrics:
        means: Metrics = defaultdict(float)
        for rows in np.array_split(np.arange(len(data)), math.ceil(len(data) / EVALUATED_AT_ONCE)):
            for name, value in self._measure(self._split(data, rows), len(rows), learn=False).items():
                if not name.startswith("tokens_"):
                    means[f"eval_{name}"] += value * len(rows) / len(data)
        return means

    def _split(self, data: Dataset, rows: np.ndarray) -> list[MicroBatch]:
        return self.policy.split([data[row] for row in rows], self.reference)

    def _measure(self, batches: list[MicroBatch], rows: int, *, learn: bool) -> Metrics:
        """Means over all `rows` of the step, so that neither the ranks nor the micro-batches change the result."""
        sums, losses = [], []
        for batch in batches:
            result = self.method.objective(self.policy.score(batch))
            loss = (result.losses * batch.numbers["weight"]).sum() * batch.counts
            if learn:
                self.engine.backward(loss / rows)
            losses.append(result.losses.detach())
            columns = [loss, *(values.sum() for values in result.metrics.values())]
            counts = [sum(len(sequence.tokens) for sequence in sequences_of(batch.examples)), batch.tokens_computed]
            sums.append((torch.stack(columns).detach().double() * batch.counts, np.array(counts) * batch.counts))

        # The step's first wait for the device.
        measured, counted = torch.stack([pair[0] for pair in sums]).sum(0), sum(pair[1] for pair in sums)
        *totals, flat, computed = ranks.total(torch.cat([measured, measured.new_tensor(counted)])).tolist()
        if not math.isfinite(totals[0]):
            examples = [example for batch in batches for example in batch.examples]
            mine = [one.where for one, finite in zip(examples, torch.cat(losses).isfinite(), strict=True) if not finite]
            raise _not_finite("loss", sorted({where for places in ranks.gather(mine) for where in places}))
        means = {name: total / rows for name, total in zip(["loss", *result.metrics], totals, strict=True)}
        return means | {"tokens_flat": int(flat), "tokens_computed": int(computed)}


def _not_finite(what: str, places: list[str]) -> UserError:
    more = f" and {len(places) - 8} more" if len(places) > 8 else ""
    return UserError(
        f"The {what} is not finite at {'; '.join(places[:8])}{more}. The run stops, and nothing of this step is saved. "
        "Check those rows, or lower --learning-rate."
    )
