"""Every reward of a rollout, computed over all ranks."""

from dataclasses import dataclass

import numpy as np
import torch

from frictive.data import forms, friction
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.data.messages import Chat
from frictive.data.row import Row
from frictive.errors import RolloutError, UnusableRow
from frictive.rollout.rewards import Group, Reward, rate
from frictive.training import ranks
from frictive.training.policy import Policy


@dataclass(frozen=True)
class RewardModel:
    policy: Policy
    encoder: Encoder

    @torch.no_grad()
    def __call__(self, groups: list[Group]) -> np.ndarray:
        examples, rewards = [], np.full((len(groups), len(groups[0].texts)), np.nan)
        for index, (group, text) in enumerate((one, text) for one in groups for text in one.texts):
            prompt = group.example.fields["prompt"]
            if friction.has_state(Row("", group.example.fields)):  # a reward model learns from such rows without φ
                text = friction.spoken(text)
            plain = isinstance(prompt, str)
            row = (
                forms.TextReplies(prompt, {"": text})
                if plain
                else forms.ChatReplies(Chat(prompt), {"": forms.said(text)})
            )
            try:
                sequence = self.encoder.replies(row)[""].rated(self.encoder.pad)
            except UnusableRow as reason:
                raise RolloutError(
                    f"The reward model cannot rate a completion at {group.example.where}: {reason}."
                ) from None
            examples.append(Example(index, group.example.where, {"": sequence}))
        mine: dict[int, float] = {}
        for batch in self.policy.split(examples):
            scores = self.policy.score(batch).token_logprobs.tolist()
            mine |= {example.row: score for example, score in zip(batch.examples, scores, strict=True) if batch.counts}
        for share in ranks.gather(mine):
            rewards.flat[list(share)] = list(share.values())
        for group, values in zip(groups, rewards, strict=True):
            if not np.isfinite(values).all():
                raise RolloutError(f"The reward model's score is not finite at {group.example.where}.")
        return rewards


def rate_all(
    rewards: list[Reward], models: dict[str, RewardModel], groups: list[Group], step: int, steps: int
) -> dict[str, np.ndarray]:
    """Each is [groups, completions]. A function gets its rank's share of the groups, each whole."""
    results = {}
    for reward in rewards:
        if reward.name in models:
            results[reward.name] = models[reward.name](groups)
            continue
        outcome: np.ndarray | RolloutError
        try:
            mine = groups[ranks.rank() :: ranks.count()]
            outcome = rate(reward, mine, step, steps) if mine else np.empty((0, len(groups[0].texts)))
        except RolloutError as failure:
            outcome = failure
        results[reward.name] = np.empty((len(groups), len(groups[0].texts)))
        for rank, share in enumerate(ranks.gather(outcome)):
            if isinstance(share, RolloutError):
                raise share
            results[reward.name][rank :: ranks.count()] = share
    return results
