"""Steps from the policy's own completions."""

import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerState

from frictive import distributed
from frictive.data.chunks import chunks
from frictive.data.dataset import Dataset
from frictive.data.example import Example
from frictive.methods.online import Online
from frictive.rollout.ends import end_tokens
from frictive.rollout.rewards.group import Group
from frictive.rollout.sampling import Sampling
from frictive.trainer import order
from frictive.trainer.feeds import generation, idle
from frictive.trainer.feeds.episodes import played
from frictive.trainer.feeds.rewards import RewardModel, compute_rewards
from frictive.trainer.feeds.rollout import Notices, Rollout
from frictive.trainer.feeds.samples import shown_rows
from frictive.trainer.job import Job
from frictive.trainer.loop import HeldOutResult, Loop, Metrics, Step
from frictive.trainer.policy import MicroBatch, Policy
from frictive.trainer.storage import digests, resuming
from frictive.trainer.storage.folder import METRICS, Folder
from frictive_kernels.truncation import Truncation

EVALUATION = 2**31  # stands for the step in the seeds, so that every evaluation has the same draws


@dataclass(frozen=True)
class OnlineFeed:
    job: Job
    method: Online
    policy: Policy
    backend: generation.SamplerBackend
    reward_models: dict[str, RewardModel]
    reference: Callable[[MicroBatch], Tensor] | None
    folder: Folder
    history: list[Metrics] = field(default_factory=list)  # the metrics of each step so far
    _notices: Notices = field(default_factory=Notices)

    def steps(self, done: int) -> Iterator[Step]:
        last = len(self.job.steps)
        for first in range(done, last, self.method.updates):
            sampled, kept = self._sample_step(first)
            advantages, is_computed = self._advantages(kept)
            batches = self._batches(kept, advantages, is_computed)
            metrics = sampled.metrics(self.method) | {"with_gradient": float(self._with_gradient(kept).mean())}
            self._notices.print_new(sampled)
            updates = min(self.method.updates, last - first)
            for update in range(updates):
                samples = [] if update else sampled.samples(self.method)
                seconds = {"sampling_seconds": 0.0 if update else sampled.sampling_seconds}
                scored = batches if update else self._with_truncation(batches)
                yield Step(scored, kept.total.size, metrics | seconds, samples, resumable=update == updates - 1)

    def resume(self) -> None:
        lines = distributed.on_rank_zero(lambda: self.folder.lines(METRICS))
        self.history.extend(line for line in lines if "loss" in line)

    def check_metrics(self, metrics: Metrics) -> None:
        generation.check_sampler_gap(metrics.get("sampler_gap", 0))

    def after_step(self, step: Step, metrics: Metrics) -> None:
        self.history.append(metrics)
        if step.resumable:
            rewards = self.job.rewards
            with resuming.blaming(self.folder, *(digests.reward_part(reward.name) for reward in rewards)):
                idle.check(self.method, rewards, self.history, is_last=metrics["step"] == len(self.job.steps))

    def finish(self) -> None:
        generation.remove_served_weights(self.folder.path)

    def evaluate(self, data: Dataset, loop: Loop) -> HeldOutResult:
        examples = list(data)
        seeds = self._seeds(len(examples), EVALUATION)
        size = self.job.settings.batch_size if self.method.has_turns else len(examples)  # each episode has a session
        parts = zip(chunks(examples, size), chunks(seeds, size), strict=True)
        rollout = Rollout.joined([self._roll_out(*part, len(self.history)) for part in parts])
        by_source = {source: rollout.only(rows).metrics(self.method) for source, rows in data.by_source().items()}
        samples = [rollout.only(np.array([row])).samples(self.method)[0] for row in shown_rows(self.job, data)]
        return HeldOutResult(rollout.metrics(self.method), by_source, samples)

    def _sample_step(self, step: int) -> tuple[Rollout, Rollout]:
        """Returns all sampled groups, and those that the step trains on. They differ under dynamic sampling."""
        data = self.job.data
        rows = self.job.steps[step]
        sampled = self._roll_out([data[row] for row in rows], self._seeds(len(rows), step), step)
        if self.method.sampling_rounds == 1:
            return sampled, sampled
        useful = np.flatnonzero(self._with_gradient(sampled).any(1))
        others = order.replacements(rows, self.job.split.mixture, self.job.settings.seed, step)
        for attempt in range(1, self.method.sampling_rounds):
            if (missing := len(rows) - len(useful)) <= 0:
                break
            # As many as would fill the step, at the rate so far.
            count = min(len(rows), math.ceil(missing * len(sampled.groups) / max(1, len(useful))))
            examples = [data[row] for row in islice(others, count)]
            sampled = Rollout.joined([sampled, self._roll_out(examples, self._seeds(count, step, attempt), step)])
            useful = np.flatnonzero(self._with_gradient(sampled).any(1))
        return sampled, sampled.only(useful[: len(rows)] if len(useful) else np.arange(len(rows)))

    def _seeds(self, count: int, *draw: int) -> list[int]:
        return np.random.SeedSequence([self.job.settings.seed, *draw]).generate_state(count).tolist()

    def _roll_out(self, examples: list[Example], seeds: list[int], step: int) -> Rollout:
        job = self.job
        ends = end_tokens(self.policy.engine.model, job.encoder.tokenizer)
        sampling = Sampling(self.method.temperature, ends, self.method.top_p, self.method.top_k)
        absent = dict.fromkeys(sorted(set().union(*(data.columns for data in job.datasets))))
        examples = [replace(example, fields=absent | example.fields) for example in examples]
        began = time.perf_counter()
        with played(job, self.method, self.backend(self.policy, sampling), sampling, examples, seeds) as groups:
            seconds = time.perf_counter() - began
            rewards = compute_rewards(job.rewards, self.reward_models, groups, self._trainer_state(step))
        weighted = np.stack([reward.weight * rewards.by_name[reward.name] for reward in job.rewards])
        total = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
        return Rollout(groups, rewards, total, seconds)

    def _with_truncation(self, batches: list[MicroBatch]) -> list[MicroBatch]:
        """Only for a rollout's first update, when the policy still has the weights that the sampler used."""
        truncation = Truncation(self.method.top_p, self.method.top_k)
        return [replace(batch, truncation=truncation) for batch in batches] if truncation.drops_tokens else batches

    def _unmasked(self, rollout: Rollout) -> np.ndarray:
        return np.array([group.finished for group in rollout.groups]) | (not self.method.mask_truncated)

    def _advantages(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's advantage, and whether it has any gradient. [prompts, G]"""
        advantages, has_gradient = self.method.advantages(rollout.total)
        if self.policy.balance and not self.method.has_values:  # the balance loss needs no advantage
            has_gradient = has_gradient | (advantages == 0)
        return advantages, has_gradient & self._unmasked(rollout)

    def _with_gradient(self, rollout: Rollout) -> np.ndarray:
        """Whether rewards give a gradient. That takes an advantage, which a learnt value gives to any reward."""
        advantages, is_computed = self._advantages(rollout)
        return is_computed & ((advantages != 0) | self.method.has_values)

    def _trainer_state(self, step: int) -> TrainerState:
        """The `TrainerState` that reward functions receive, as in TRL."""
        rows = np.array([len(batch) for batch in self.job.steps]) / self.method.updates
        return TrainerState(
            epoch=float(rows[:step].sum()) / len(self.job.split.mixture),
            global_step=step,
            max_steps=len(self.job.steps),
            num_train_epochs=math.ceil(round(rows.sum() / len(self.job.split.mixture), 6)),
            train_batch_size=self.job.settings.batch_size * self.method.group_size,
            num_input_tokens_seen=int(sum(metrics["tokens_flat"] for metrics in self.history)),
            log_history=[dict(metrics) for metrics in self.history],
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
            is_world_process_zero=distributed.rank() == 0,
        )

    @torch.no_grad()
    def _batches(self, rollout: Rollout, advantages: np.ndarray, is_computed: np.ndarray) -> list[MicroBatch]:
        """Completions with no gradient are left out, and still count in every mean. The arrays are [prompts, G]."""
        lengths = rollout.lengths
        mean_scored = lengths[is_computed].mean() if is_computed.any() else lengths[0, 0]
        examples = [
            _example(rollout.groups[group], member, advantages[group, member], mean_scored)
            for group, member in np.argwhere(is_computed)
        ]
        if not examples:  # the optimiser still takes its step
            dummy = _example(rollout.groups[0], 0, 0.0, mean_scored)
            examples = [replace(dummy, numbers=dummy.numbers | {"weight": 0.0})]
        mean_lengths = {"completion": max(1, (lengths * self._unmasked(rollout)).sum()) / lengths.size}
        batches = [replace(batch, mean_lengths=mean_lengths) for batch in self.policy.split(examples)]
        if self.reference:
            batches = [replace(batch, reference=self.reference(batch)) for batch in batches]
        if self.method.has_values:
            for batch in batches:
                batch.per_token.update(self.method.targets(self.policy.score(batch)))
            _whiten(batches)
        return batches


def _example(group: Group, member: int, advantage: float, mean_scored: float) -> Example:
    """`mean_scored` is the mean number of scored tokens in the examples that the step computes."""
    episode = group.episodes[member]
    sequences = {
        f"completion_{index + 1}" if index else "completion": sequence
        for index, sequence in enumerate(episode.sequences)
    }
    sampled = [logprob for completion in episode.completions for logprob in completion.logprobs or ()]
    return Example(
        group.example.row,
        group.example.where,
        sequences,
        group.example.numbers | {"advantage": advantage, "mean_scored": mean_scored},
        {"sampled": np.array(sampled, np.float32)} if sampled else {},
    )


def _whiten(batches: list[MicroBatch]) -> None:
    """Whitens the advantages over all tokens of the rollout, on all ranks."""
    local = torch.cat([batch.per_token["advantages"][: 0 if batch.is_dummy else None] for batch in batches]).double()
    count, total, squares = distributed.all_reduce(
        torch.stack([torch.ones_like(local).sum(), local.sum(), local.square().sum()])
    )
    mean = total / count
    std = ((squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1) + 1e-8).sqrt()
    for batch in batches:
        batch.per_token["advantages"] = ((batch.per_token["advantages"] - mean) / std).float()
