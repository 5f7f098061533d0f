"""Each loss, written once, as a pure function of log-ratios. The engine and the fused losses both call these."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

Reduction = Literal["mean", "sum"]


class Loss(NamedTuple):
    """Per-example losses [B], with gradients, and per-example metrics [B], without."""

    losses: Tensor
    metrics: dict[str, Tensor]

    @property
    def loss(self) -> Tensor:
        return self.losses.mean()


@dataclass(frozen=True)
class Pair:
    """log π - log π_ref of a chosen and a rejected reply, summed over their scored tokens. Each field is [B]."""

    chosen: Tensor
    rejected: Tensor
    chosen_length: Tensor
    rejected_length: Tensor

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected

    @property
    def mean_margin(self) -> Tensor:
        """The margin between the two means per token."""
        return self.chosen / self.chosen_length.clamp(min=1) - self.rejected / self.rejected_length.clamp(min=1)


def faaf(conditioned: Pair | None, unconditioned: Pair | None, *, beta: float, reduction: Reduction = "mean") -> Loss:
    """(1 - β(ΔR + ΔR′))², where ΔR is the margin with the frictive state and ΔR′ without. An ablation omits one."""
    pairs = {"_conditioned": conditioned, "_unconditioned": unconditioned}
    margins = {name: p.mean_margin if reduction == "mean" else p.margin for name, p in pairs.items() if p is not None}
    margins[""] = torch.stack(list(margins.values())).sum(0)
    return Loss((1 - beta * margins[""]).square(), preference_metrics(margins))


def preference_metrics(margins: dict[str, Tensor]) -> dict[str, Tensor]:
    """`margin` and `accuracy`, under each suffix."""
    metrics = {f"margin{suffix}": margin.detach() for suffix, margin in margins.items()}
    return metrics | {f"accuracy{suffix}": (margin > 0).float() for suffix, margin in margins.items()}
