"""Every reward of a rollout, computed over all ranks."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from frictive import distributed
from frictive.data import friction
from frictive.data.chat.dialects import read_message
from frictive.data.chat.messages import Chat
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.data.row import Row
from frictive.errors import RolloutError, UnusableRow, UserCodeError
from frictive.methods.online import WeightedReward
from frictive.methods.reward import reward_model_input
from frictive.rollout.episodes.episode import Episode
from frictive.rollout.rewards.calling import Rated, RewardFailure, rate
from frictive.rollout.rewards.group import Group
from frictive.trainer.policy import Policy
from frictive.trainer.storage import digests


@dataclass(frozen=True)
class RewardModel:
    policy: Policy
    encoder: Encoder

    @torch.no_grad()
    def __call__(self, groups: list[Group]) -> np.ndarray:
        """The reward of each completion. [prompts, G]"""
        episodes = [(group, episode) for group in groups for episode in group.episodes]
        examples = [self._encode(index, group, episode) for index, (group, episode) in enumerate(episodes)]
        local: dict[int, float] = {}
        for batch in self.policy.split(examples):
            scores = self.policy.score(batch).token_logprobs.tolist()
            if not batch.is_dummy:
                local |= {example.row: score for example, score in zip(batch.examples, scores, strict=True)}
        rewards = np.full((len(groups), len(groups[0].episodes)), np.nan)
        for shard in distributed.all_gather(local):
            rewards.flat[list(shard)] = list(shard.values())
        for group, values in zip(groups, rewards, strict=True):
            if not np.isfinite(values).all():
                raise RolloutError(f"The reward model's score is not finite at {group.example.where}.")
        return rewards

    def _encode(self, index: int, group: Group, episode: Episode) -> Example:
        """The whole conversation, through the last reply."""
        where = group.example.where
        earlier = [message for given in episode.messages[:-1] for message in read_message(given, where)]
        prompt = episode.prompt if isinstance(episode.prompt, str) else Chat(episode.prompt + earlier)
        text = episode.replies[-1].text
        if friction.has_state(Row("", group.example.fields)):  # a reward model learns from such rows without φ
            text = friction.spoken(text)
        try:
            sequence = reward_model_input(self.encoder, prompt, text)
        except UnusableRow as reason:
            raise RolloutError(f"The reward model cannot rate a completion at {where}: {reason}.") from None
        return Example(index, where, {"": sequence})


@dataclass(frozen=True)
class RolloutRewards:
    by_name: dict[str, np.ndarray]  # each [groups, completions], NaN where it does not apply
    metrics: dict[str, list[float]]  # what the functions gave to `log_metric`
    columns: dict[str, list[Any]]  # what they gave to `log_extra`, which starts with the first group


def compute_rewards(
    rewards: list[WeightedReward], models: dict[str, RewardModel], groups: list[Group], trainer_state: Any
) -> RolloutRewards:
    """A function gets its rank's shard of the groups. No group is split."""
    shape = len(groups), len(groups[0].episodes)
    values = {
        reward.name: models[reward.name](groups) if reward.name in models else np.empty(shape) for reward in rewards
    }
    functions = [reward for reward in rewards if reward.name not in models]
    local_groups = groups[distributed.rank() :: distributed.world_size()]
    outcome: dict[str, Rated] | RewardFailure
    try:
        outcome = rate(functions, local_groups, trainer_state) if local_groups else {}
    except RewardFailure as failure:
        outcome = failure
    logged: dict[str, list[float]] = defaultdict(list)
    columns: dict[str, list[Any]] = {}
    for rank, shard in enumerate(distributed.all_gather(outcome)):
        if isinstance(shard, RewardFailure):
            raise _blamed(shard, functions)
        for name, rated in shard.items():
            values[name][rank :: distributed.world_size()] = rated.values
            columns |= rated.columns if rank == 0 else {}
            for metric, numbers in rated.metrics.items():
                logged[metric] += numbers
    return RolloutRewards(values, dict(logged), columns)


def _blamed(failure: RewardFailure, functions: list[WeightedReward]) -> UserCodeError:
    """A reward with no file of its own may be a part of the method."""
    reward = next(reward for reward in functions if reward.name == failure.reward_name)
    parts = (digests.reward_part(reward.name), *(() if reward.digests else (digests.METHOD,)))
    return UserCodeError(str(failure), parts)
