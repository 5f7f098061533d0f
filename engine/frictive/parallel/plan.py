"""Memory on one device, part by part, and the settings that fit. `frictive plan` and the trainer both use this."""

from collections.abc import Collection
from dataclasses import astuple, dataclass, replace

from frictive.errors import UserError
from frictive.models.size import Size
from frictive.parallel.deepspeed_config import Config, explicit
from frictive.tree.attention import KEPT_GATHER
from frictive_kernels.head import MAX_MEMORY, TILE_BYTES

GIB = 2**30
USABLE = {"cuda": 0.9, "cpu": 0.7}  # of free memory; the rest is for fragmentation and the libraries' own buffers
MOST_TOKENS = {"cuda": 16_384, "cpu": 4096}  # larger micro-batches are no faster
WORTH_A_GATHER = 4096  # tokens, below which a GPU waits for sharded weights
# A whole model on every rank may take this share of memory. A CPU computes so slowly that gathers cost it little.
REPLICATED_SHARE = {"cuda": 0.4, "cpu": 0.1}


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
    itemsize: int
    replicated: bool = False  # every rank keeps all the weights gathered
    checkpointed_layers: int = 0
    max_tokens: int = 0
    plain_parts: Collection[str] = ()  # of the layers, where they turned out not to be fused

    @property
    def stage(self) -> int:
        return explicit(self.ds, "zero_optimization.stage") or 0

    @property
    def parts(self) -> MemoryUse:
        size, b, ranks = self.size, self.itemsize, self.machine.ranks
        if self.replicated:
            weights = b * (size.weights + (size.trained // ranks if self.stage == 3 and ranks > 1 else 0))
        else:  # its shards, the largest tensor, and a layer in use with another arriving
            shards = 0 if self._offloads("param") else size.weights // ranks
            weights = b * (shards + size.largest + 2 * size.weights // size.layers)
        weights += 4 * size.kept_in_fp32 * (b < 4)
        share = 0 if self._offloads("optimizer") else size.trained // ranks
        gradients = 4 * share if self.stage >= 2 else b * size.trained
        optimiser = 12 * (share if self.stage else size.trained)
        head = (
            min(MAX_MEMORY, self.max_tokens * size.vocab_size) * (not size.lora) + 3 * TILE_BYTES[self.machine.device]
        )
        # The head's gradient, and the copy of it that is reduced in fp32.
        head += 0 if size.lora else (b + 4) * size.vocab_size * size.hidden
        return MemoryUse(weights, gradients, optimiser, self.max_tokens * self._bytes_per_token(), head)

    @property
    def fits(self) -> bool:
        """Between passes, ZeRO-3 may gather all the whole weights into one buffer, and copy them out of that."""
        parts, regathers = self.parts, self.replicated and self.stage == 3 and self.machine.ranks > 1
        between = parts.total - parts.activations - parts.head + regathers * self.itemsize * self.size.trained
        return max(parts.total, between) <= self.machine.usable

    def sent(self, micro_batches: int) -> int:
        """Bytes that each rank receives in a step."""
        size, others = self.size, 1 - 1 / self.machine.ranks
        gathered = size.trained if self.replicated else 2 * micro_batches * size.weights
        return int(others * self.itemsize * (gathered + micro_batches * size.trained))

    @property
    def tokens_with_full_logits(self) -> int:
        """For a head that cannot be fused."""
        body = self._bytes_per_token()
        return self.max_tokens * body // (body + (self.itemsize + 12) * self.size.vocab_size)

    def flops(self, tokens: int) -> float:
        """Of the matrix products that the layers need for these tokens, without any recomputation."""
        return (4 if self.size.lora else 6) * self.size.active * tokens

    def _offloads(self, what: str) -> bool:
        return self.machine.device != "cpu" and offloads(self.ds, what)

    def _bytes_per_token(self) -> int:
        size, b = self.size, self.itemsize
        normalised = size.norms * size.hidden + (size.queries + size.keys) * size.qk_norm
        # Liger's norm keeps only its input, and its gate only the two projections. Plain ones keep each step between.
        fused = self.machine.device == "cuda" and _has_fused_layers(size.family)
        fused_norms, fused_gate = (fused and part not in self.plain_parts for part in ("RMSNorm", "gated MLP"))
        norms = normalised * (b if fused_norms else 4 if size.lora else 4 + b)
        flash = self.machine.device == "cuda" and b == 2
        gathered = (
            KEPT_GATHER["flash" if flash else "by_segment"] * size.queries
        )  # the most keys and values that are kept
        if self.machine.device == "cpu":  # the usual amount, since a CPU's plan leaves more spare
            gathered = min(gathered, 6 * size.keys)
        attention = b * (
            size.hidden + (2 if flash else 3) * size.queries + gathered
        )  # dense attention copies its output
        mlp = b * ((2 if fused_gate else 3) * size.mlp + (size.hidden + size.mlp) * size.trains_mlp)
        layer, kept = norms + attention + mlp, size.layers - self.checkpointed_layers
        backward = b * size.mlp * (1 if fused_gate else 2) + size.hidden * (2 * b if fused_norms else 12)
        return max(kept, 1) * layer + self.checkpointed_layers * b * size.hidden + backward


def _has_fused_layers(family: str) -> bool:
    from frictive.models.layers import liger  # it imports Liger, which a CPU does not need

    return liger.supports(family)


def offloads(ds: Config, what: str) -> bool:
    return explicit(ds, f"zero_optimization.offload_{what}.device") in ("cpu", "nvme")


def choose(blank: Plan, example: int, step: int, max_tokens: int | None, checkpointed_layers: int | None) -> Plan:
    """The fastest plan that fits. `example` and `step` are tree tokens: the largest example's, and a rank's step's."""
    if plan := _search(blank, example, step, max_tokens, checkpointed_layers):
        return plan
    least = replace(blank, max_tokens=max(example, min(max_tokens or 0, step)), checkpointed_layers=blank.size.layers)
    least = replace(least, replicated=_layouts(blank)[-1])
    if checkpointed_layers is not None:
        least = replace(least, checkpointed_layers=min(checkpointed_layers, blank.size.layers))
    parts = ", ".join(f"{name} {amount / GIB:.1f}" for name, amount in vars(least.parts).items())
    advice = "; or ".join(_remedies(blank, example)) or "a smaller model, or devices with more memory"
    raise UserError(
        f"This run needs {least.parts.total / GIB:.1f} GiB on each of {blank.machine.ranks} device(s) ({parts}), "
        f"and {blank.machine.usable / GIB:.1f} can be used. What would fit: {advice}."
    )


def revise(plan: Plan, example: int, step: int, max_tokens: int | None, checkpointed_layers: int | None) -> Plan:
    """As `choose`, for a model that is loaded already, so that its weights stay replicated or sharded."""
    revised = _fill(plan, example, step, max_tokens, checkpointed_layers)
    if revised is None:
        raise UserError(
            f"The largest row has {example} tokens as this model computes it, and does not fit in memory. "
            "Lower --max-length, and leave --max-tokens and --checkpointed-layers unset."
        )
    return revised


def _layouts(blank: Plan) -> list[bool]:
    """Whether the weights stay whole: the choices, best first."""
    if blank.stage < 3:
        return [True]
    threshold = explicit(blank.ds, "zero_optimization.stage3_param_persistence_threshold")
    if threshold is not None or offloads(blank.ds, "param"):
        return [False]
    if blank.machine.ranks == 1:
        return [True]
    small = blank.size.weights * blank.itemsize <= REPLICATED_SHARE[blank.machine.device] * blank.machine.memory
    return [True, False] if small else [False]


def _search(blank: Plan, example: int, step: int, max_tokens: int | None, checkpointed: int | None) -> Plan | None:
    """Whole weights, unless sharding them spares some recomputation."""
    plans = (
        _fill(replace(blank, replicated=replicated), example, step, max_tokens, checkpointed)
        for replicated in _layouts(blank)
    )
    return min(filter(None, plans), key=lambda plan: plan.checkpointed_layers, default=None)


def _fill(blank: Plan, example: int, step: int, max_tokens: int | None, checkpointed: int | None) -> Plan | None:
    layers, most = blank.size.layers, MOST_TOKENS[blank.machine.device]
    wanted = min(step, max_tokens or (0 if blank.replicated or blank.machine.device == "cpu" else WORTH_A_GATHER))
    for tokens in [max(example, wanted)] + [example] * (not max_tokens):
        for count in range(layers + 1) if checkpointed is None else [min(checkpointed, layers)]:
            plan = replace(blank, checkpointed_layers=count, max_tokens=tokens)
            if plan.fits and max_tokens:
                return replace(plan, max_tokens=max_tokens)
            if plan.fits:
                larger = (replace(plan, max_tokens=more) for more in range(most, tokens, -256))
                return next((one for one in larger if one.fits), plan)
    return None


def _remedies(blank: Plan, example: int) -> list[str]:
    def fits(plan: Plan, tokens: int = example) -> bool:
        return _search(plan, tokens, tokens, None, None) is not None

    if fits(blank):
        return ["leaving --max-tokens and --checkpointed-layers unset"]
    size, machine, stage3 = blank.size, blank.machine, {"zero_optimization": {"stage": 3}}
    offload = {
        "zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}
    }
    lora = replace(size, lora=True, trained=16 * size.layers * (9 * size.hidden + 3 * size.mlp))
    options = {
        "--lora-r 16": not size.lora and fits(replace(blank, size=lora)),
        "--precision bf16": fits(replace(blank, itemsize=2)),
        "the packaged ZeRO-3 file, with no --ds": fits(replace(blank, ds=stage3)),
        f"--ds zero3-offload.json, with at least {(20 * size.trained + blank.itemsize * size.weights) / GIB:.0f} GiB "
        "of host memory": fits(replace(blank, ds=offload)),
        f"a --max-length that gives examples half as long (the largest has {example} tokens)": fits(
            blank, example // 2
        ),
    }
    counts = (machine.ranks * 2**power for power in range(1, 8) if machine.device != "cpu")
    enough = next((count for count in counts if fits(replace(blank, machine=replace(machine, ranks=count)))), None)
    return [remedy for remedy, works in (options | {f"{enough} GPUs": enough}).items() if works]
