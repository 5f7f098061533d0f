"""The dispatch mode that every operator passes through. It refuses mixed devices, tags results and reports events."""

import functools
import threading

import torch
import torch._dynamo  # it inspects torch while it is imported, so that must not happen under the mode
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import cuda_only, dry_run, events, nccl
from simulated_gpu.placement import CPU, Place, is_ordinary, names_cuda, place_of, put, state, suspended

aten = torch.ops.aten
Key = torch._C.DispatchKey
WRITTEN_IN_PYTHON = ("frictive", "torch_attn", "transformers")  # namespaces of operators that call other operators
CROSSES_DEVICES = {aten.copy_, aten._foreach_copy_, aten.set_, aten._has_compatible_shallow_copy_type}
INDEXES = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}  # their indices may be on the host
WAITS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select, aten._unique2, aten.allclose}
NO_KERNEL = {
    *(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided),
    *(aten._unsafe_view, aten.set_, aten._has_compatible_shallow_copy_type),
}


class Device(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if state.suspended:
            return operator(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        if _is_composite(operator):
            with self:
                return operator._op_dk(Key.CompositeImplicitAutograd, *args, **kwargs)
        if operator.namespace in WRITTEN_IN_PYTHON:
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(Key.CPU), *args, **kwargs)
        inputs = tensors_in([*args, *kwargs.values()])
        if operator.namespace == "c10d":
            return nccl.collective(operator, args, kwargs, inputs)
        return _run(operator, args, dict(kwargs), inputs)


def install():
    start_thread = threading.Thread._bootstrap_inner

    def start_on_device(thread):
        with Device():  # a dispatch mode belongs to one thread
            start_thread(thread)

    threading.Thread._bootstrap_inner = start_on_device
    Device().__enter__()


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for member in value for tensor in tensors_in(member)]
    return [value] if isinstance(value, torch.Tensor) else []


@functools.cache
def _is_composite(operator):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")


@functools.cache
def _signature(operator):
    """The names of its arguments, and of those that it writes."""
    arguments = operator._schema.arguments
    written = frozenset(argument.name for argument in arguments if argument.is_write)
    return [argument.name for argument in arguments], written


def _run(operator, args, kwargs, inputs):
    if operator.overloadpacket is aten.record_stream:
        return None
    places = [place_of(tensor) for tensor in inputs]
    place = _place_of_result(inputs, places, kwargs)
    if names_cuda(kwargs.get("device")):
        kwargs["device"] = CPU
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    existing = [tensor for tensor, where in zip(inputs, places, strict=True) if where is not Place.EITHER]
    storages = {tensor.untyped_storage()._cdata for tensor in existing if is_ordinary(tensor)}

    if place is Place.DEVICE:
        result = _run_on_device(operator, args, kwargs, Place.DEVICE in places and Place.HOST in places)
    else:
        result = operator(*args, **kwargs)
    for output in tensors_in(result):
        if is_ordinary(output) and output.untyped_storage()._cdata not in storages:
            put(output, place)
    return result


def _place_of_result(inputs, places, kwargs):
    if state.destination:
        return state.destination
    if Place.DEVICE in places or names_cuda(kwargs.get("device")):
        return Place.DEVICE
    if any(place is Place.HOST and tensor.dim() for tensor, place in zip(inputs, places, strict=True)):
        return Place.HOST
    return Place.EITHER if Place.EITHER in places or not inputs else Place.HOST


def _run_on_device(operator, args, kwargs, is_mixed):
    names, written_names = _signature(operator)
    arguments = dict(zip(names, args, strict=False)) | kwargs
    written = tensors_in([value for name, value in arguments.items() if name in written_names])
    if is_mixed:
        _refuse_mixing(operator, arguments, written)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    kind = _kind(operator, arguments, is_mixed)
    implementation = cuda_only.OPERATORS.get(operator, operator)
    with suspended():
        if dry_run.active and not (
            operator.is_view or operator.overloadpacket in (*WAITS, aten.set_, aten._unsafe_view)
        ):
            result = dry_run.run(operator, implementation, args, kwargs, written)
        else:
            result = implementation(*args, **kwargs)
        events.emit(kind, operator.overloadpacket.__name__, arguments, tensors_in(result), written_names)
    return result


def _refuse_mixing(operator, arguments, written):
    """A scalar on the host may be read, and a few operators take more from it."""
    if operator.overloadpacket in CROSSES_DEVICES:
        return
    exempt = "indices" if operator.overloadpacket in INDEXES else None
    for tensor in tensors_in([value for name, value in arguments.items() if name != exempt]):
        is_read_scalar = not tensor.dim() and not any(tensor is other for other in written)
        if place_of(tensor) is Place.HOST and not tensor.is_meta and not is_read_scalar:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda and cpu ({operator})")


def _kind(operator, arguments, is_mixed):
    packet = operator.overloadpacket
    if operator.is_view or packet in NO_KERNEL:
        return "view"
    if packet is aten.copy_ and is_mixed:
        return "copy" if arguments.get("non_blocking") else "sync"
    indices = tensors_in(arguments["indices"]) if packet in INDEXES else []
    waits_for_index = any(index.dtype == torch.bool or place_of(index) is Place.HOST for index in indices)
    return "sync" if packet in WAITS or waits_for_index else "kernel"
