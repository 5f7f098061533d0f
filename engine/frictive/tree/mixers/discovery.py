"""Finds a model's mixers by what they do.

One token is made NaN, attention is kept from mixing, and a mixer is whatever passes the NaN on to another token. NaN
survives any rounding and any weight, even zero, so this finds a mixer however weakly it mixes for now.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from frictive.tree.interface import CannotShare
from frictive.tree.mixers.forward import Mixers, Projections, instances, is_per_token
from frictive.tree.patches import flatten, tree_attention

SHAPE = (1, 67)  # of the input. The length is past a block of 64 tokens, and unlike any other size in a model
MARKED = 1  # the position of the token that is NaN
FURTHEST = {"cuda": 4096, "cpu": 1024}  # the most tokens that are spent on looking for mixing at a greater distance
# Of a config's layer types, those that `attend` covers at any length.
ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}

Hooks = list[tuple[nn.Module, Callable]]  # forward hooks, each with its module


def find_mixers(model: nn.Module, inner: Any, longest: int, device: torch.device) -> Mixers:
    """`inner` is the `transformers` model in `model`. Raises `CannotShare` if tokens mix where no path can follow."""
    decoder = inner.get_decoder()
    trace = _Trace()
    tokens = _tokens(SHAPE[1], device)
    changed = tokens.clone()
    changed[:, MARKED] += 1
    run = partial(_run, model, inner, trace.attend)

    # Every embedding that is looked up anew when one token changes becomes NaN, which finds embeddings of n-grams too.
    tables = {inner.get_input_embeddings(), *(m for m in decoder.modules() if isinstance(m, nn.Embedding))}
    run(tokens, [(table, trace.record_lookup) for table in tables])
    with ExitStack() as stack:
        for module in decoder.modules():
            stack.enter_context(module.register_forward_pre_hook(trace.enter))
        marking = [(table, trace.mark_embedding) for table in tables]
        logits = run(changed, marking + [(module, trace.leave) for module in decoder.modules()])
    if _is_mixed(logits):
        raise CannotShare("it mixes tokens outside its layers")
    if not trace.calls[-1].output[0].isnan().any():
        raise CannotShare("it discards NaN, by which its mixing of tokens is traced")
    _check_layer_kinds(inner, trace)
    mixers = _by_class(decoder, trace)
    _check_long_range(model, inner, mixers, longest, device)
    return mixers


def _tokens(length: int, device: torch.device) -> Tensor:
    return torch.arange(length, device=device)[None] % 3 + 3


def _run(model: nn.Module, inner: Any, attend: Callable, ids: Tensor, hooks: Hooks) -> Tensor:
    """The logits."""
    positions = torch.arange(ids.shape[1], device=ids.device)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
    with tree_attention(inner), ExitStack() as stack:
        for module, hook in hooks:
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
        return model(**inputs, attend=attend, use_cache=False).logits


@dataclass(frozen=True)
class _Call:
    module: nn.Module
    args: tuple
    output: Any
    mixes: bool


@dataclass
class _Trace:
    """Hooks that follow the NaN through one forward pass."""

    lookups: list[tuple] = field(default_factory=list)  # the arguments of each embedding, for the unchanged tokens
    running: list[tuple[nn.Module, int]] = field(default_factory=list)  # each with the length of `calls` at its start
    calls: list[_Call] = field(default_factory=list)  # that have ended
    given_mixed_ids: set[nn.Module] = field(default_factory=set)  # embeddings, whose callers are the mixers
    attending: set[nn.Module] = field(default_factory=set)
    mixers: dict[nn.Module, Projections] = field(default_factory=dict)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        """Each token sees only its own query, key and value."""
        if not len(query) == len(key) == len(value):
            raise CannotShare("its attention has keys that are not tokens")
        self.attending.update(module for module, _ in self.running)
        own = sum(x.mean((1, 2), keepdim=True) for x in (query, key)) + value.mean(1, keepdim=True)
        return own.to(value.dtype).repeat(1, query.shape[1], 1)

    def record_lookup(self, _: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> None:
        self.lookups.append(args)

    def mark_embedding(self, table: nn.Module, args: tuple, kwargs: dict, output: Tensor) -> Tensor:
        before = self.lookups.pop(0)
        if not args or getattr(args[0], "shape", None) != output.shape[:-1]:  # some tables of positions take no ids
            return output
        changed = args[0] != before[0]
        if _is_mixed(torch.where(changed, torch.nan, 0.0)):
            self.given_mixed_ids.add(table)
        return output.masked_fill(changed[..., None], torch.nan)

    def enter(self, module: nn.Module, _: tuple) -> None:
        self.running.append((module, len(self.calls)))

    def leave(self, module: nn.Module, args: tuple, kwargs: dict, output: Any) -> Any:
        """Notes a mixer, and takes back what it spread, so that the modules after it can be judged too."""
        _, start = self.running.pop()
        leaves, _ = flatten(output)
        is_mixed = any(_is_mixed(x) for x in leaves if is_per_token(x, SHAPE))
        mixes = is_mixed and module not in self.given_mixed_ids and _are_unmixed((args, kwargs))
        if mixes:
            if module in self.attending or isinstance(module, GradientCheckpointingLayer) or not self.running:
                raise CannotShare(f"{type(module).__name__} mixes tokens in code that cannot be run apart from it")
            self.mixers[module] = _projections(module, self.calls[start:], leaves[0])
            output = _unmixed(output, SHAPE)
        self.calls.append(_Call(module, args, output, mixes))
        return output


def _is_mixed(values: Tensor, shape: tuple[int, int] = SHAPE) -> bool:
    """Whether there is a NaN that cannot be put down to the marked token."""
    is_nan = values.isnan()
    if is_per_token(values, shape):
        is_nan[:, MARKED] = False
    return bool(is_nan.any())


def _are_unmixed(inputs: Any) -> bool:
    """Whether these hold tokens in a form that paths can be gathered from, and nothing has mixed them yet."""
    tensors = [x for x in flatten(inputs)[0] if isinstance(x, Tensor)]
    return any(is_per_token(x, SHAPE) for x in tensors) and not any(map(_is_mixed, tensors))


def _unmixed(output: Any, shape: tuple[int, int]) -> Any:
    """A mixer's output, without the NaN that it spread."""
    leaves, rebuild = flatten(output)
    return rebuild([_only_marked(x) if is_per_token(x, shape) and _is_mixed(x, shape) else x for x in leaves])


