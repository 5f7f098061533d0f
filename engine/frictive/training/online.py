"""Steps from the policy's own completions."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from frictive.data.dataset import Dataset
from frictive.data.example import Example, Sequence
from frictive.methods.online import Online
from frictive.rollout.rewards import Group
from frictive.rollout.sampler import Completion, Sampling, end_tokens
from frictive.training import ranks
from frictive.training.job import Job
from frictive.training.loop import Loop, Metrics, Step
from frictive.training.policy import MicroBatch, Policy
from frictive.training.rating import RewardModel, rate_all

Generate = Callable[[Policy, list[np.ndarray], list[int], Sampling], list[list[Completion]]]
EVALUATION = 2**31  # stands for the step in the seeds, so that every evaluation has the same draws


@dataclass(frozen=True)
class _Rollout:
    groups: list[Group]
    rewards: dict[str, np.ndarray]  # each [prompts, G], NaN where it does not apply
    total: np.ndarray

    @property
    def metrics(self) -> Metrics:
        named = {"reward": self.total} | {f"reward_{name}": values for name, values in self.rewards.items()}
        return {name: float(np.nanmean(values)) for name, values in named.items() if not np.isnan(values).all()} | {
            "completion_length": float(np.mean([[len(one.tokens) for one in g.completions] for g in self.groups])),
            "truncated": 1 - float(np.mean([group.finished for group in self.groups])),
        }

    @property
    def samples(self) -> list[dict[str, Any]]:
        """The first group."""
        example, rewards = self.groups[0].example, {name: values[0].tolist() for name, values in self.rewards.items()}
        return [
            {"where": example.where, "prompt": example.fields["prompt"], "completion": text}
            | {"rewards": {name: None if np.isnan(values[i]) else values[i] for name, values in rewards.items()}}
            for i, text in enumerate(self.groups[0].texts)
        ]


@dataclass(frozen=True)
class Rollouts:
    job: Job
    method: Online
    policy: Policy
    generate: Generate
    reward_models: dict[str, RewardModel]
    reference: Callable[[MicroBatch], Tensor] | None

    def steps(self, done: int) -> Iterator[Step]:
        updates, last = self.method.updates, len(self.job.steps)
        for first in range(done, last, updates):
            rollout = self._roll_out([self.job.data[row] for row in self.job.steps[first]], first, first)
            batches, count = self._batches(rollout), min(updates, last - first)
            for update in range(count):
                samples = [] if update else rollout.samples
                yield Step(batches, rollout.total.size, rollout.metrics, samples, resumable=update == count - 1)

    def evaluate(self, data: Dataset, loop: Loop) -> Metrics:
        return self._roll_out(list(data), EVALUATION, len(self.job.steps)).metrics

    def _roll_out(self, examples: list[Example], draw: int, step: int) -> _Rollout:
        method, tokenizer = self.method, self.job.encoder.tokenizer
        ends = end_tokens(self.policy.engine.model, tokenizer)
        sampling = Sampling(method.group_size, method.max_new_tokens, method.temperature, ends)
        seeds = np.random.SeedSequence([self.job.settings.seed, draw]).generate_state(len(examples)).tolist()
        prompts = [example.sequences["prompt"].tokens for example in examples]
        groups, absent = [], dict.fromkeys(sorted(set().union(*(data.columns for data in self.job.datasets))))
        for example, completions in zip(examples, self.generate(self.policy, prompts, seeds, sampling), strict=True):
            texts = tokenizer.batch_decode([one.tokens for one in completions], skip_special_tokens=True)
            example = replace(example, fields=absent | example.fields)
            groups.append(Group(example, completions, texts, [one.tokens[-1] in ends for one in completions]))
        rewards = rate_all(self.job.rewards, self.reward_models, groups, step, len(self.job.steps))
        weighted = np.stack([reward.weight * rewards[reward.name] for reward in self.job.rewards])
        return _Rollout(groups, rewards, np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0)))

    @torch.no_grad()
    def _batches(self, rollout: _Rollout) -> list[MicroBatch]:
        """Completions with no gradient are left out, and still count in every mean."""
        credit, learns = self.method.credit(rollout.total)
        counted = np.array([group.finished for group in rollout.groups]) | (not self.method.mask_truncated)
        lengths = np.array([[len(one.tokens) for one in group.completions] for group in rollout.groups])
        examples = [_example(rollout.groups[g], c, credit[g, c]) for g, c in np.argwhere(learns & counted)]
        if not examples:  # the optimiser still takes its step
            idle = _example(rollout.groups[0], 0, 0.0)
            examples = [replace(idle, numbers=idle.numbers | {"weight": 0.0})]
        mean_lengths = {"completion": max(1, (lengths * counted).sum()) / lengths.size}
        batches = [replace(batch, mean_lengths=mean_lengths) for batch in self.policy.split(examples)]
        if self.reference:
            batches = [replace(batch, reference=self.reference(batch)) for batch in batches]
        if self.method.has_values:
            for batch in batches:
                batch.per_token.update(self.method.targets(self.policy.score(batch)))
            _whiten(batches)
        return batches


def _example(group: Group, member: int, credit: float) -> Example:
    prompt, completion = group.example.sequences["prompt"].tokens, group.completions[member]
    tokens = np.concatenate([prompt, np.array(completion.tokens, np.int32)])
    return Example(
        group.example.row,
        group.example.where,
        {"completion": Sequence(tokens, np.arange(len(tokens)) >= len(prompt))},
        group.example.numbers | {"credit": credit},
        {} if completion.logprobs is None else {"sampled": np.array(completion.logprobs, np.float32)},
    )


def _whiten(batches: list[MicroBatch]) -> None:
    """The advantages, over all tokens of the rollout on all ranks."""
    mine = torch.cat([batch.per_token["advantages"][: None if batch.counts else 0] for batch in batches]).double()
    count, total, squares = ranks.total(torch.stack([torch.ones_like(mine).sum(), mine.sum(), mine.square().sum()]))
    mean = total / count
    spread = ((squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1) + 1e-8).sqrt()
    for batch in batches:
        batch.per_token["advantages"] = ((batch.per_token["advantages"] - mean) / spread).float()
