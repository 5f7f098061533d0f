"""Spares ZeRO-3's optimiser the copies that it makes of every gradient.

DeepSpeed divides each gradient before it is reduced, copies it to fp32, copies it again to fp64 for its norm, and once
more into one piece for AdamW. With a small batch that is an eighth of a step. It also gathers the updated weights only
after AdamW has finished with all of them. It has no setting for any of this, so a few of its private methods are
replaced, for the configurations that they were checked with.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed

from frictive.parallel import private_names
from frictive.parallel.deepspeed_config import Config, explicit

CPU_NORM_ELEMENTS = 2**16  # a CPU adds squares one after another, so a longer fp32 sum loses digits
OTHER_REDUCTIONS = (
    "communication_data_type",
    "gradient_predivide_factor",
    "zero_optimization.zero_quantized_gradients",
    "zero_optimization.offload_optimizer.device",
)


def streamline(optimizer: Any, config: Config) -> None:
    if any(explicit(config, path) not in (None, False, "none") for path in OTHER_REDUCTIONS):
        return
    gathers: list[Any] = []  # those under way
    replacements: dict[str, Callable] = {
        private_names.REDUCE_SCATTER: _reduce_scatter,
        private_names.GRADIENT_NORMS: _norms,
        private_names.BEFORE_GROUP_UPDATE: _hand_gradient_to_adam,
        private_names.AFTER_GROUP_UPDATE: partial(_start_gathering, gathers),
        private_names.AFTER_STEP: partial(_finish_gathering, gathers),
    }
    for name, replacement in replacements.items():
        private_names.wrap_method(optimizer, name, replacement)


def _reduce_scatter(optimizer: Any, original: Any, parameters: list[Any], dtype: torch.dtype) -> list[Tensor]:
    """This rank's shard of each mean gradient. DeepSpeed casts it as it writes the step's fp32 gradient."""
    gradients = [parameter.grad.view(-1) for parameter in parameters]
    world_size = distributed.get_world_size()
    if world_size == 1:
        return gradients
    if len(gradients) > 1 or len(gradients[0]) % world_size:  # these must be copied into one buffer anyway
        return original(parameters, dtype)
    shard = gradients[0].chunk(world_size)[distributed.get_rank()]
    distributed.reduce_scatter_tensor(shard, gradients[0], distributed.ReduceOp.AVG, optimizer.dp_process_group)
    return [shard]


def _norms(optimizer: Any, _: Any) -> list[Tensor]:
    shards = [shard for group in optimizer.averaged_gradients.values() for shard in group]
    if shards[0].device.type == "cpu":
        shards = [piece for shard in shards for piece in shard.split(CPU_NORM_ELEMENTS)]
    squared = torch.stack(private_names.fp32_norms(shards)).double().square().sum()
    distributed.all_reduce(squared, group=optimizer.dp_process_group)
    return [squared.sqrt()]


def _hand_gradient_to_adam(optimizer: Any, original: Any, group: int) -> None:
    """A group's shards lie one after the other in one buffer, so a view of that does for their concatenation."""
    shards = optimizer.averaged_gradients[group]
    master = optimizer.fp32_partitioned_groups_flat[group]
    is_contiguous = shards[-1].data_ptr() + shards[-1].nbytes - shards[0].data_ptr() == master.nbytes
    if not is_contiguous or shards[0].dtype != master.dtype:
        original(group)
        return
    master.grad = shards[0].as_strided(master.shape, (1,))
    optimizer.averaged_gradients[group] = None


def _start_gathering(gathers: list[Any], optimizer: Any, original: Any, group: int, *timers: Any) -> None:
    """A group's replicated weights are sent while AdamW updates the next group."""
    original(group, *timers)
    gathers += [weight.all_gather_coalesced([weight]) for weight in optimizer.fp16_groups[group] if weight.ds_persist]


def _finish_gathering(gathers: list[Any], _: Any, original: Any, *timers: Any) -> None:
    while gathers:
        gathers.pop(0).wait()
    original(*timers)
