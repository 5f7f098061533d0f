"""Where a model's weights lie under ZeRO-3."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from frictive import distributed
from frictive.models import lazy_weights, lora
from frictive.models.layers import experts, linear
from frictive.parallel import flat_parameters, private_names
from frictive.parallel.deepspeed_config import Config
from frictive.parallel.deepspeed_import import deepspeed
from frictive.parallel.spans import Span

T = TypeVar("T")

private_names.skip_compiled_ops()


class Root(nn.Module):
    """The module that DeepSpeed is given. ZeRO-3 gathers weights only within its forward."""

    model: nn.Module
    trained: list[flat_parameters.FlatParameter]
    unhooked: nn.Module | None = None

    def __init__(self, model: nn.Module, dtype: torch.dtype, config: Config, *, replicated: bool) -> None:
        """If the model is `replicated` on every rank, DeepSpeed sees only the weights that train, as its own.

        It then gathers once a step, with no hook on any layer, and a frozen base is never sent at all.
        """
        super().__init__()
        lora.cast(model, dtype)
        linear.fuse(model, share_inputs=replicated)
        experts.fuse(model)
        if replicated:
            vars(self)["model"] = model
            self.trained = flat_parameters.small_ones_together(model, dtype) + flat_parameters.proxies(model, dtype)
            self._register(self.trained)
        else:
            self.model = model
            proxies = _keep_fp32_replicated(model, dtype)
            self._register(proxies)
            _shard(self, dtype, config)
            self.trained = flat_parameters.each_alone(model) + [
                replace(flat, parameter=sharded)
                for flat, sharded in zip(proxies, self.parameters(recurse=False), strict=True)
            ]
            # The same weights in modules that DeepSpeed will not hook.
            vars(self)["unhooked"] = copy.deepcopy(model, {id(x): x for x in (*model.parameters(), *model.buffers())})
            for module in model.modules():
                if linear.is_plain_lora(module):  # it computes with its children's weights, and does not call them
                    for parameter in module.parameters():
                        deepspeed.zero.register_external_parameter(module, parameter)
                # Ranks route to different experts, and would wait for each other's gathers.
                if isinstance(getattr(module, "experts", None), nn.ModuleList | nn.ModuleDict):
                    deepspeed.utils.set_z3_leaf_module(module, True)
                if isinstance(module, ParamWrapper):  # it reads the experts' weights, and those of its adapter
                    deepspeed.utils.set_z3_leaf_module(module, True)
                    for factor in (*module.lora_A.parameters(), *module.lora_B.parameters()):
                        private_names.keep_gathered_after_its_module(factor)  # its gradient comes later

    def keep_replicated_weights_gathered(self) -> None:
        """Until it has recorded the order of a pass, ZeRO-3 frees them after each pass and gathers them again.

        That takes its first two steps. Call this once DeepSpeed has marked the weights that persist.
        """
        for parameter in self.parameters(recurse=False):
            if getattr(parameter, "ds_persist", False):
                private_names.keep_gathered_after_its_module(parameter)

    def _register(self, flats: list[flat_parameters.FlatParameter]) -> None:
        for index, flat in enumerate(flats):
            self.register_parameter(f"weight{index}", flat.parameter)

    def forward(self, work: Callable[[nn.Module], T]) -> T:
        for flat in self.trained:
            flat.route_gradients()
        return work(self.model)


def _keep_fp32_replicated(model: nn.Module, dtype: torch.dtype) -> list[flat_parameters.FlatParameter]:
    """Makes buffers of the weights that stay in fp32, which DeepSpeed then neither casts nor shards.

    Returns the proxies of those that train.
    """
    lazy_weights.read_in(model, (parameter for parameter in model.parameters() if parameter.dtype != dtype))
    proxies = flat_parameters.proxies(model, dtype)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.dtype != dtype:
                parameter.data = parameter.data.to(distributed.device())
                delattr(module, name)
                module.register_buffer(name, parameter)
    return proxies


def _shard(model: nn.Module, dtype: torch.dtype, config: Config) -> None:
    """Partitions a model whose weights are lazy. Each rank reads its own slices, and nothing is sent."""
    deepspeed.init_distributed()
    empties = {source: nn.Parameter(torch.empty(0, dtype=dtype), source.requires_grad) for source in model.parameters()}
    sources = {empty: source for source, empty in empties.items()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, empties[parameter])
        for name, buffer in list(module.named_buffers(recurse=False)):
            if not isinstance(buffer, nn.Parameter):
                setattr(module, name, lazy_weights.read(buffer).to(distributed.device(), buffer.dtype, copy=True))

    def read_own_slice(parameter: Any, shard: Callable[[], None]) -> None:
        source = sources.pop(parameter)
        parameter.data = parameter.new_empty(source.shape)  # never written, so a CPU gives it no memory
        shard()
        values = own_span(parameter).of(lazy_weights.read(source))
        parameter.ds_tensor[: len(values)].copy_(values)

    private_names.partition(model, dtype, config, read_own_slice)


def own_span(parameter: Tensor) -> Span:
    """This rank's part of a parameter, as ZeRO-3 divides it. The last ranks' parts may be short or empty."""
    elements = shape(parameter).numel()
    size = math.ceil(elements / distributed.world_size())
    start = distributed.rank() * size
    return Span(start, min(start + size, elements))


def shape(parameter: Tensor) -> torch.Size:
    """The full shape, even of a parameter that is sharded."""
    return getattr(parameter, "ds_shape", parameter.shape)


def gathered_everywhere(tensors: list[Tensor]) -> list[Tensor]:
    """Each tensor, unsharded, on every rank's device. Every rank must call it. Replicated ones are not copied."""
    with deepspeed.zero.GatheredParameters([tensor for tensor in tensors if not tensor.numel()]):
        return [tensor.detach() for tensor in tensors]


def gathered(parameter: Tensor) -> Tensor:
    """An unsharded copy on the first rank's CPU. Every rank must call it, and the others get a meta tensor."""
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().to("cpu" if distributed.rank() == 0 else "meta", copy=True)
