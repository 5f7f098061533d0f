"""Preference and RL losses, computed from the final hidden states without holding all the logits.

Each takes a padded batch of N sequences: `hidden` [N, T, H], the head's `weight` [V, H], and `targets` [N, T], which
are already shifted and are -100 where a token is not scored. B is the number of examples. Each returns a `Loss`.
"""

from typing import TypedDict, Unpack

import torch
from torch import Tensor

from frictive_kernels import objectives
from frictive_kernels.logprobs import UNSCORED, Scored, check_device, score
from frictive_kernels.objectives import Completions, Loss, Pair
from frictive_kernels.segments import segment_sums
from frictive_kernels.variants import DPOLoss, GRPOLoss, Level, Reduction


class HeadOptions(TypedDict, total=False):
    """The options of `linear_logprobs`, which every loss takes.

    `entropy` adds each example's mean entropy to the metrics.
    """

    bias: Tensor | None
    temperature: float
    softcap: float | None
    entropy: bool
    max_memory: int


def fused_faaf_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ref_logprobs: Tensor,
    beta: float = 1.0,
    *,
    reduction: Reduction = "mean",
    **head: Unpack[HeadOptions],
) -> Loss:
    """The FAAF loss, (1 - β(ΔR + ΔR′))², where ΔR is the margin with the frictive state and ΔR′ is the one without.

    `hidden` [4B, T, H] and `targets` [4B, T] hold four blocks of B sequences: chosen with the frictive state, rejected
    with it, chosen without it, and rejected without it. `ref_logprobs` is the reference's, per token [4B, T] or summed
    [4B]. `reduction` says whether a sequence's log-ratio is the mean or the sum over its scored tokens.
    """
    (conditioned, unconditioned), metrics = _pairs(2, hidden, weight, targets, ref_logprobs, head)
    return objectives.faaf(conditioned, unconditioned, beta=beta, reduction=reduction).with_metrics(metrics)


def fused_dpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ref_logprobs: Tensor,
    beta: float = 0.1,
    *,
    loss: DPOLoss = "sigmoid",
    label_smoothing: float = 0.0,
    **head: Unpack[HeadOptions],
) -> Loss:
    """The DPO loss, or the variant that `loss` names as TRL's `loss_type` does.

    `hidden` [2B, T, H] and `targets` [2B, T] hold the B chosen sequences, and then the B rejected ones. `ref_logprobs`
    is the reference's, per token [2B, T] or summed [2B].
    """
    [pair], metrics = _pairs(1, hidden, weight, targets, ref_logprobs, head)
    return objectives.dpo(pair, beta=beta, loss=loss, label_smoothing=label_smoothing).with_metrics(metrics)


def fused_ipo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ref_logprobs: Tensor,
    beta: float = 0.1,
    **head: Unpack[HeadOptions],
) -> Loss:
    """The IPO loss, on the same inputs as `fused_dpo_loss`. As in TRL, the margin compares per-token means."""
    return fused_dpo_loss(hidden, weight, targets, ref_logprobs, beta, loss="ipo", **head)


def fused_kto_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    ref_logprobs: Tensor,
    labels: Tensor,
    kl: Tensor | None,
    beta: float = 0.1,
    *,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    **head: Unpack[HeadOptions],
) -> Loss:
    """The KTO loss, on N unpaired replies: `hidden` [N, T, H] and `targets` [N, T].

    `labels` [N] is true for a desirable reply. `ref_logprobs` is the reference's, per token [N, T] or summed [N]. `kl`
    is KTO's scalar baseline: the mean summed log-ratio of replies that are put after other rows' prompts. With
    `kl=None`, this is TRL's apo_zero_unpaired loss.
    """
    _check_batch(1, hidden, ref_logprobs=ref_logprobs)
    check_device(hidden, labels=labels, kl=kl)
    if labels.shape != hidden.shape[:1] or (kl is not None and kl.dim()):
        raise ValueError(f"labels must be {[*hidden.shape[:1]]}, and kl a scalar")
    scored = score(hidden, weight, targets, **head)
    _, offsets = _segments(targets)
    logratios = _logratios(scored, offsets, ref_logprobs)
    result = objectives.kto(
        logratios[:, None].expand(-1, 2),
        torch.stack([labels != 0, labels == 0], 1),
        None if kl is None else kl.float().expand(labels.shape),
        beta=beta,
        weights=(desirable_weight, undesirable_weight),
    ).with_metrics({"reward": beta * logratios.detach()})
    return result.with_metrics(_entropy(scored, offsets, 1) if head.get("entropy") else {})


def fused_simpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    beta: float = 0.1,
    *,
    simpo_gamma: float = 0.5,
    label_smoothing: float = 0.0,
    **head: Unpack[HeadOptions],
) -> Loss:
    """The SimPO loss, which needs no reference.

    `hidden` [2B, T, H] and `targets` [2B, T] hold the B chosen sequences, and then the B rejected ones.
    """
    [pair], metrics = _pairs(1, hidden, weight, targets, None, head)
    return objectives.simpo(pair, beta=beta, gamma=simpo_gamma, label_smoothing=label_smoothing).with_metrics(metrics)


