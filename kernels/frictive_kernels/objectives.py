"""Each loss, written once, as a pure function of log-probabilities. The engine and the fused losses both call these."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, sigmoid
from torch.nn.functional import logsigmoid

from frictive_kernels.segments import segment_sums, to_tokens
from frictive_kernels.variants import (
    GRPO_LOSSES,
    LEVELS,
    REDUCTIONS,
    DPOLoss,
    GRPOLoss,
    Level,
    Reduction,
    check_dpo,
    one_of,
)

DISCOPOP_TEMPERATURE = 0.05


class Loss(NamedTuple):
    """What every loss returns. Call `.loss.backward()` to train on the mean over the examples.

    `losses` [B] has each example's loss, with gradients. Each of `metrics` is also [B], and has no gradient.
    """

    losses: Tensor
    metrics: dict[str, Tensor]

    @property
    def loss(self) -> Tensor:
        return self.losses.mean()

    def with_metrics(self, more: dict[str, Tensor]) -> "Loss":
        return Loss(self.losses, self.metrics | more)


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
        chosen, rejected = self.means
        return chosen - rejected

    @property
    def means(self) -> tuple[Tensor, Tensor]:
        """The mean log-ratio per token, of the chosen reply and of the rejected one."""
        return self.chosen / self.chosen_length.clamp(min=1), self.rejected / self.rejected_length.clamp(min=1)


@dataclass(frozen=True)
class Completions:
    """The M scored tokens of B completions, concatenated. `offsets` is [B + 1], and every other field is [M]."""

    logprobs: Tensor
    old: Tensor | None  # under the policy that sampled them; None if that is this one
    reference: Tensor | None
    advantages: Tensor
    offsets: Tensor


def faaf(conditioned: Pair | None, unconditioned: Pair | None, *, beta: float, reduction: Reduction = "mean") -> Loss:
    """(1 - β(ΔR + ΔR′))², where ΔR is the margin with the frictive state and ΔR′ without. An ablation omits one."""
    one_of("reduction", reduction, REDUCTIONS)
    pairs = {"_conditioned": conditioned, "_unconditioned": unconditioned}
    margins = {name: p.mean_margin if reduction == "mean" else p.margin for name, p in pairs.items() if p is not None}
    margins[""] = torch.stack(list(margins.values())).sum(0)
    return Loss((1 - beta * margins[""]).square(), preference_metrics(margins))


def dpo(pair: Pair, *, beta: float, loss: DPOLoss = "sigmoid", label_smoothing: float = 0.0) -> Loss:
    """DPO, and the variants of it whose loss depends on a single pair."""
    check_dpo(beta, loss, label_smoothing)
    chosen = beta * pair.chosen
    rejected = beta * pair.rejected
    margin = beta * pair.margin
    noise = label_smoothing
    match loss:
        case "sigmoid":
            losses = -logsigmoid(margin)
        case "sigmoid_norm":
            losses = -logsigmoid(beta * pair.mean_margin)
        case "hinge":
            losses = (1 - margin).relu()
        case "ipo":
            losses = (pair.mean_margin - 0.5 / beta).square()
        case "robust":
            losses = (noise * logsigmoid(-margin) - (1 - noise) * logsigmoid(margin)) / (1 - 2 * noise)
        case "exo_pair":  # KL from the policy's preference to the smoothed label
            won, lost = logsigmoid(margin), logsigmoid(-margin)
            losses = won.exp() * (won - math.log1p(-noise)) + lost.exp() * (lost - math.log(noise))
        case "nca_pair":
            losses = -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "sppo_hard":
            losses = (pair.chosen - 0.5 / beta).square() + (pair.rejected + 0.5 / beta).square()
        case "apo_zero":
            losses = sigmoid(-chosen) + sigmoid(rejected)
        case "apo_down":
            losses = sigmoid(chosen) + sigmoid(-margin)
        case "discopop":  # in logs, since exp(-margin) overflows where its weight is 0
            gate = margin / DISCOPOP_TEMPERATURE
            losses = (logsigmoid(gate) - margin).exp() - sigmoid(-gate) * logsigmoid(margin)
    return Loss(losses, _reward_metrics(chosen, rejected, margin))


def kto(logratios: Tensor, present: Tensor, kl: Tensor | None, *, beta: float, weights: tuple[float, float]) -> Loss:
    """The mean over a row's replies of weight · (1 - σ(±β(log-ratio - KL))). Without `kl` this is apo_zero_unpaired.

    `logratios` and `present` are [B, 2], for a desirable and an undesirable reply, and `kl` is [B].
    """
    baseline = torch.zeros_like(logratios[:, 0]) if kl is None else kl.detach().clamp(min=0)
    desirable, undesirable = logratios.unbind(1)
    gains = beta * torch.stack([desirable - baseline, baseline - undesirable], 1)
    fractions = present / present.sum(1, keepdim=True)
    terms = fractions * sigmoid(-gains)
    metrics = {"accuracy": (fractions * (gains > 0)).sum(1)} | ({} if kl is None else {"kl": baseline})
    return Loss(weights[0] * terms[:, 0] + weights[1] * terms[:, 1], metrics)


def simpo(pair: Pair, *, beta: float, gamma: float, label_smoothing: float = 0.0) -> Loss:
    """-log σ(r_w - r_l - γ), where a reward r is β times the mean log-probability. `pair` holds log π alone."""
    chosen, rejected = (beta * mean for mean in pair.means)
    margin = chosen - rejected
    losses = -(1 - label_smoothing) * logsigmoid(margin - gamma) - label_smoothing * logsigmoid(gamma - margin)
    return Loss(losses, _reward_metrics(chosen, rejected, margin))


def orpo(pair: Pair, sft_logprobs: Tensor, mean_length: Tensor | float, *, beta: float) -> Loss:
    """SFT's loss - β log σ(log odds_w - log odds_l), from mean log-probabilities. `pair` holds log π alone."""
    chosen, rejected = pair.means
    log_odds_ratio = _log_odds(chosen) - _log_odds(rejected)
    metrics = _reward_metrics(beta * chosen, beta * rejected, beta * (chosen - rejected))
    preference = Loss(-beta * logsigmoid(log_odds_ratio), metrics | {"log_odds_chosen": log_odds_ratio.detach()})
    return with_sft(preference, sft_logprobs, mean_length, weight=1.0)


