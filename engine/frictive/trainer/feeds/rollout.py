"""Groups of episodes with their rewards, and what a run reports of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from frictive.console import console
from frictive.methods.online import Online
from frictive.rollout.episodes.episode import Episode
from frictive.rollout.episodes.session import thread_advice
from frictive.rollout.rewards.group import Group
from frictive.trainer.feeds.rewards import RolloutRewards
from frictive.trainer.loop import Metrics

LOOP_METRICS = (
    *("step", "loss", "grad_norm", "learning_rate", "tokens_flat", "tokens_computed", "reward", "with_gradient"),
    *("kl", "clipped", "sampler_gap", "value_loss", "seconds", "tokens_per_second", "share_of_peak_flops"),
    *("peak_memory_bytes", "entropy", "reward_std", "sampling_seconds", "aux_loss"),
)


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]
    rewards: RolloutRewards
    total: np.ndarray  # [prompts, G], NaN where no reward applies
    sampling_seconds: float  # with the waits for tools and environments, and without the rewards

    @classmethod
    def joined(cls, parts: list["Rollout"]) -> "Rollout":
        first = parts[0].rewards
        by_name = {name: np.concatenate([part.rewards.by_name[name] for part in parts]) for name in first.by_name}
        logged: dict[str, list[float]] = {}
        for part in parts:
            for name, values in part.rewards.metrics.items():
                logged.setdefault(name, []).extend(values)
        return cls(
            [group for part in parts for group in part.groups],
            RolloutRewards(by_name, logged, first.columns),
            np.concatenate([part.total for part in parts]),
            sum(part.sampling_seconds for part in parts),
        )

    def only(self, indices: np.ndarray) -> "Rollout":
        """These groups, without what the rewards logged."""
        rewards = RolloutRewards({name: values[indices] for name, values in self.rewards.by_name.items()}, {}, {})
        groups = [self.groups[index] for index in indices]
        return replace(self, groups=groups, rewards=rewards, total=self.total[indices])

    @property
    def episodes(self) -> list[Episode]:
        return [episode for group in self.groups for episode in group.episodes]

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens that the policy drew in each episode. [prompts, G]"""
        return np.array([len(episode.tokens) for episode in self.episodes]).reshape(self.total.shape)

    def metrics(self, method: Online) -> Metrics:
        episodes = self.episodes
        named = {"reward": self.total} | {f"reward_{name}": values for name, values in self.rewards.by_name.items()}
        own = {name: float(np.nanmean(values)) for name, values in named.items() if not np.isnan(values).all()}
        if len(rated := self.total[~np.isnan(self.total)]):
            own["reward_std"] = float(rated.std(ddof=1)) if len(rated) > 1 else 0.0
        own["completion_length"] = float(np.mean(self.lengths))
        own["truncated"] = float(np.mean([not episode.finished for episode in episodes]))
        own["turns"] = float(np.mean([len(episode.replies) for episode in episodes]))
        if method.has_turns:
            own["tool_calls"] = float(np.mean([episode.tool_calls for episode in episodes]))
            own["tool_errors"] = float(np.mean([len(episode.tool_errors) for episode in episodes]))
        if method.sampling_rounds > 1:
            own["prompts_sampled"] = len(self.groups)
        logged = {name: float(np.mean(values)) for name, values in self.rewards.metrics.items()}
        return own | _without_clashes(logged, {*own, *named, *LOOP_METRICS})

    def samples(self, method: Online) -> list[dict[str, Any]]:
        """The first group, for completions.jsonl."""
        group = self.groups[0]
        samples = []
        for index, episode in enumerate(group.episodes):
            own: dict[str, Any] = {"where": group.example.where, "prompt": episode.prompt}
            own["completion"] = episode.replies[-1].text
            if method.has_turns:
                own["messages"] = episode.messages + episode.unread
            if episode.interruption:
                own["interruption"] = episode.interruption
            rewards = {name: values[0, index].item() for name, values in self.rewards.by_name.items()}
            own["rewards"] = {name: None if math.isnan(value) else value for name, value in rewards.items()}
            logged = {name: column[index] for name, column in self.rewards.columns.items()}
            samples.append(own | _without_clashes(logged, {"step", *own}))
        return samples


@dataclass(frozen=True)
class Notices:
    """Prints each kind of problem that does not stop the run, the first time that an episode has it."""

    _printed: set[str] = field(default_factory=set)

    def print_new(self, rollout: Rollout) -> None:
        for group in rollout.groups:
            for episode in group.episodes:
                notices = {
                    problem: f" The model was told: {told:.200}{thread_advice(told)}"
                    for problem, told in episode.tool_errors
                }
                if episode.shortened:
                    notices["the start of the prompt was dropped to fit --max-length"] = ""
                if episode.interruption:
                    notices[f"the episode ended early, as {episode.interruption}"] = ""
                for problem in sorted(notices.keys() - self._printed):
                    console.print(f"{group.example.where}: {problem}.{notices[problem]}")
                    self._printed.add(problem)


def _without_clashes(logged: dict[str, Any], ours: Collection[str]) -> dict[str, Any]:
    """Renames any metric from a reward function that would overwrite one of the run's own."""
    return {f"logged_{name}" if name in ours or name.startswith("eval_") else name: v for name, v in logged.items()}