def fused_orpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    beta: float = 0.1,
    *,
    sft_targets: Tensor | None = None,
    **head: Unpack[HeadOptions],
) -> Loss:
    """The ORPO loss, which needs no reference.

    `hidden` [2B, T, H] and `targets` [2B, T] hold the B chosen sequences, and then the B rejected ones. `sft_targets`
    [B, T] adds targets to the chosen sequences, for the SFT term only. To match TRL, pass the prompts' targets.
    """
    _check_batch(2, hidden)
    check_device(hidden, sft_targets=sft_targets)
    all_targets = targets
    if sft_targets is not None:
        chosen, rejected = targets.chunk(2)
        if sft_targets.shape != chosen.shape:
            raise ValueError(f"sft_targets must be {[*chosen.shape]}, not {[*sft_targets.shape]}")
        all_targets = torch.cat([chosen.where(chosen != UNSCORED, sft_targets), rejected])
    scored = score(hidden, weight, all_targets, **head)
    all_lengths, offsets = _segments(all_targets)
    in_reply = targets != UNSCORED
    replies = segment_sums(scored.logprobs * _at_scored(in_reply, scored), offsets)
    result = objectives.orpo(
        Pair(*replies.chunk(2), *in_reply.sum(1).chunk(2)),
        segment_sums(scored.logprobs, offsets).chunk(2)[0],
        _mean_length(all_lengths.chunk(2)[0]),
        beta=beta,
    )
    return result.with_metrics(_entropy(scored, offsets, 2) if head.get("entropy") else {})


def fused_grpo_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    advantages: Tensor,
    old_logprobs: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    beta: float = 0.0,
    *,
    loss: GRPOLoss = "dapo",
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
    level: Level = "token",
    max_length: int | None = None,
    **head: Unpack[HeadOptions],
) -> Loss:
    """The GRPO loss, or the variant that `loss` names as TRL's `loss_type` does, on N completions.

    `hidden` is [N, T, H] and `targets` is [N, T]. `advantages` is per completion [N] or per token [N, T].
    `old_logprobs` [N, T] comes from the policy that sampled, and without it the importance ratio is 1. `ref_logprobs`
    [N, T] is needed if `beta` is above 0. `max_length` is the longest completion allowed, and only dr_grpo needs it.
    """
    _check_batch(1, hidden, advantages=advantages)
    _check_batch(1, hidden, per_token=True, old_logprobs=old_logprobs, ref_logprobs=ref_logprobs)
    scored = score(hidden, weight, targets, **head)
    lengths, offsets = _segments(targets)
    advantages = advantages[:, None].expand(targets.shape) if advantages.dim() == 1 else advantages
    old, reference = (None if given is None else _at_scored(given, scored) for given in (old_logprobs, ref_logprobs))
    result = objectives.grpo(
        Completions(scored.logprobs, old, reference, _at_scored(advantages, scored), offsets),
        beta=beta,
        loss=loss,
        clip=(epsilon, epsilon if epsilon_high is None else epsilon_high),
        level=level,
        mean_length=_mean_length(lengths),
        max_length=max_length,
    )
    return result.with_metrics(_entropy(scored, offsets, 1) if head.get("entropy") else {})


def _pairs(
    num_pairs: int, hidden: Tensor, weight: Tensor, targets: Tensor, reference: Tensor | None, head: HeadOptions
) -> tuple[list[Pair], dict[str, Tensor]]:
    _check_batch(2 * num_pairs, hidden, ref_logprobs=reference)
    scored = score(hidden, weight, targets, **head)
    lengths, offsets = _segments(targets)
    logratios = _logratios(scored, offsets, reference).view(num_pairs, 2, -1)  # [pairs, chosen or rejected, B]
    lengths = lengths.view(num_pairs, 2, -1)
    pairs = [Pair(logratios[i, 0], logratios[i, 1], lengths[i, 0], lengths[i, 1]) for i in range(num_pairs)]
    return pairs, _entropy(scored, offsets, 2 * num_pairs) if head.get("entropy") else {}


def _logratios(scored: Scored, offsets: Tensor, reference: Tensor | None) -> Tensor:
    """Each sequence's sum of log π - log π_ref, or of log π alone. [N]"""
    if reference is not None and reference.dim() == 1:
        return segment_sums(scored.logprobs, offsets) - reference.detach().float()
    return segment_sums(scored.logprobs, offsets, None if reference is None else _at_scored(reference, scored))


def _mean_length(lengths: Tensor) -> Tensor:
    return lengths.sum().clamp(min=1) / lengths.shape[0]


def _segments(targets: Tensor) -> tuple[Tensor, Tensor]:
    lengths = (targets != UNSCORED).sum(1)
    return lengths, torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _at_scored(constants: Tensor, scored: Scored) -> Tensor:
    """Values at ignored positions (target -100) are not read."""
    return constants.detach().reshape(-1)[scored.indices].float()


def _entropy(scored: Scored, offsets: Tensor, branches: int) -> dict[str, Tensor]:
    sums = segment_sums(scored.entropy.detach(), offsets)
    lengths = offsets.diff()
    return {"entropy": sums.view(branches, -1).sum(0) / lengths.view(branches, -1).sum(0).clamp(min=1)}


def _check_batch(branches: int, hidden: Tensor, per_token: bool = False, **constants: Tensor | None) -> None:
    if hidden.dim() != 3 or not hidden.shape[0] or hidden.shape[0] % branches:
        raise ValueError(f"hidden must be [{branches if branches > 1 else ''}B, T, H], not {[*hidden.shape]}")
    shapes = [hidden.shape[:2]] if per_token else [hidden.shape[:2], hidden.shape[:1]]
    for name, tensor in constants.items():
        if tensor is not None and tensor.shape not in shapes:
            raise ValueError(f"{name} must be {' or '.join(str([*s]) for s in shapes)}, not {[*tensor.shape]}")
    check_device(hidden, **constants)
