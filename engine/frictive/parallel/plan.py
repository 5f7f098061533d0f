"""Calculates the memory that a run needs on one device, part by part."""

import math
from collections.abc import Collection
from dataclasses import astuple, dataclass

from frictive.models.size import Size
from frictive.parallel.deepspeed_config import Config, explicit
from frictive.parallel.rollout_memory import ASLEEP_BYTES, RolloutMemory, Rollouts, SamplerLayout
from frictive.tree.attention import KEPT_GATHER
from frictive.tree.mixers.paths import KEPT_PATHS
from frictive_kernels.head import MAX_MEMORY, TILE_BYTES

GIB = 2**30
USABLE = {"cuda": 0.9, "cpu": 0.7}  # of free memory; the rest is for fragmentation and the libraries' own buffers
FP32_BYTES = 4


@dataclass(frozen=True)
class Machine:
    ranks: int
    memory: float  # bytes that each has free
    device: str = "cuda"

    @property
    def usable(self) -> float:
        return USABLE[self.device] * self.memory


@dataclass(frozen=True)
class MemoryUse:
    """Bytes on one device."""

    weights: int
    gradients: int
    optimiser: int
    activations: int
    head: int

    @property
    def total(self) -> int:
        return sum(astuple(self))


@dataclass(frozen=True)
class Plan:
    size: Size
    machine: Machine
    ds: Config
    itemsize: int  # bytes in a weight or an activation
    replicated: bool = False  # every rank keeps all the weights gathered
    checkpointed_layers: int = 0
    max_tokens: int = 0
    plain_parts: Collection[str] = ()  # of the layers, where they turned out not to be fused
    rollouts: Rollouts | None = None  # if the run samples on these devices
    sampler: SamplerLayout | None = None

    @property
    def stage(self) -> int:
        return explicit(self.ds, "zero_optimization.stage") or 0

    @property
    def parts(self) -> MemoryUse:
        size = self.size
        shard = 0 if self._offloads("optimizer") else size.trained // self.machine.ranks
        return MemoryUse(
            weights=self._weight_bytes(),
            gradients=FP32_BYTES * shard if self.stage >= 2 else self.itemsize * size.trained,
            optimiser=3 * FP32_BYTES * (shard if self.stage else size.trained),  # master weights and two moments
            activations=self._expert_adapter_bytes() + self.max_tokens * self._bytes_per_token(),
            head=self._head_bytes(),
        )

    @property
    def rollout_parts(self) -> RolloutMemory | None:
        if not (self.rollouts and self.sampler):
            return None
        room = self.machine.usable - self._resident_bytes
        return self.rollouts.memory(
            self.sampler, self.size, self.itemsize, self.machine.ranks, replicated=self.replicated, room=room
        )

    @property
    def peak(self) -> int:
        """The most bytes that the run holds: in a pass, between steps, or while it samples."""
        between_steps = self._resident_bytes
        if self._gathers_each_step:  # on resuming, ZeRO-3 gathers all the trained weights through one buffer
            between_steps += self.itemsize * self.size.trained
        rollout = self.rollout_parts
        sampling = self._resident_bytes + rollout.total if rollout else 0
        return max(self.parts.total + self._asleep_bytes, between_steps, sampling)

    @property
    def fits(self) -> bool:
        return self.peak <= self.machine.usable

    def sent(self, micro_batches: int) -> int:
        """Bytes that each rank receives in a step."""
        size = self.size
        remote_fraction = 1 - 1 / self.machine.ranks
        gathered = size.trained if self.replicated else 2 * micro_batches * size.weights
        return int(remote_fraction * self.itemsize * (gathered + micro_batches * size.trained))

    @property
    def tokens_with_full_logits(self) -> int:
        """The micro-batch size that fits if the head cannot be fused, and so keeps all its logits."""
        body = self._bytes_per_token()
        return self.max_tokens * body // (body + (self.itemsize + 12) * self.size.vocab_size)

    def flops(self, tokens: int) -> float:
        """The FLOPs of the layers' matrix products for these tokens, without any recomputation."""
        return (4 if self.size.lora else 6) * self.size.active * tokens

    @property
    def _resident_bytes(self) -> int:
        """What is held at all times."""
        parts = self.parts
        return parts.weights + parts.gradients + parts.optimiser + self._asleep_bytes

    @property
    def _asleep_bytes(self) -> int:
        return ASLEEP_BYTES[self.machine.device] if self.sampler and self.sampler.name == "vllm" else 0

    def _offloads(self, what: str) -> bool:
        return self.machine.device != "cpu" and offloads(self.ds, what)

    @property
    def _gathers_each_step(self) -> bool:
        """Whether replicated weights are rebuilt from ZeRO-3's shards after each update."""
        return self.replicated and self.stage == 3 and self.machine.ranks > 1

    def _weight_bytes(self) -> int:
        size = self.size
        if self.replicated:
            shards = size.trained // self.machine.ranks if self._gathers_each_step else 0
            gathered = size.weights
        else:
            shards = 0 if self._offloads("param") else size.weights // self.machine.ranks
            gathered = size.largest + 2 * size.weights // size.layers  # a layer in use, and another arriving
        kept_in_fp32 = size.kept_in_fp32 if self.itemsize < FP32_BYTES else 0
        plain = self.itemsize * (shards + gathered) + FP32_BYTES * kept_in_fp32
        if not size.is_quantized:
            return plain
        dequantized = size.quantizable // size.layers  # at most, while a layer computes
        return plain + size.quantized_bytes - self.itemsize * (size.quantizable - dequantized)

    def _head_bytes(self) -> int:
        size = self.size
        tiles = 3 * TILE_BYTES[self.machine.device]
        if size.lora:  # the head is frozen
            return tiles
        logits = min(MAX_MEMORY, self.max_tokens * size.vocab_size)
        gradient = (self.itemsize + FP32_BYTES) * size.vocab_size * size.hidden  # with the copy that is reduced
        return tiles + logits + gradient

    def _expert_adapter_bytes(self) -> int:
        """What a pass holds whatever its tokens: the adapters' matrices as laid out for it, and their gradients."""
        size = self.size
        held_layers = size.layers - self.checkpointed_layers + 2  # one recomputed, and its gradient
        return self.itemsize * (2 * size.expert_adapters + held_layers * size.copied_experts // size.layers)

    def _bytes_per_token(self) -> int:
        """One token's activations at their peak, which is as the backward pass starts."""
        size = self.size
        stored_layers = max(size.layers - self.checkpointed_layers, 1)  # or the one that is being recomputed
        stored = stored_layers * (self._norm_bytes() + self._mlp_bytes())
        stored += math.ceil(stored_layers * size.attention_layers / size.layers) * self._attention_bytes()
        stored += math.ceil(stored_layers * size.mixer_layers / size.layers) * self._mixer_bytes()
        checkpointed_inputs = self.checkpointed_layers * self.itemsize * size.hidden
        balance_loss = 4 * self.itemsize * size.router_logits  # the logits, their softmax, and the gradient of each
        return stored + checkpointed_inputs + balance_loss + self._backward_bytes()

    # These four give the bytes that one layer saves of one token for the backward pass.

    def _norm_bytes(self) -> int:
        size = self.size
        width = size.norms * size.hidden
        if size.qk_norm:
            width += size.queries + size.keys
        if self._is_fused("RMSNorm"):
            return self.itemsize * width  # only its input
        if size.lora:
            return FP32_BYTES * width  # its input in fp32
        return (FP32_BYTES + self.itemsize) * width  # and the normalised values, for its weight's gradient

    def _attention_bytes(self) -> int:
        size = self.size
        flash = self.machine.device == "cuda" and self.itemsize == 2
        keys_and_values = KEPT_GATHER["flash" if flash else "by_segment"] * size.queries  # the most that are saved
        if self.machine.device == "cpu":  # the usual amount, since a CPU's plan leaves more spare
            keys_and_values = min(keys_and_values, 6 * size.keys)
        queries_and_output = (2 if flash else 3) * size.queries  # dense attention copies its output
        return self.itemsize * (size.hidden + queries_and_output + keys_and_values)

    def _mixer_bytes(self) -> int:
        size = self.size
        return self.itemsize * (size.hidden + size.mixer) + int(KEPT_PATHS * size.path_memory.saved)

    def _mlp_bytes(self) -> int:
        size = self.size
        width = 2 * size.mlp  # the gate and up projections
        if not self._is_fused("gated MLP"):
            width += size.mlp  # the activation function's output
        if size.trains_mlp:
            width += size.hidden + size.mlp  # the projections' inputs
        return self.itemsize * width

    def _backward_bytes(self) -> int:
        """One token's temporary gradients, in the layer that the backward pass has reached."""
        mlp = self.itemsize if self._is_fused("gated MLP") else 2 * self.itemsize
        norm = 2 * self.itemsize if self._is_fused("RMSNorm") else 3 * FP32_BYTES
        recomputed_paths = self.size.path_memory.peak  # a group of them has at most a micro-batch's tokens
        return mlp * self.size.mlp + norm * self.size.hidden + recomputed_paths

    def _is_fused(self, part: str) -> bool:
        return self.machine.device == "cuda" and _has_fused_layers(self.size.family) and part not in self.plain_parts


def _has_fused_layers(family: str) -> bool:
    from frictive.models.layers import liger  # it imports Liger, which a CPU does not need

    return liger.supports(family)


def offloads(ds: Config, what: str) -> bool:
    return explicit(ds, f"zero_optimization.offload_{what}.device") in ("cpu", "nvme")
