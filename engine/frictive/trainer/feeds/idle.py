"""Detects rollouts that give no gradient, reports why, and stops a run that cannot learn."""

from frictive.console import console
from frictive.errors import RolloutError, UserError
from frictive.methods.online import Online, WeightedReward
from frictive.trainer.loop import Metrics

TRIAL = 3  # rollouts. So short a run tries a command out, and may well have every completion cut off.
UNRATED = "every reward was None for every completion. Check the rewards, and the columns that they read"
LONGER = "raise --max-new-tokens, or --max-length for episodes of several turns"
MASKED = f"every completion was cut off, and --mask-truncated masks them all. To have some finish, {LONGER}"
EQUAL = "the completions of each prompt all earned the same. Check the rewards, or raise --group-size or --temperature"
EQUAL_AND_CUT_OFF = f"{EQUAL}. Every completion was also cut off. If the rewards need its end, {LONGER}"


def check(method: Online, rewards: list[WeightedReward], history: list[Metrics], *, is_last: bool) -> None:
    """`history` has the metrics of every step so far, and ends with a rollout's last update."""
    rollouts = history[:: method.updates]
    limit = method.max_idle_rollouts
    if len(rollouts) == limit or (is_last and len(rollouts) < limit):
        for reward in rewards:
            if not any(f"reward_{reward.name}" in metrics for metrics in rollouts):
                console.print(f"The reward {reward.name} has been None for every completion so far.")
    streak = next((count for count, metrics in enumerate(reversed(rollouts)) if not _is_idle(metrics)), len(rollouts))
    if not streak:
        return
    causes = [_cause(method, metrics) for metrics in rollouts[-streak:]]
    cause = causes[-1]
    if streak == 1 or cause != causes[-2]:
        console.print(f"Step {len(history)} learns nothing from its rewards: {cause}.")
    # Equal rewards may be chance, or a task that is solved. No reward at all, or a mask over everything, is neither.
    is_blocked = set(causes) <= {UNRATED, MASKED}
    has_learnt = streak < len(rollouts)
    is_cut_off = streak > TRIAL and set(causes) == {EQUAL_AND_CUT_OFF}
    if not has_learnt and (streak >= limit or (is_last and (is_blocked or is_cut_off))):
        patience = " If rewards are only rare, raise --max-idle-rollouts." if streak >= limit and not is_blocked else ""
        raise UserError(f"The run has learnt nothing in {streak} rollouts, and saves no model: {cause}.{patience}")
    if is_blocked and streak >= limit and not is_last:
        raise RolloutError(
            f"The last {streak} rollouts gave no gradient: {cause}. To continue anyway, raise --max-idle-rollouts."
        )
    if is_last and not has_learnt:
        console.print("No step of this run had a gradient from its rewards, so the model has learnt nothing.")


def _is_idle(metrics: Metrics) -> bool:
    return metrics.get("with_gradient") == 0


def _cause(method: Online, metrics: Metrics) -> str:
    if "reward" not in metrics:
        return UNRATED
    if metrics["truncated"] < 1:
        return EQUAL
    return MASKED if method.mask_truncated else EQUAL_AND_CUT_OFF
