"""What the methods that learn from their own samples have in common."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

import frictive_kernels as kernels
from frictive.data import forms, samples
from frictive.data.chat.messages import Chat
from frictive.data.encoder import Encoder
from frictive.data.example import Example, TokenSequence
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.methods.method import Method, SampledPerRow
from frictive.options import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PositiveProbability,
    check_bounds,
)
from frictive.servers.addresses import Address

if TYPE_CHECKING:
    from torch import Tensor

    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Completions

SAMPLER_RATIO_CAP = 3.0
VLLM_KEY_VARIABLE = "VLLM_API_KEY"


@dataclass(frozen=True)
class WeightedReward:
    name: str
    weight: float
    source: Callable | str  # a function, or a reward model
    identity: str = ""  # of any model that the function asks
    load: Callable[[], None] = lambda: None  # has that model take its memory, so that a run can plan around it
    digests: Mapping[str, str] = field(default_factory=dict)  # of the user's files that decide what it gives


@dataclass(frozen=True)
class Online(Method):
    """A row is a prompt. The objective sees its completions, each an example with one sequence, "completion"."""

    reward: tuple[str, ...] = ()
    """The rewards to add up. Each is FILE.py:FUNCTION, a reward model, or one of the built-ins: answer, mentions,
    format and finished. Append =WEIGHT to weight one."""
    group_size: PositiveInt = 8
    """How many completions to sample for each prompt."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in a completion. In an episode of several turns, this limits each turn."""
    tools: tuple[str, ...] = ()
    """Functions that the model may call, each as FILE.py:FUNCTION."""
    environment: tuple[str, ...] = ()
    """An environment for the model to act in: the built-in weights or wason, or FILE.py:CLASS with a class like TRL's
    environment_factory. To use several, write each as NAME=..., and name one in each row's `environment` column."""
    max_turns: PositiveInt | None = None
    """The most turns that the model takes in an episode. By default, as many as fit in --max-length."""
    max_result_tokens: PositiveInt = 1024
    """A tool's result is truncated to this many tokens."""
    tool_timeout: PositiveFloat = 60.0
    """Seconds to wait for a tool. After that, the model is told that the tool did not answer."""
    tools_on_main_thread: bool = False
    """Call tools and environments one at a time on the main thread, as TRL does. Use it if your code is not
    thread-safe."""
    temperature: PositiveFloat = 1.0
    """The sampling temperature. The loss computes its log-probabilities at the same temperature."""
    top_p: PositiveProbability = 1.0
    """Sample only from the most likely tokens whose probabilities add up to this value."""
    top_k: NonNegativeInt = 0
    """Sample only from this many of the most likely tokens. 0 keeps them all."""
    updates: PositiveInt = 1
    """How many optimiser steps to take on each batch of completions, like TRL's num_iterations."""
    beta: NonNegativeFloat = 0.0
    """The weight of the KL penalty, which keeps the model close to its reference. With 0, no reference is needed."""
    epsilon: PositiveFloat = 0.2
    """The ratio of the new policy's probability to the old one's is clipped to 1 ± ε."""
    mask_truncated: bool = False
    """Leave out of the loss any completion that --max-new-tokens cut off."""
    max_idle_rollouts: PositiveInt = 20
    """Stop with an error if the rewards give no gradient in this many rounds of sampling in a row. Raise it if rewards
    are rare."""
    sampler: Literal["auto", "builtin", "vllm"] = "auto"
    """What generates the completions in the training process. auto uses vLLM on a GPU if it is installed and fits in
    memory, and otherwise the built-in sampler."""
    vllm_tensor_parallel_size: PositiveInt | None = None
    """How many GPUs vLLM splits the model over, when it runs in the training process. By default, as few as it
    needs."""
    vllm: str | None = None
    """The URL of a vLLM server that generates the completions. By default, the training process generates them."""

    columns = forms.COLUMNS | {*forms.QUESTION, "answer"}
    learning_rates = (1e-6, 1e-5)
    uses_reference = False  # not a cached one
    has_values: ClassVar[bool] = False
    # They leave the distribution of the result alone.
    incidental: ClassVar[tuple[str, ...]] = (
        "sampler",
        "vllm_tensor_parallel_size",
        "vllm",
        "max_idle_rollouts",
        "tool_timeout",
        "tools_on_main_thread",
    )
    # It learns to end its reply within a few words.
    demonstration: ClassVar[Mapping[str, Any]] = {
        "data": samples.TRAIN, "reward": ("finished",), "max_new_tokens": 24, "batch_size": 2
    }  # fmt: skip

    def __post_init__(self) -> None:
        check_bounds(self)
        if (self.max_turns or 1) > 1 and not self.has_turns:
            raise UserError("--max-turns needs --tools or --environment. Without them, an episode has one turn.")
        if self.vllm:
            Address.parse(self.vllm, VLLM_KEY_VARIABLE)
            if self.sampler != "auto" or self.vllm_tensor_parallel_size:
                raise UserError("With --vllm a server samples. Leave out --sampler and --vllm-tensor-parallel-size.")

    @property
    def has_turns(self) -> bool:
        """Whether an episode may go on after the first reply."""
        return bool(self.tools or self.environment)

    @property
    def sampling_rounds(self) -> int:
        """The most rounds of sampling for a rollout. Later rounds replace the groups whose advantages are all 0."""
        return 1

    @property
    def accepts_reference(self) -> bool:
        return self.beta > 0

    @property
    def steps_per_batch(self) -> int:
        return self.updates

    @property
    def sampled_per_row(self) -> SampledPerRow:
        return SampledPerRow(self.group_size, self.max_new_tokens, self.has_turns)

    @property
    def makes_prompts(self) -> bool:
        return bool(self.environment)

    @property
    def given_rewards(self) -> tuple[str, ...]:
        return self.reward

    def complete_rewards(self, given: list[WeightedReward], model: str, cache_dir: Path) -> list[WeightedReward]:
        own = self.own_rewards(model, cache_dir)
        if taken := {reward.name for reward in own} & {reward.name for reward in given}:
            raise UserError(f"{self.name} has a reward {min(taken)!r} of its own. Give yours another name.")
        if not given and not own:
            raise UserError(
                f"{self.name} needs a --reward: FILE.py:FUNCTION, a reward model, or a built-in such as answer."
                + (" Or give the environment a method get_reward." if self.environment else "")
            )
        return given + own

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        return {"prompt": encoder.prompt(self._prompt(row), self.max_new_tokens)}

    def encode(self, row: Row, encoder: Encoder) -> Example:
        prompt = self._prompt(row)
        fields = row.fields | {"prompt": prompt if isinstance(prompt, str) else prompt.messages}
        return replace(super().encode(row, encoder), fields=fields)

    def _prompt(self, row: Row) -> Chat | str:
        return forms.episode_prompt(row, optional=self.makes_prompts) if self.has_turns else forms.prompt(row)

    def own_rewards(self, model: str, cache_dir: Path) -> list[WeightedReward]:
        """The rewards that the method adds to `--reward`, for a run that starts from `model`."""
        return []

    @abstractmethod
    def advantages(self, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each completion's advantage, which is `numbers["advantage"]`, and whether it has a gradient. [prompts, G]"""

    def targets(self, scores: Scores) -> dict[str, Tensor]:
        """With a value head, per-token targets from the policy that sampled. The caller whitens `advantages`."""
        raise NotImplementedError

    def policy_metrics(self, scores: Scores) -> dict[str, Tensor]:
        """Each is [B]. The step's mean of `entropy` weighs all of its tokens alike, as in TRL."""
        assert scores.token_entropy is not None
        entropy = kernels.segments.segment_sums(scores.token_entropy, scores.sequence_offsets)
        return {"entropy": entropy / scores.numbers["mean_scored"]} | self.sampler_metrics(scores)

    def sampler_metrics(self, scores: Scores) -> dict[str, Tensor]:
        """The mean absolute difference between the sampler's log-probabilities and the policy's, per token."""
        if "sampled" not in scores.per_token:
            return {}
        gaps = _log_ratio_to_sampler(scores).abs()
        return {
            "sampler_gap": kernels.segments.segment_sums(gaps, scores.sequence_offsets) / scores.length("completion")
        }

    def completions(self, scores: Scores, advantages: Tensor, reference: Tensor | None) -> Completions:
        # The first update's own log-probabilities are the old ones, so its ratio is exactly 1.
        old = scores.per_token.setdefault("old", scores.token_logprobs.detach())
        if scores.token_kept_logprobs is not None:  # only the first update has them
            scores.per_token["old_kept"] = scores.token_kept_logprobs
        if "sampled" in scores.per_token:  # the sampler's numerics differ from ours
            advantages = advantages * _log_ratio_to_sampler(scores).exp().clamp(max=SAMPLER_RATIO_CAP)
        return kernels.objectives.Completions(
            scores.token_logprobs, old, reference, advantages, scores.sequence_offsets
        )


def _log_ratio_to_sampler(scores: Scores) -> Tensor:
    """Under top-p or top-k the sampler's probabilities are among the tokens that it kept, so ours must be too. [M]"""
    return scores.per_token.get("old_kept", scores.per_token["old"]) - scores.per_token["sampled"]
