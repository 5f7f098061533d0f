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
    """Group Relative Policy Optimisation: samples several completions for each prompt, and makes those with
    above-average rewards more likely."""

    loss: GRPOLoss = "dapo"
    """The variant of the loss, named as in TRL's loss_type."""
    epsilon_high: NonNegativeFloat | None = None
    """Clip the ratio above at 1 plus this value, which by default is --epsilon. With the loss cispo, it is the cap on
    the ratio itself, such as 5."""
    ratio: Level = "token"
    """Whether the importance ratio is computed for each token or for each whole completion."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide the advantages by the standard deviation of the group's rewards, of the batch's, or not at all."""
    dynamic_sampling: bool = False
    """Replace any prompt whose completions all get the same reward, since it gives no gradient. This is from DAPO."""
    max_sampling_rounds: PositiveInt = 4
    """The most rounds of sampling that --dynamic-sampling may take to fill a batch, including the first."""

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
