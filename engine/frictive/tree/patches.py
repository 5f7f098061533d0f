"""Every change that scoring makes to another library's objects, and every private name of theirs that it uses.

Each change lasts for a `with` block. If a library renames one of these names, its use here raises an error.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten
from transformers.modeling_layers import GradientCheckpointingLayer

from frictive.overrides import replaced, require_attribute
from frictive.tree.interface import IMPLEMENTATION_NAME

# Models may share a config, so threads take turns to patch any of them.
PATCH_LOCK = threading.RLock()
# With this set, as on some CPUs, a 4-bit layer of bitsandbytes in evaluation mode repacks its weight for good at the
# first input without a gradient. The kernel that it then uses has no backward pass.
REPACKS = "support_avx512bf16_for_cpu"


def replaced_forward(module: nn.Module, forward: Callable) -> AbstractContextManager[None]:
    """The module's hooks still run around the new forward."""
    return replaced(module, "forward", forward)


@contextmanager
def replaced_forwards(model: nn.Module, forwards: Mapping[nn.Module, Callable]) -> Iterator[None]:
    """`replaced_forward` for several modules of a model. It holds again when a checkpointed layer is recomputed."""

    @contextmanager
    def within(scope: nn.Module) -> Iterator[None]:
        with PATCH_LOCK, ExitStack() as stack:
            for module in filter(forwards.__contains__, modules_outside_lora(scope)):
                stack.enter_context(replaced_forward(module, forwards[module]))
            yield

    with _also_when_recomputed(model, within):
        yield


def called_as(module: nn.Module, function: Callable) -> AbstractContextManager[None]:
    """Calling the module calls `function`, and none of the module's hooks."""
    return replaced(module, "_call_impl", function)


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Unlike `model.eval()` and then `model.train()`, this gives each module its own mode back."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(replaced(module, "training", False))
            if REPACKS in vars(module):
                stack.enter_context(replaced(module, REPACKS, False))
        yield


@contextmanager
def head_as_logits(
    inner: nn.Module, head: nn.Module, head_forward: Callable[[Tensor], Any], input_shape: tuple[int, ...]
) -> Iterator[None]:
    """Within this, `head_forward` runs as the head's forward, and the model returns its result as `logits`.

    The result is a tuple of tensors. The model would scale or cap it, so it is given dummy logits to work on.
    Every module is still entered and left as usual, so ZeRO-3 and FSDP gather the head's weight, and the hooks
    that they hang on outputs lie on the gradient's path.
    """
    model_forward = inner.forward
    head_outputs = []

    def swap_for_dummy_logits(module: nn.Module, args: tuple, output: tuple[Tensor, ...]) -> Tensor:
        head_outputs.append(output)
        return output[0].new_zeros(*input_shape, 1)

    def forward_with_head_output(*args: Any, **kwargs: Any) -> Any:
        output = model_forward(*args, **kwargs)
        output.logits = head_outputs.pop()
        return output

    with (
        replaced_forward(head, head_forward),
        head.register_forward_hook(swap_for_dummy_logits),
        replaced_forward(inner, forward_with_head_output),
    ):
        yield


@contextmanager
def tree_attention(model: Any) -> Iterator[None]:
    """Within this, the model takes its attention function as the keyword `attend`.

    A layer checkpointed within it is on the tree again when the backward pass recomputes it, however much later.
    """

    # The public `set_attn_implementation` walks every module and validates the implementation anew. It would run twice
    # for each micro-batch and for each recomputed layer, and would also switch a multimodal model's other towers.
    @contextmanager
    def selected(scope: nn.Module) -> Iterator[None]:
        with PATCH_LOCK, ExitStack() as stack:
            stack.enter_context(replaced(config, "_attn_implementation_internal", IMPLEMENTATION_NAME))
            if has_temperature:
                stack.enter_context(_temperature_by_depth(model.get_decoder(), scope))
            yield

    config = model.config.get_text_config()
    has_temperature = getattr(config, "attn_temperature_tuning", False)
    with _also_when_recomputed(model, selected):
        yield


@contextmanager
def _temperature_by_depth(decoder: nn.Module, scope: nn.Module) -> Iterator[None]:
    """Llama 4 scales a query by its index in the batch. This has our attention function scale it by its position id."""

    def pass_depths(_: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        return args, kwargs | {"temperature_depths": kwargs["position_ids"]}

    with decoder.register_forward_pre_hook(pass_depths, with_kwargs=True), ExitStack() as stack:
        for module in modules_outside_lora(scope):
            if "attn_temperature_tuning" in vars(module):
                stack.enter_context(replaced(module, "attn_temperature_tuning", False))
        yield


@contextmanager
def _also_when_recomputed(model: nn.Module, patch: Callable[[nn.Module], Any]) -> Iterator[None]:
    """Enters `patch(model)` now, and `patch(layer)` each time that a layer which is checkpointed meanwhile runs."""

    def patched(layer: nn.Module, checkpoint: Callable, function: Callable, /, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(patch(layer)(function), *args, **kwargs)

    with patch(model), ExitStack() as stack:
        for module in modules_outside_lora(model):
            if name := _checkpoint_attribute(module):
                stack.enter_context(replaced(module, name, partial(patched, module, getattr(module, name))))
        yield


def is_checkpointed(layer: nn.Module) -> bool:
    """Whether the backward pass may recompute the layer, or a part of it."""
    return any(_checkpoint_attribute(module) for module in layer.modules())


def uses_attention_interface(model: Any) -> bool:
    return model._can_set_attn_implementation()


def forward_hooks(module: nn.Module) -> list[Callable]:
    return list(module._forward_hooks.values())


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def flatten(nested: Any) -> tuple[list[Any], Callable[[Any], Any]]:
    """The leaves of nested tuples, lists and dictionaries, and a function that puts other leaves in their places."""
    leaves, structure = tree_flatten(nested)
    return leaves, structure.unflatten


class Peak(TorchDispatchMode):
    """The bytes that new tensors hold now, and the most that they held at once. It counts on the meta device too."""

    def __init__(self, existing: Iterable[Tensor]) -> None:
        super().__init__()
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)
        self.now = self.most = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = function(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in flatten(result)[0] if isinstance(x, Tensor)):
            if storage not in self._seen:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, amount: int) -> None:
        self.now += amount
        self.most = max(self.most, self.now)


def _checkpoint_attribute(module: nn.Module) -> str | None:
    """The attribute that holds the module's checkpointing function, if it has one."""
    in_torch = "checkpoint_fn"
    in_transformers = "_gradient_checkpointing_func"
    if isinstance(module, CheckpointWrapper):
        require_attribute(module, in_torch)
    if isinstance(module, GradientCheckpointingLayer) and module.gradient_checkpointing:
        require_attribute(module, in_transformers)
    return next((name for name in (in_transformers, in_torch) if name in vars(module)), None)


def modules_outside_lora(module: nn.Module) -> Iterator[nn.Module]:
    """Most modules are inside LoRA's layers, and this runs for each micro-batch, so it leaves those out."""
    yield module
    if "base_layer" not in module._modules:
        for child in module.children():
            yield from modules_outside_lora(child)