def _only_marked(values: Tensor) -> Tensor:
    values = values.nan_to_num(1.0)
    values[:, MARKED] = torch.nan
    return values


def _projections(mixer: nn.Module, calls: list[_Call], output: Any) -> Projections:
    """`calls` are those that the mixer made."""
    names = {child: name for name, child in mixer.named_children() if hasattr(child, "in_features")}
    counts = Counter(call.module for call in calls)
    linear = [
        call
        for call in calls
        if call.module in names and counts[call.module] == len(call.args) == 1 and is_per_token(call.args[0], SHAPE)
    ]
    first = next((call for call in calls if call.mixes or call.module in names), None)
    inputs = []
    if linear and linear[0] is first and _are_unmixed(first.args):
        inputs = [names[call.module] for call in linear if call.args[0] is first.args[0]]
    last = next((names[call.module] for call in linear if call.output is output), None)
    return Projections(tuple(inputs), last)


def _check_long_range(model: nn.Module, inner: Any, mixers: Mixers, longest: int, device: torch.device) -> None:
    """Follows the NaN along a whole sequence, to see that nothing but these mixers spreads it.

    It runs however short `longest` is, since sharded ranks wait for each other's calls.
    """
    context = getattr(inner.config.get_text_config(), "max_position_embeddings", None) or longest
    length = max(SHAPE[1], min(longest, context, FURTHEST[device.type]))
    shape = (1, length)
    decoder = inner.get_decoder()
    is_mixed = []
    hooks: Hooks = [
        (inner.get_input_embeddings(), lambda *call: _only_marked(call[-1])),
        *((mixer, lambda *call: _unmixed(call[-1], shape)) for mixer, _ in instances(decoder, mixers)),
        (decoder, lambda *call: is_mixed.append(_is_mixed(call[-1][0], shape))),
    ]
    with ExitStack() as stack:
        if head := inner.get_output_embeddings():  # so many tokens' logits would take much memory
            stack.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][:, :1]))
        _run(model, inner, _Trace().attend, _tokens(length, device), hooks)
    if any(is_mixed):
        raise CannotShare(f"it has a module that mixes tokens only in sequences longer than {SHAPE[1]}")


def _check_layer_kinds(inner: Any, trace: _Trace) -> None:
    """Refuses what may mix tokens only further apart than any input shows, such as attention to a few chosen keys."""
    config = inner.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    modules = list(inner.get_decoder().modules())
    lists = (module for module in modules if isinstance(module, nn.ModuleList) and len(module) == len(kinds))
    for kind, layer in zip(kinds, next(lists, [inner.get_decoder()] * len(kinds)), strict=True):
        if (
            kind not in ATTENTION_LAYERS
            and layer in trace.attending
            and trace.mixers.keys().isdisjoint(layer.modules())
        ):
            raise CannotShare(f"it has {kind} layers")
    on_paths = {module for mixer in trace.mixers for module in mixer.modules()}
    if any(isinstance(module, nn.Conv1d) and module not in on_paths for module in modules):
        raise CannotShare("it has convolutions that no path can be run through")


def _by_class(decoder: nn.Module, trace: _Trace) -> Mixers:
    within = {inner for module in trace.mixers for inner in module.modules() if inner is not module}
    mixers = {type(module): projections for module, projections in trace.mixers.items() if module not in within}
    called = {call.module for call in trace.calls}
    for module, projections in instances(decoder, mixers):
        if module in called and trace.mixers.get(module) != projections:
            raise CannotShare(f"its {type(module).__name__} modules do not all mix tokens in the same way")
    return mixers
