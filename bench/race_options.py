"""The options of a race against TRL."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import machine
from frictive.config import DEMO_MODEL
from frictive.data import samples


@dataclass(frozen=True)
class Race:
    method: Literal[
        "faaf", "dpo", "ipo", "kto", "simpo", "orpo", "sft", "reward", "fpp", "grpo", "ppo", "grfr", "far", "retas"
    ] = "faaf"
    data: str = samples.TRAIN
    model: str = DEMO_MODEL
    name: str = "sample"
    """Names the data in the result's file."""
    steps: int = 4
    """Timed steps. One more comes first, to warm up."""
    batch_size: int = 8
    lora_r: int = 0
    ranks: int = 1
    max_length: int = 1024
    """Longer rows are left out, since the two shorten them differently."""
    max_new_tokens: int = 32
    turns: int = 1
    """For GRPO and PPO: replies in each episode, with the same scripted messages between them on both sides."""
    vllm: bool = False
    """For a method that samples one turn: both sides sample with vLLM in the training process."""
    words: tuple[int, int] | None = None
    """For FAAF: replace each state and reply by from this to that many of the file's words."""
    unpaired: bool = False
    """For KTO: keep one reply of each pair, the chosen and the rejected in turn."""
    betas: tuple[float, ...] = ()
    """One command for each, on one cache. All but the first find it warm."""
    trl_micro_batches: tuple[int, ...] = ()
    """By default 1 and 2 pairs, 2 and 4 of KTO's replies, or half a group and a whole group of completions."""
    trl_changes: tuple[Literal["live-reference", "subclass", "continuous-batching", "kept-cache"], ...] = ()
    """Also run TRL's fastest with no precomputed reference, as `TreeDPOTrainer`, with continuous batching, or with a
    sampling loop that keeps its cache between turns."""
    padded: bool = False
    """Also run Frictive on padded batches, as it runs a model that cannot share."""
    grouped: bool = False
    """Keep the rows of one prompt in one step, as Frictive does by default. Also run Frictive with them dealt out."""
    equal_micro_batches: bool = False
    """Also run Frictive with no more tokens in a micro-batch than TRL's largest has, to compare their memory."""
    seed: int = 0
    results: Path = machine.RESULTS

    @property
    def path(self) -> Path:
        """Where the result is saved."""
        variants = {
            "lora": self.lora_r,
            f"{self.ranks}-ranks": self.ranks > 1,
            f"{self.turns}-turns": self.turns > 1,
            "vllm": self.vllm,
            "unpaired": self.unpaired,
        }
        parts = ["race", self.method, self.name, *(name for name, applies in variants.items() if applies)]
        return self.results / f"{'-'.join(parts)}-{machine.DEVICE.type}.json"