def sft(logprobs: Tensor, mean_length: Tensor | float) -> Loss:
    """The SFT loss, from each sequence's summed log-probability [B].

    Its mean over examples weighs all tokens equally.
    """
    return Loss(-logprobs / mean_length, {})


def with_sft(result: Loss, logprobs: Tensor, mean_length: Tensor | float, *, weight: float) -> Loss:
    """Adds `weight` times SFT's loss to another."""
    imitation = sft(logprobs, mean_length).losses
    return Loss(result.losses + weight * imitation, result.metrics | {"sft_loss": imitation.detach()})


def bradley_terry(chosen: Tensor, rejected: Tensor, *, margin: Tensor | float = 0.0, centering: float = 0.0) -> Loss:
    """A reward model's loss, from the rewards of the chosen and the rejected replies. [B]"""
    losses = centering * (chosen + rejected).square() - logsigmoid(chosen - rejected - margin)
    return Loss(losses, preference_metrics({"": chosen - rejected}) | {"reward": (chosen + rejected).detach() / 2})


def grpo(
    tokens: Completions,
    *,
    beta: float,
    loss: GRPOLoss,
    clip: tuple[float, float],
    level: Level,
    mean_length: Tensor | float,
    max_length: int | None,
) -> Loss:
    """The clipped policy-gradient loss, plus β times the KL divergence from the reference.

    `mean_length` is the mean length of all the completions in the optimiser step.
    """
    one_of("loss", loss, GRPO_LOSSES)
    one_of("level", level, LEVELS)
    if beta and tokens.reference is None:
        raise ValueError("beta above 0 needs ref_logprobs")
    logprobs = tokens.logprobs
    advantages = tokens.advantages
    offsets = tokens.offsets
    low, high = clip
    lengths = offsets.diff().clamp(min=1)
    divisor = {"grpo": lengths, "dr_grpo": max_length}.get(loss, mean_length)
    if divisor is None:
        raise ValueError("dr_grpo needs max_length, the longest completion allowed")

    def mean(values: Tensor) -> Tensor:
        return segment_sums(values, offsets) / lengths

    logratio = logprobs - (logprobs.detach() if tokens.old is None else tokens.old)
    ratio = (logratio if level == "token" else to_tokens(mean(logratio), offsets, logratio.shape[0])).exp()
    if loss == "cispo":  # `high` is the cap itself here, as in TRL
        terms = -ratio.clamp(max=high).detach() * advantages * logprobs
        clipped = ratio > high
    else:
        unclipped_objective = ratio * advantages
        clipped_objective = ratio.clamp(1 - low, 1 + high) * advantages
        terms = -torch.minimum(unclipped_objective, clipped_objective)
        clipped = clipped_objective < unclipped_objective
    metrics = {"clipped": mean(clipped.float())}
    if tokens.reference is not None:
        gap = tokens.reference - logprobs
        kl = (gap.expm1() - gap) * logratio.exp()  # the ratio makes its gradient the true KL's
        terms = terms + beta * kl if beta else terms
        metrics["kl"] = mean(kl.detach())
    return Loss(segment_sums(terms, offsets) / divisor, metrics)


