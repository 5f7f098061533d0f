"""Memory on one device while an online method samples, and the ways to lay out its sampler."""

import math
from dataclasses import astuple, dataclass, replace
from typing import Any

from frictive.errors import UserError
from frictive.models.size import Size
from frictive_kernels.truncation import BYTES_PER_LOGIT

STEP_SEQUENCES = 256  # the most that vLLM computes at once
STEP_TOKENS = 8192
ENOUGH_SEQUENCES = 32  # if vLLM's cache holds fewer, it is worth splitting the model over more ranks
SPARE_TOKENS = 512  # for each sequence: vLLM fills its cache by blocks, and keeps recurrent states there too
# An estimate of what vLLM keeps while it sleeps: CUDA graphs, kernels and communicators.
ASLEEP_BYTES = {"cuda": 2 * 2**30, "cpu": 0}


@dataclass(frozen=True)
class RolloutMemory:
    """Bytes on one device, beside the policy's weights, gradients and optimiser."""

    weights: int  # the sampler's own copy
    cache: int  # keys and values
    workspace: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class SamplerLayout:
    name: str  # as --sampler has it
    tensor_parallel: int = 1  # ranks that hold one copy of the model between them
    least_sequences: int = 1  # that the cache must hold

    def __str__(self) -> str:
        if self.name == "builtin":
            return "the built-in sampler"
        split = f", with the model split over {self.tensor_parallel} ranks" if self.tensor_parallel > 1 else ""
        return f"vLLM in the training process{split}"


@dataclass(frozen=True)
class Rollouts:
    """What a run samples, and what may sample it."""

    samplers: tuple[str, ...]  # best first
    prompts: int  # in a rollout, over all ranks
    group_size: int
    tokens: int  # in the longest sequence
    config: Any  # of the text model
    ranks_per_machine: int = 8
    tensor_parallel: int | None = None  # if the user has fixed it

    def layouts(self, ranks: int) -> list[SamplerLayout]:
        """The samplers to try, best first. Fewer ranks to a model are better, since each layer waits for them all."""
        layouts = []
        if "vllm" in self.samplers:
            layouts = [SamplerLayout("vllm", split, ENOUGH_SEQUENCES) for split in self._splits(ranks)]
            layouts.append(replace(layouts[-1], least_sequences=1))
        if "builtin" in self.samplers:
            layouts.append(SamplerLayout("builtin", least_sequences=self.group_size))
        return layouts

    def sequences(self, layout: SamplerLayout, ranks: int) -> int:
        """How many sequences one copy of the model samples."""
        return math.ceil(self.prompts / ranks) * layout.tensor_parallel * self.group_size

    def memory(
        self, layout: SamplerLayout, size: Size, itemsize: int, ranks: int, *, replicated: bool, room: float
    ) -> RolloutMemory:
        """The sampler's memory. Its cache grows to fill `room` bytes if that is useful, and has a minimum size."""
        sequences = self.sequences(layout, ranks)
        least = min(layout.least_sequences, sequences)
        bytes_per_token = 2 * itemsize * size.layers * size.keys // min(layout.tensor_parallel, self._key_heads)
        if layout.name == "builtin":  # it samples with the policy's own weights, all gathered
            weights = 0 if replicated else itemsize * size.weights
            workspace = _workspace(size, itemsize, self.tokens, least)
            bytes_per_sequence = bytes_per_token * self.tokens
        else:
            weights = itemsize * size.weights // layout.tensor_parallel
            step_tokens = min(STEP_TOKENS, sequences * self.tokens)
            arriving = 3 * itemsize * max(size.largest, size.weights // size.layers)  # gathered, converted and loaded
            workspace = max(arriving, _workspace(size, itemsize, step_tokens, min(STEP_SEQUENCES, sequences)))
            bytes_per_sequence = bytes_per_token * (self.tokens + SPARE_TOKENS)
        cache = min(int(room) - weights - workspace, sequences * bytes_per_sequence)
        return RolloutMemory(weights, max(cache, least * bytes_per_sequence), workspace)

    def _splits(self, ranks: int) -> list[int]:
        """The numbers of ranks on one machine over which vLLM may split the attention heads."""
        divisible = math.gcd(ranks, self.ranks_per_machine, getattr(self.config, "num_attention_heads", 1))
        splits = [
            split
            for split in range(1, divisible + 1)
            if divisible % split == 0 and (self._key_heads % split == 0 or split % self._key_heads == 0)
        ]
        if self.tensor_parallel and self.tensor_parallel not in splits:
            raise UserError(
                "--vllm-tensor-parallel-size must divide the model's attention heads and the ranks on a machine. "
                f"Here it can be {' or '.join(map(str, splits))}."
            )
        return [self.tensor_parallel] if self.tensor_parallel else splits

    @property
    def _key_heads(self) -> int:
        return getattr(self.config, "num_key_value_heads", None) or getattr(self.config, "num_attention_heads", 1)


def _workspace(size: Size, itemsize: int, tokens: int, sequences: int) -> int:
    """One layer's activations, and the logits."""
    return itemsize * tokens * (3 * size.mlp + 4 * size.hidden) + BYTES_PER_LOGIT * sequences * size.vocab_size
