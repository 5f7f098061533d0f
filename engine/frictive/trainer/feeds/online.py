"""Steps from the policy's own completions."""

import math
import os
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerState

from frictive import distributed
from frictive.data.dataset import Dataset
from frictive.data.example import Example, TokenSequence
from frictive.methods.online import Online
from frictive.rollout.ends import end_tokens
from frictive.rollout.rewards.group import Group
from frictive.rollout.sampling import Completion, Key, Request, Sampling
from frictive.trainer.feeds import generation, idle
from frictive.trainer.feeds.rewards import RewardModel, RolloutRewards, compute_rewards
from frictive.trainer.job import Job
from frictive.trainer.loop import Loop, Metrics, Step
from frictive.trainer.policy import MicroBatch, Policy
from frictive.trainer.storage import digests, resuming
from frictive.trainer.storage.folder import METRICS, Folder

EVALUATION = 2**31  # stands for the step in the seeds, so that every evaluation has the same draws
LOOP_METRICS = (
    *("step", "loss", "grad_norm", "learning_rate", "tokens_flat", "tokens_computed", "reward", "with_gradient"),
    *("kl", "clipped", "sampler_gap", "value_loss", "seconds", "tokens_per_second", "share_of_peak_flops"),
    *("peak_memory_bytes", "aux_loss"),
)


@dataclass(frozen=True)
class _Rollout:
    groups: list[Group]
    rewards: RolloutRewards
    total: np.ndarray  # [prompts, G], NaN where no reward applies

    @property
    def lengths(self) -> np.ndarray:
        """Of the completions, in tokens. [prompts, G]"""
        return np.array([[len(completion.tokens) for completion in group.completions] for group in self.groups])

    @property
    def metrics(self) -> Metrics:
        named = {"reward": self.total} | {f"reward_{name}": values for name, values in self.rewards.by_name.items()}
        own = {name: float(np.nanmean(values)) for name, values in named.items() if not np.isnan(values).all()} | {
            "completion_length": float(np.mean(self.lengths)),
            "truncated": 1 - float(np.mean([group.finished for group in self.groups])),
        }
        return own | _without_clashes(self.rewards.metrics, {*own, *named, *LOOP_METRICS})

    @property
    def samples(self) -> list[dict[str, Any]]:
        """The first group."""
        example = self.groups[0].example
        samples = []
        for index, text in enumerate(self.groups[0].texts):
            rewards = {name: values[0, index].item() for name, values in self.rewards.by_name.items()}
            own = {"where": example.where, "prompt": example.fields["prompt"], "completion": text}
            own["rewards"] = {name: None if math.isnan(value) else value for name, value in rewards.items()}
            logged = {name: column[index] for name, column in self.rewards.columns.items()}
            samples.append(own | _without_clashes(logged, {"step", *own}))
        return samples


