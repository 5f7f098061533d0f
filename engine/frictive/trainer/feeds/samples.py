"""A few held-out prompts, answered at each evaluation so that a person can read what the model now writes."""

from typing import Any

import numpy as np
from torch import nn

from frictive import distributed
from frictive.console import console
from frictive.data.dataset import Dataset
from frictive.data.example import Example
from frictive.rollout.builtin.choice import builtin_sampler, complete
from frictive.rollout.ends import end_tokens
from frictive.rollout.sampling import Key, Request, Sampling
from frictive.trainer.job import Job
from frictive.trainer.policy import Policy

USUAL_SAMPLES = 2
DOCUMENT_START = 32  # tokens, which stand for the prompt of a plain text


def shown_rows(job: Job, data: Dataset, usual: int = USUAL_SAMPLES) -> list[int]:
    """Picks the same rows at every evaluation, spread evenly over the data and so over its sources."""
    count = usual if job.settings.eval_samples is None else job.settings.eval_samples
    return np.linspace(0, len(data) - 1, min(count, len(data)), dtype=int).tolist()


def greedy_samples(job: Job, policy: Policy, data: Dataset) -> list[dict[str, Any]]:
    """Decodes greedily, so training is unaffected. With sharded weights, it runs only if the user asks."""
    examples = [data[row] for row in shown_rows(job, data, 0 if policy.engine.is_sharded else USUAL_SAMPLES)]
    if not examples or job.method.scalar_head:
        return []
    with policy.engine.alone() as model:
        return distributed.on_rank_zero(lambda: _answered(job, policy, model, examples))


def _answered(job: Job, policy: Policy, model: nn.Module, examples: list[Example]) -> list[dict[str, Any]]:
    tokenizer = job.encoder.tokenizer
    requests = [
        Request(Key(number), prompt, 0, 0, min(job.settings.eval_sample_tokens, job.source.positions - len(prompt)))
        for number, prompt in enumerate(map(_prompt, examples))
    ]
    try:
        sampler = builtin_sampler(model, policy.scorer, Sampling(0, end_tokens(model, tokenizer)))
        completions = complete(sampler, requests)
    except Exception as error:  # a model may train and yet not generate, and samples are not worth the run
        console.print(f"This evaluation has no samples, because generating failed: {error!r:.300}")
        return []
    return [
        {
            "where": example.where,
            "prompt": tokenizer.decode(request.prompt),
            "completion": tokenizer.decode(completion.tokens),
        }
        for example, request, completion in zip(examples, requests, completions, strict=True)
    ]


def _prompt(example: Example) -> np.ndarray:
    """What comes before the example's first reply. A sequence that is scored throughout, as ORPO's, shows none."""
    sequences = list(example.sequences.values())
    prompts = [sequence.tokens[:start] for sequence in sequences if (start := sequence.scored.argmax()) > 1]
    document = sequences[0].tokens
    return min(prompts, key=len, default=document[: min(DOCUMENT_START, len(document) // 2)])
