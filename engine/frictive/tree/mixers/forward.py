"""Runs a mixer's own code on the tree's paths, and its large projections once for each node.

What a causal mixer gives at a token depends only on that token's prefix, so any path through a node gives its output.

Ranks have different trees, and so different numbers of groups of paths. ZeRO-3 needs them all to enter the same modules
equally often. So each submodule is entered once, outside the loop over groups, and within the loop no hook runs.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from frictive.errors import UserError
from frictive.tree.mixers.paths import PathGroup, Paths
from frictive.tree.patches import (
    PATCH_LOCK,
    called_as,
    flatten,
    has_pre_hooks,
    modules_outside_lora,
    replaced,
    replaced_forward,
    replaced_forwards,
)

ModuleWeights = dict[tuple[nn.Module, str], Tensor]  # by their module and their name in it


@dataclass(frozen=True)
class Projections:
    """The names of a mixer's linear layers that can run on nodes. Any others run on paths, with the rest of it."""

    inputs: tuple[str, ...]  # all read one tensor, in which no tokens are mixed yet
    output: str | None  # what it returns, the mixer returns


# By class, so that it also holds for copies, such as those that PEFT swaps in and out.
Mixers = Mapping[type[nn.Module], Projections]


@contextmanager
def mixers_on_paths(model: Any, mixers: Mixers, paths: Paths) -> Iterator[None]:
    """Within this, the model's mixers take and return the nodes of the tree, [1, nodes, ...]."""
    forwards = {
        module: _OnPaths(module, module.forward, projections, paths)
        for module, projections in instances(model.get_decoder(), mixers)
    }
    with replaced_forwards(model, forwards):
        yield


def instances(decoder: nn.Module, mixers: Mixers) -> Iterator[tuple[nn.Module, Projections]]:
    """Leaves out a mixer within a mixer, which runs on paths as a part of the outer one."""
    within: set[nn.Module] = set()
    for module in modules_outside_lora(decoder):
        for kind, projections in mixers.items():
            if isinstance(module, kind) and module not in within:
                within.update(modules_outside_lora(module))
                yield module, projections


def is_per_token(value: Any, shape: tuple[int, int]) -> bool:
    """`shape` is the number of sequences and their length."""
    return isinstance(value, Tensor) and value.shape[:2] == shape


class _ReachedProjection(Exception):
    """Stops a mixer at its first projection, and carries that projection's input."""


@dataclass(frozen=True)
class _OnPaths:
    """A mixer's forward on the tree."""

    mixer: nn.Module
    forward: Callable  # its own
    projections: Projections
    paths: Paths

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(is_per_token(x, self.paths.tree_shape) for x in flatten((args, kwargs))[0]):
            raise UserError(
                f"The model gave {type(self.mixer).__name__} only a part of a batch of {self.paths.tree_shape[1]} "
                "tokens, so its tokens cannot be traced to their sequences. Use smaller batches."
            )
        weights = self._gathered_weights()
        names = list(weights)
        projected = self._project(weights, args, kwargs)
        # Checkpointing can only free the tensors that are arguments of their own.
        leaves, rebuild_inputs = flatten((list(weights.values()), projected, args, kwargs))

        def mix(group: PathGroup, *leaves: Any) -> Any:
            copies, *inputs = rebuild_inputs(leaves)
            return self._mix(group, dict(zip(names, copies, strict=True)), inputs)

        recomputed = partial(checkpoint, mix, use_reentrant=False, preserve_rng_state=self.mixer.training)
        by_group = [
            flatten((recomputed if group.recomputed and torch.is_grad_enabled() else mix)(group, *leaves))
            for group in self.paths.groups
        ]
        outputs = [self._on_nodes(parts) for parts in zip(*(parts for parts, _ in by_group), strict=True)]
        if self.projections.output:
            outputs[0] = self.mixer.get_submodule(self.projections.output)(outputs[0])
        _, rebuild_output = by_group[0]
        return rebuild_output(outputs)

    def _project(self, weights: ModuleWeights, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
        """The input projections of the nodes. The mixer may scale what it is given, so it is run as far as them."""
        names = self.projections.inputs
        if not names:
            return []

        def stop(hidden: Tensor) -> NoReturn:
            raise _ReachedProjection(hidden)

        try:
            with self._unhooked(weights, {names[0]: stop}):
                self.forward(*args, **kwargs)
        except _ReachedProjection as reached:
            [hidden] = reached.args
        return [self.mixer.get_submodule(name)(hidden) for name in names]

    def _mix(self, group: PathGroup, weights: ModuleWeights, inputs: list[Any]) -> Any:
        """The mixer's output at the nodes that the group owns, before the output projection."""
        leaves, rebuild = flatten(inputs)
        projected, args, kwargs = rebuild(
            [group.spread(x) if is_per_token(x, self.paths.tree_shape) else x for x in leaves]
        )
        stand_ins: dict[str, Callable] = {
            name: partial(_constant, x) for name, x in zip(self.projections.inputs, projected, strict=True)
        }
        if self.projections.output:
            stand_ins[self.projections.output] = _identity
        with self._unhooked(weights, stand_ins):
            outputs, rebuild = flatten(self.forward(*args, **kwargs))
        # Anything else that it returns, such as its last state, has no meaning on a tree.
        return rebuild([group.pick(x) if is_per_token(x, group.shape) else None for x in outputs])

    def _on_nodes(self, parts: tuple[Any, ...]) -> Tensor | None:
        """One output, from each group. A state passes for tokens in a group whose length is its number of heads."""
        if any(part is None for part in parts):
            return None
        return torch.cat(parts).index_select(0, self.paths.node_order)[None]

    def _submodules_on_paths(self) -> list[nn.Module]:
        on_nodes = {*self.projections.inputs, self.projections.output}
        return [
            module for name, child in self.mixer.named_children() if name not in on_nodes for module in child.modules()
        ]

    def _gathered_weights(self) -> ModuleWeights:
        """Copies of the weights that run on paths, where a hook may gather them only while their module runs."""
        weights: ModuleWeights = {}
        for module in filter(has_pre_hooks, [self.mixer, *self._submodules_on_paths()]):
            names = [name for name, _ in module.named_parameters(recurse=False)]
            copy = partial(_copies, module, names)
            if names:
                with replaced_forward(module, copy):
                    copies = copy() if module is self.mixer else module()  # the mixer has been entered already
                weights |= {(module, name): tensor for name, tensor in zip(names, copies, strict=True)}
        return weights

    @contextmanager
    def _unhooked(self, weights: ModuleWeights, stand_ins: Mapping[str, Callable]) -> Iterator[None]:
        with PATCH_LOCK, ExitStack() as stack:
            # As the probe saw it. In training mode, Mamba's kernels read a projection's weight and never call it.
            stack.enter_context(replaced(self.mixer, "training", False))
            for (module, name), weight in weights.items():
                stack.enter_context(replaced(module, name, weight))
            for module in self._submodules_on_paths():
                stack.enter_context(called_as(module, module.forward))
            for name, stand_in in stand_ins.items():
                stack.enter_context(called_as(self.mixer.get_submodule(name), stand_in))
            yield


def _copies(module: nn.Module, names: list[str]) -> tuple[Tensor, ...]:
    return tuple(getattr(module, name).clone() for name in names)


def _constant(output: Tensor, _: Tensor) -> Tensor:
    return output


def _identity(hidden: Tensor) -> Tensor:
    return hidden
