"""`frictive plan`"""

import json
import math
from dataclasses import asdict, dataclass
from typing import Any, Literal

from frictive.cli.flags import parse
from frictive.cli.methods import every_method
from frictive.config import DEFAULT_MAX_LENGTH, Settings
from frictive.console import console
from frictive.errors import UserError
from frictive.methods import Online
from frictive.options import PositiveInt, check_bounds
from frictive.parallel import deepspeed_config
from frictive.plurals import counted

MATMUL_RATE = 400e12  # FLOP/s: half an H100's measured peak in bf16
LINKS = {  # assumed bytes/s into one GPU
    "over NVLink, or between machines that have eight links of 400 Gbit/s each": 300e9,
    "between machines that have one such link": 50e9,
}


@dataclass(frozen=True)
class Options:
    """Estimates the memory that a run needs on each GPU, and prints the settings that fit. It reads only the model's
    config, and needs no GPU."""

    gpus: int = 1
    """The number of GPUs, over all machines."""
    gpu_memory: float = 80
    """The memory of each GPU, in GiB."""
    row_tokens: int | None = None
    """The tokens in a row, counting a shared prefix once. `frictive inspect` helps to find it. By default,
    --max-length."""
    json: bool = False
    """Print the plan as one JSON object, with memory in bytes."""

    def __post_init__(self) -> None:
        if self.gpus < 1 or not self.gpu_memory > 0 or (self.row_tokens or 1) < 1:
            raise UserError("--gpus, --gpu-memory and --row-tokens must be above 0.")


@dataclass(frozen=True)
class RolloutOptions:
    """Give any of these to count the rollouts of an online method, such as GRPO."""

    sampler: Literal["auto", "builtin", "vllm"] = Online.sampler
    """For an online method, what generates the completions. auto uses vLLM if it is installed here and fits."""
    vllm_tensor_parallel_size: PositiveInt | None = None
    """For an online method, how many GPUs vLLM splits the model over. By default, as few as it needs."""
    vllm: str | None = None
    """For an online method, the URL of a vLLM server. Sampling then takes no memory on these GPUs."""
    group_size: PositiveInt = Online.group_size
    """For an online method, how many completions to sample for each prompt."""
    max_new_tokens: PositiveInt = Online.max_new_tokens
    """For an online method, the most tokens in a completion. They count towards --row-tokens."""
    reward: tuple[str, ...] = ()
    """Plan for an online method. Any flag that is for one does the same. A reward model's memory is not counted."""

    def __post_init__(self) -> None:
        check_bounds(self)


def main(arguments: list[str]) -> None:
    kinds = (Options, Settings, RolloutOptions)
    (options, settings, online), given = parse("frictive plan", arguments, *kinds, others=every_method())
    ds = deepspeed_config.read(settings.ds)
    settings = deepspeed_config.reconcile(settings, given, ds, options.gpus)

    from frictive.models import quantization
    from frictive.models.size import Size
    from frictive.models.source import Source
    from frictive.parallel.plan import GIB, Machine, Plan
    from frictive.parallel.planner import choose
    from frictive.parallel.rollout_memory import Rollouts
    from frictive.rollout.choice import samplers

    source = quantization.for_policy(Source.find(settings.model), settings)
    size = Size.of(source.config, settings, source=source)
    row_tokens = options.row_tokens or settings.max_length or DEFAULT_MAX_LENGTH
    step_tokens = row_tokens * math.ceil(settings.batch_size / options.gpus)
    rollouts = None
    if given & asdict(online).keys():
        completion_tokens = min(online.max_new_tokens, row_tokens)
        step_tokens += (online.group_size - 1) * completion_tokens * math.ceil(settings.batch_size / options.gpus)
        if not online.vllm:
            rollouts = Rollouts(
                samplers(online.sampler, source, settings, "cuda"),
                prompts=settings.batch_size,
                group_size=online.group_size,
                tokens=row_tokens,
                config=source.config.get_text_config(),
                tensor_parallel=online.vllm_tensor_parallel_size,
            )
    machine = Machine(options.gpus, options.gpu_memory * GIB)
    blank = Plan(size, machine, ds, 4 if settings.precision == "fp32" else 2, rollouts=rollouts)
    plan = choose(blank, row_tokens, step_tokens, settings.max_tokens, settings.checkpointed_layers)
    rows_per_micro_batch = max(1, plan.max_tokens // row_tokens)
    sent = plan.sent(micro_batches=math.ceil(step_tokens / (rows_per_micro_batch * row_tokens)))
    recomputed_flops = 2 * size.active * step_tokens * plan.checkpointed_layers / size.layers
    compute = (plan.flops(step_tokens) + recomputed_flops) / MATMUL_RATE
    if options.json:
        choices: dict[str, Any] = {
            "max_tokens": plan.max_tokens,
            "checkpointed_layers": plan.checkpointed_layers,
            "whole": plan.replicated,  # the key keeps its released name
        }
        figures: dict[str, Any] = {"total": plan.parts.total, "sent_per_step": sent, "compute_seconds": compute}
        if plan.sampler and plan.rollout_parts:
            choices |= {"sampler": plan.sampler.name, "tensor_parallel": plan.sampler.tensor_parallel}
            figures |= {"rollouts": asdict(plan.rollout_parts), "peak": plan.peak}
        print(json.dumps(asdict(plan.parts) | figures | choices))
        return

    console.print(
        f"{settings.model}: {size.trained:,} of {size.weights:,} weights train, on {options.gpus} × "
        f"{options.gpu_memory:g} GiB, ZeRO-{plan.stage}. Calculated for each GPU:\n"
    )
    for name, amount in (asdict(plan.parts) | {"total": plan.parts.total}).items():
        console.print(f"  {name:<12}{amount / GIB:7.1f} GiB")
    if size.is_quantized:
        console.print(f"\n{size.quantization_note}")
    if plan.rollout_parts:
        console.print(f"\nWhile it samples with {plan.sampler}, these replace the activations and the head:\n")
        for name, amount in asdict(plan.rollout_parts).items():
            console.print(f"  {name:<12}{amount / GIB:7.1f} GiB")
        console.print(f"\nThe run's peak is {plan.peak / GIB:.1f} GiB.")
    console.print(
        f"\nIt fits with --max-tokens {plan.max_tokens} --checkpointed-layers {plan.checkpointed_layers}, and the "
        f"weights {'replicated on every GPU' if plan.replicated else 'sharded'}. The trainer chooses these by itself."
        f"\nA step of {counted(settings.batch_size, 'row')} of {row_tokens} tokens computes for about "
        f"{compute:.2f} s on H100s."
    )
    if sent:
        console.print(f"In that step, each GPU receives {sent / GIB:.2f} GiB from the others, which takes")
        for link, rate in LINKS.items():
            console.print(f"  {sent / rate:.2f} s {link}")
