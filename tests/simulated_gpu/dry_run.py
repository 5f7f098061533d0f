"""Running without floating-point values, so that a model of any size can be counted.

Integer work, such as indexing the token tree, still runs, and so do a step's few counters in float64. Every other
floating-point result reads as zero, and its pages are never written, so it takes none of this machine's memory.
"""

import mmap
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

MAP_NORESERVE = 0x4000
active = False
_known_shapes = {}


@contextmanager
def without_values():
    global active
    before, active = active, True
    try:
        yield
    finally:
        active = before


def run(operator, implementation, args, kwargs, written):
    """`written` holds the arguments that the operator changes."""
    returns = operator._schema.returns
    if written:
        if not any(map(_is_skipped, written)):
            return implementation(*args, **kwargs)
        if all(result.alias_info for result in returns):
            return tuple(written) if len(returns) > 1 else written[0] if returns else None
    result = _shapes_of_result(operator, args, kwargs)
    if any(isinstance(leaf, torch.Tensor) and _is_skipped(leaf) for leaf in tree_leaves(result)):
        return tree_map_only(torch.Tensor, _untouched, result)
    return implementation(*args, **kwargs)


def _is_skipped(tensor):
    is_bookkeeping = tensor.dtype == torch.float64 and tensor.dim() == 1 and len(tensor) < 100
    return tensor.is_floating_point() and not is_bookkeeping


def _shapes_of_result(operator, args, kwargs):
    """As meta tensors. Working them out is slow, and every layer asks for the same."""
    key = (operator, _described(args), _described(tuple(kwargs.items())))
    if key not in _known_shapes:
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        _known_shapes[key] = operator(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    return _known_shapes[key]


def _described(value):
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return (value.shape, value.stride(), value.dtype) if isinstance(value, torch.Tensor) else (type(value), value)


def _on_meta(tensor):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _untouched(meta):
    if not meta.numel():
        return torch.empty(meta.shape, dtype=meta.dtype)
    pages = mmap.mmap(-1, meta.untyped_storage().nbytes(), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=meta.dtype).set_(storage, 0, meta.shape, meta.stride())


def collective(operator, args, kwargs):
    """Sends nothing of a floating-point tensor."""

    def emptied(tensor):
        return tensor.new_empty(0) if tensor.is_floating_point() else tensor

    return operator(*tree_map_only(torch.Tensor, emptied, args), **kwargs)