def ppo(
    tokens: Completions,
    values: Tensor,
    old_values: Tensor,
    returns: Tensor,
    *,
    clip: float,
    value_clip: float,
    value_weight: float,
    mean_length: float,
) -> Loss:
    """The clipped policy loss plus the clipped value loss, with every token weighed alike. The tensors are [M]."""
    policy = grpo(
        tokens, beta=0, loss="dapo", clip=(clip, clip), level="token", mean_length=mean_length, max_length=None
    )
    bounded = values.clamp(old_values - value_clip, old_values + value_clip)
    errors = torch.maximum((values - returns).square(), (bounded - returns).square()) / 2
    value_losses = segment_sums(errors, tokens.offsets) / mean_length
    return Loss(policy.losses + value_weight * value_losses, policy.metrics | {"value_loss": value_losses.detach()})


def gae(rewards: Tensor, values: Tensor, offsets: Tensor, *, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimates. A completion's value after its last token is 0. [M], [M], [B + 1] -> [M]"""
    left = to_tokens(offsets[1:], offsets, len(values)) - torch.arange(len(values), device=values.device)
    advantages = rewards + gamma * values.roll(-1) * (left > 1) - values
    for reach in (2**power for power in range(len(values).bit_length())):  # each round doubles the terms summed
        advantages = advantages + (gamma * lam) ** reach * advantages.roll(-reach) * (left > reach)
    return advantages


def preference_metrics(margins: dict[str, Tensor]) -> dict[str, Tensor]:
    """`margin` and `accuracy`, under each suffix."""
    metrics = {f"margin{suffix}": margin.detach() for suffix, margin in margins.items()}
    return metrics | {f"accuracy{suffix}": (margin > 0).float() for suffix, margin in margins.items()}


def _reward_metrics(chosen: Tensor, rejected: Tensor, margin: Tensor) -> dict[str, Tensor]:
    return preference_metrics({"": margin}) | {"chosen_reward": chosen.detach(), "rejected_reward": rejected.detach()}


def _log_odds(logprobs: Tensor) -> Tensor:
    """log(p / (1 - p)). It stays finite where p has been rounded to 1."""
    return logprobs - (-logprobs.clamp(max=-torch.finfo(logprobs.dtype).eps).expm1()).log()
