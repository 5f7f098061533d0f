"""Proximal Policy Optimisation (Schulman et al., 2017), with a value head on the policy's own pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

import frictive_kernels as kernels
from frictive.methods.online import Online
from frictive.options import NonNegativeFloat, PositiveFloat, Probability

if TYPE_CHECKING:
    from torch import Tensor

    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class PPO(Online):
    """Proximal Policy Optimisation: makes tokens more likely when the reward that follows them is higher than a learnt
    value head predicted."""

    beta: NonNegativeFloat = 0.02
    """The weight of the KL penalty, which is subtracted from each token's reward. With 0, no reference is needed."""
    gamma: Probability = 1.0
    """The discount factor for future rewards."""
    gae_lambda: Probability = 0.95
    """The λ of generalised advantage estimation (GAE)."""
    value_weight: NonNegativeFloat = 0.1
    """The weight of the value head's loss."""
    value_clip: PositiveFloat = 0.2
    """In the value loss, each prediction is clipped to within this distance of its value at sampling time."""

    has_values = True
    balances_experts = False

    def advantages(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards themselves, with no baseline. `targets` subtracts the learnt one, token by token."""
        return np.nan_to_num(rewards), ~np.isnan(rewards)

    def targets(self, scores: Scores) -> dict[str, Tensor]:
        assert scores.token_values is not None
        offsets = scores.sequence_offsets
        values = scores.token_values
        reference = scores.token_reference
        rewards = (
            values.new_zeros(len(values)) if reference is None else self.beta * (reference - scores.token_logprobs)
        )
        rewards[offsets[1:] - 1] += scores.numbers["advantage"]
        advantages = kernels.objectives.gae(rewards, values, offsets, gamma=self.gamma, lam=self.gae_lambda)
        return {"advantages": advantages, "returns": advantages + values, "values": values}

    def objective(self, scores: Scores) -> Loss:
        assert scores.token_values is not None
        fixed = scores.per_token
        return kernels.objectives.ppo(
            self.completions(scores, fixed["advantages"], scores.token_reference),
            scores.token_values,
            fixed["values"],
            fixed["returns"],
            clip=self.epsilon,
            value_clip=self.value_clip,
            value_weight=self.value_weight,
            mean_length=scores.mean_lengths["completion"],
        ).with_metrics(self.policy_metrics(scores))
