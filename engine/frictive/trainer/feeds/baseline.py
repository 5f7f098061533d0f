"""One number that all of a step's rows share, such as KTO's KL estimate.

It is computed over the whole step before any backward pass, so neither the ranks nor the micro-batches change it.
"""

from dataclasses import replace

import torch

from frictive import distributed
from frictive.data.example import Example
from frictive.trainer.job import Job
from frictive.trainer.loop import Step
from frictive.trainer.policy import MicroBatch, Policy


def examples_for(job: Job, examples: list[Example]) -> list[Example]:
    """The baseline's sequences for a step, each as an example of its own."""
    sequences = job.method.baseline_sequences(examples, job.encoder.max_length)
    return [Example(0, "the baseline", {"sequence": sequence}) for sequence in sequences]


@torch.no_grad()
def added_to(parts: list[Step], batches: list[MicroBatch] | None, policy: Policy) -> list[Step]:
    """Adds `baseline`, the mean log-ratio of `batches` over all ranks, to each part without waiting for the device."""
    if batches is None:
        return parts
    totals = torch.zeros(2, dtype=torch.float64, device=distributed.device())  # of the log-ratios, and their number
    for batch in batches:
        logratios = policy.score(batch).logratio("sequence")  # a dummy runs too, since ZeRO-3 waits for it
        if not batch.is_dummy:
            totals[0] += logratios.double().sum()
            totals[1] += len(logratios)
    total, count = distributed.all_reduce(totals)
    mean = (total / count.clamp(min=1)).float()

    def with_baseline(batch: MicroBatch) -> MicroBatch:
        return replace(batch, numbers=batch.numbers | {"baseline": mean.expand(len(batch.examples))})

    return [replace(part, batches=list(map(with_baseline, part.batches))) for part in parts]