@dataclass(frozen=True)
class OnlineFeed:
    job: Job
    method: Online
    policy: Policy
    backend: generation.Backend
    reward_models: dict[str, RewardModel]
    reference: Callable[[MicroBatch], Tensor] | None
    folder: Folder
    history: list[Metrics] = field(default_factory=list)  # the metrics of each step so far

    def steps(self, done: int) -> Iterator[Step]:
        last = len(self.job.steps)
        for first in range(done, last, self.method.updates):
            prompts = [self.job.data[row] for row in self.job.steps[first]]
            rollout = self._roll_out(prompts, draw=first, step=first)
            advantages, has_gradient = self.method.advantages(rollout.total)
            if self.policy.balance and not self.method.has_values:  # the balance loss needs no advantage
                has_gradient = has_gradient | (advantages == 0)
            unmasked = np.array([group.finished for group in rollout.groups]) | (not self.method.mask_truncated)
            batches = self._batches(rollout, advantages, has_gradient, unmasked)
            # With no advantage, only the KL penalty is left. A learnt value gives any reward an advantage.
            with_gradient = has_gradient & unmasked & ((advantages != 0) | self.method.has_values)
            metrics = rollout.metrics | {"with_gradient": float(with_gradient.mean())}
            updates = min(self.method.updates, last - first)
            for update in range(updates):
                samples = [] if update else rollout.samples
                yield Step(batches, rollout.total.size, metrics, samples, resumable=update == updates - 1)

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

    def evaluate(self, data: Dataset, loop: Loop) -> Metrics:
        return self._roll_out(list(data), EVALUATION, len(self.history)).metrics

    def _roll_out(self, examples: list[Example], draw: int, step: int) -> _Rollout:
        method = self.method
        tokenizer = self.job.encoder.tokenizer
        ends = end_tokens(self.policy.engine.model, tokenizer)
        sampling = Sampling(method.temperature, ends)
        seeds = np.random.SeedSequence([self.job.settings.seed, draw]).generate_state(len(examples)).tolist()
        prompts = [example.sequences["prompt"].tokens for example in examples]
        groups = []
        absent = dict.fromkeys(sorted(set().union(*(data.columns for data in self.job.datasets))))
        for example, completions in zip(examples, self._sample(prompts, seeds, sampling), strict=True):
            example = replace(example, fields=absent | example.fields)
            groups.append(Group.decoded(example, completions, tokenizer, ends))
        rewards = compute_rewards(self.job.rewards, self.reward_models, groups, self._trainer_state(step))
        weighted = np.stack([reward.weight * rewards.by_name[reward.name] for reward in self.job.rewards])
        return _Rollout(groups, rewards, np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0)))

    def _sample(self, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling) -> list[list[Completion]]:
        size = self.method.group_size
        requests = [
            Request(Key(group * size + index), prompts[group], seeds[group], index, self.method.max_new_tokens)
            for group in range(distributed.rank(), len(prompts), distributed.world_size())
            for index in range(size)
        ]
        finished: dict[Key, Completion] = {}
        with self.backend(self.policy, sampling) as sampler:
            sampler.submit(requests)
            while len(finished) < len(requests):
                for key, completion in sampler.step().items():
                    finished[key] = completion
                    sampler.release(key.episode)
        for shard in distributed.all_gather(finished):
            finished |= shard
        return [[finished[Key(group * size + index)] for index in range(size)] for group in range(len(prompts))]

    def _trainer_state(self, step: int) -> TrainerState:
        """For reward functions, which TRL gives one."""
        rows = np.array([len(batch) for batch in self.job.steps]) / self.method.updates
        return TrainerState(
            epoch=float(rows[:step].sum()) / len(self.job.data),
            global_step=step,
            max_steps=len(self.job.steps),
            num_train_epochs=math.ceil(round(rows.sum() / len(self.job.data), 6)),
            train_batch_size=self.job.settings.batch_size * self.method.group_size,
            num_input_tokens_seen=int(sum(metrics["tokens_flat"] for metrics in self.history)),
            log_history=[dict(metrics) for metrics in self.history],
            is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
            is_world_process_zero=distributed.rank() == 0,
        )

    @torch.no_grad()
    def _batches(
        self, rollout: _Rollout, advantages: np.ndarray, has_gradient: np.ndarray, unmasked: np.ndarray
    ) -> list[MicroBatch]:
        """Completions with no gradient are left out, and still count in every mean. The arrays are [prompts, G]."""
        lengths = rollout.lengths
        examples = [
            _example(rollout.groups[group], member, advantages[group, member])
            for group, member in np.argwhere(has_gradient & unmasked)
        ]
        if not examples:  # the optimiser still takes its step
            dummy = _example(rollout.groups[0], 0, 0.0)
            examples = [replace(dummy, numbers=dummy.numbers | {"weight": 0.0})]
        mean_lengths = {"completion": max(1, (lengths * unmasked).sum()) / lengths.size}
        batches = [replace(batch, mean_lengths=mean_lengths) for batch in self.policy.split(examples)]
        if self.reference:
            batches = [replace(batch, reference=self.reference(batch)) for batch in batches]
        if self.method.has_values:
            for batch in batches:
                batch.per_token.update(self.method.targets(self.policy.score(batch)))
            _whiten(batches)
        return batches


def _without_clashes(logged: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """What a reward function logs never replaces a figure of the run's own."""
    return {f"logged_{name}" if name in ours or name.startswith("eval_") else name: v for name, v in logged.items()}


def _example(group: Group, member: int, advantage: float) -> Example:
    prompt = group.example.sequences["prompt"].tokens
    completion = group.completions[member]
    tokens = np.concatenate([prompt, np.array(completion.tokens, np.int32)])
    return Example(
        group.example.row,
        group.example.where,
        {"completion": TokenSequence(tokens, np.arange(len(tokens)) >= len(prompt))},
        group.example.numbers | {"advantage": advantage},
        {} if completion.logprobs is None else {"sampled": np.array(completion.logprobs, np.float32)},
    )


def _whiten(batches: list[MicroBatch]) -> None:
    """The advantages, over all tokens of the rollout on all ranks."""
    local = torch.cat([batch.per_token["advantages"][: 0 if batch.is_dummy else None] for batch in batches]).double()
    count, total, squares = distributed.all_reduce(
        torch.stack([torch.ones_like(local).sum(), local.sum(), local.square().sum()])
    )
    mean = total / count
    std = ((squares - total * mean).clamp(min=0) / (count - 1).clamp(min=1) + 1e-8).sqrt()
    for batch in batches:
        batch.per_token["advantages"] = ((batch.per_token["advantages"] - mean) / std).float()
