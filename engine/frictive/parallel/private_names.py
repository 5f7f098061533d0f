"""The private names of DeepSpeed and torch that `parallel/` uses, for want of a public way.

Each fails loudly if its library moves it. Reading a missing name does so by itself, but setting or overriding one
does not, so those are checked first. pyproject.toml bounds the libraries' versions.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from frictive.models.private_names import require
from frictive.parallel.deepspeed_config import Config
from frictive.parallel.deepspeed_import import deepspeed
from frictive.parallel.spans import Span

# Methods of ZeRO-3's optimiser.
REDUCE_SCATTER = "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads"
GRADIENT_NORMS = "_get_norm_groups"
BEFORE_GROUP_UPDATE = "_prepare_fp32_grad_for_sub_group"
AFTER_GROUP_UPDATE = "_release_sub_group"
AFTER_STEP = "_post_step"


def wrap_method(optimizer: Any, name: str, wrapper: Callable) -> None:
    """`wrapper` takes the optimiser and the original method, and then the method's own arguments."""
    require("deepspeed", optimizer, name)
    setattr(optimizer, name, partial(wrapper, optimizer, getattr(optimizer, name)))


def skip_compiled_ops() -> None:
    """The table's one reader compiles an all-reduce, which takes 40 s and needs ninja. Filling it runs compilers."""
    require("deepspeed", deepspeed.ops, "_probe_compatible_ops")  # asking for the table itself would fill it
    deepspeed.ops.__compatible_ops__ = {}


def partition(model: nn.Module, dtype: torch.dtype, config: Config, initialize: Callable) -> None:
    """`zero.Init`, without its broadcast. `initialize(parameter, shard)` calls `shard()` once the shape is right."""
    require("deepspeed", deepspeed.zero.Init, "_zero_init_param")

    class Init(deepspeed.zero.Init):
        def _zero_init_param(self, parameter: Any) -> None:
            def shard() -> None:
                self._convert_to_deepspeed_param(parameter)
                parameter.partition()

            initialize(parameter, shard)

    Init(module=model, dtype=dtype, config_dict_or_path=config)


def keep_gathered_after_its_module(parameter: Any) -> None:
    require("deepspeed", parameter, "is_external_param")
    parameter.is_external_param = True


def link_moments(optimizer: Any) -> None:
    """ZeRO 1 and 2 link only the first parameter group's moments to its weights. This links the rest."""
    optimizer._relink_hp_params_optimizer_state()


def fragment_span(parameter: Any) -> Span:
    """Under ZeRO 1 and 2, the elements of a parameter whose optimiser state this rank holds."""
    if parameter._hp_mapping is None:
        return Span(0, 0)
    address = parameter._hp_mapping.lp_fragment_address
    return Span(address.start, address.start + address.numel)


def fragment(parameter: Any, moment: str | None) -> Tensor:
    """A view of those elements of a moment, or of the master weight."""
    return parameter._hp_mapping.get_hp_fragment(moment)


def master_weights(optimizer: Any) -> dict[Tensor, Tensor]:
    """Without ZeRO, each 16-bit parameter's fp32 copy. An fp32 run has none."""
    if not isinstance(optimizer, deepspeed.runtime.fp16.unfused_optimizer.FP16_UnfusedOptimizer):
        return {}
    return dict(zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True))


def fp32_norms(tensors: list[Tensor]) -> list[Tensor]:
    """In one kernel, and without a copy in fp32."""
    return list(torch._foreach_norm(tensors, dtype=torch.float32))
