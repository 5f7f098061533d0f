"""Group Relative Policy Optimisation (Shao et al., 2024) and its variants, as TRL computes them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

import frictive_kernels as kernels
from frictive.errors import UserError
from frictive.methods.online import Online
from frictive.options import NonNegativeFloat, PositiveInt
from frictive_kernels.variants import GRPOLoss, Level

if TYPE_CHECKING:
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss

STD_FLOOR = 1e-4


@dataclass(frozen=True)
class GRPO(Online):
    """Raises the probability of the completions that earn more than the others of their prompt."""

    loss: GRPOLoss = "dapo"
    """The variant, by TRL's name."""
    epsilon_high: NonNegativeFloat | None = None
    """The upper clip, by default --epsilon. For cispo it is the cap on the ratio itself, such as 5."""
    ratio: Level = "token"
    """One importance ratio for each token, or for each sequence."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Whose standard deviation divides the advantages."""
    dynamic_sampling: bool = False
    """As in DAPO, a prompt whose completions all earn the same is replaced by another."""
    max_sampling_rounds: PositiveInt = 4
    """How often --dynamic-sampling may sample for one rollout, counting the first time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group_size < 2:
            raise UserError("GRPO compares completions, so --group-size must be 2 or more.")
        if self.loss == "cispo" and not (self.epsilon_high or 0) >= 1:
            raise UserError("cispo caps the ratio at --epsilon-high, which must be 1 or more, such as 5.")

    @property
    def sampling_rounds(self) -> int:
        return self.max_sampling_rounds if self.dynamic_sampling else 1

    def advantages(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scored = np.ma.masked_invalid(rewards)
        advantages = (scored - scored.mean(1, keepdims=True)) * (scored.ptp(1, keepdims=True) > 0)
        if self.scale_rewards != "none":
            advantages /= scored.std(1 if self.scale_rewards == "group" else None, ddof=1, keepdims=True) + STD_FLOOR
        return advantages.filled(0), (advantages.filled(0) != 0) | (self.beta > 0)

    def objective(self, scores: Scores) -> Loss:
        return kernels.objectives.grpo(
            self.completions(scores, scores.for_each_token(scores.numbers["advantage"]), scores.token_reference),
            beta=self.beta,
            loss=self.loss,
            clip=(self.epsilon, self.epsilon if self.epsilon_high is None else self.epsilon_high),
            level=self.ratio,
            mean_length=scores.mean_lengths["completion"],
            max_length=self.max_new_tokens,
        ).with_metrics(self.policy_metrics(scores))
