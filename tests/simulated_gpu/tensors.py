"""What Python sees of a tensor: its device, the functions that create one there, and moves to and from the host."""

import functools

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from simulated_gpu import events
from simulated_gpu.placement import (
    CPU,
    CUDA,
    Place,
    check_index,
    creating_on,
    is_ordinary,
    names_cuda,
    place_of,
    put,
    real_device,
    state,
    suspended,
)  # fmt: skip

Base = torch._C.TensorBase
FACTORIES = "empty empty_strided zeros ones full arange linspace logspace eye rand randn randint randperm scalar_tensor"
FACTORIES_LIKE = "empty_like zeros_like ones_like full_like rand_like randn_like"
METHODS_LIKE = "new_empty new_zeros new_ones new_full"


def install():
    _device_constructors()  # `with torch.device(...)` must learn the originals
    for name in FACTORIES.split():
        setattr(torch, name, _factory(getattr(torch, name), inherits=False))
    for name in FACTORIES_LIKE.split():
        setattr(torch, name, _factory(getattr(torch, name), inherits=True))
    for name in METHODS_LIKE.split():
        setattr(Tensor, name, _factory(getattr(Base, name), inherits=True))
    torch.tensor = _from_data(torch.tensor, copies=True)
    torch.as_tensor = _from_data(torch.as_tensor, copies=False)
    Tensor.new_tensor = _new_tensor

    Tensor.device = property(lambda self: CUDA if _shows_cuda(self) else real_device(self))
    Tensor.is_cuda = property(_shows_cuda)
    Tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    Tensor.get_device = lambda self: CUDA.index if _shows_cuda(self) else -1
    Tensor.to = _to
    Tensor.cpu = lambda self, **_: self.to(CPU)
    Tensor.cuda = lambda self, *_, **__: self.to(CUDA)
    Tensor.numpy = _numpy
    Tensor.tolist = _tolist
    Tensor.pin_memory = _pin_memory
    Tensor.is_pinned = lambda self, device=None: False
    Tensor.record_stream = lambda self, stream: None
    Tensor.__deepcopy__ = functools.partialmethod(_deepcopy, Tensor.__deepcopy__)


def _shows_cuda(tensor):
    return not state.suspended and place_of(tensor) is not Place.HOST


def _is_simulated(device):
    check_index(device)
    return not state.suspended and (device is None or names_cuda(device) or torch.device(device).type == "cpu")


def _factory(create, inherits):
    """With `inherits`, the result is by default where the first argument is."""

    @functools.wraps(create)
    def create_in_place(*args, **kwargs):
        device = kwargs.get("device")
        if not _is_simulated(device) or kwargs.get("out") is not None:
            return create(*args, **kwargs)
        place = place_of(args[0]) if inherits and device is None else Place.DEVICE if names_cuda(device) else Place.HOST
        kwargs.pop("pin_memory", None)
        if device is not None:
            kwargs["device"] = CPU
        with creating_on(place):
            return put(create(*args, **kwargs), place)

    return create_in_place


def _from_data(create, copies):
    @functools.wraps(create)
    def create_and_move(data, *args, device=None, pin_memory=False, **kwargs):
        if not _is_simulated(device):
            return create(data, *args, device=device, **kwargs)
        if isinstance(data, Tensor):
            source = data.detach() if copies else data
            return source.to(device if device is not None else data.device, kwargs.get("dtype"), copy=copies)
        with creating_on(Place.HOST):
            tensor = put(create(data, *args, **kwargs, **({} if device is None else {"device": CPU})), Place.HOST)
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad) if names_cuda(device) else tensor

    return create_and_move


def _new_tensor(self, data, dtype=None, device=None, **options):
    return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device, **options)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.origin = place_of(tensor)
        with suspended():
            return put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, grad):
        return _Move.apply(grad, ctx.origin), None


def _to(self, *args, copy=False, **kwargs):
    if len(args) == 4:  # device, dtype, non_blocking, copy
        *args, copy = args
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if args and isinstance(args[0], Tensor):
        device = args[0].device
    options = {"dtype": dtype or self.dtype, "copy": copy} | ({"memory_format": memory_format} if memory_format else {})
    if device is None or self.is_meta or not _is_simulated(device):
        return Base.to(self, device=CPU if names_cuda(device) else device, **options)
    if place_of(self) is Place.EITHER:
        put(self, Place.DEVICE)
    place = Place.DEVICE if names_cuda(device) else Place.HOST
    if place_of(self) is place or not is_ordinary(self):
        return Base.to(self, **options)
    events.emit("copy" if non_blocking else "sync", f"to the {place.value}")
    return Base.to(_Move.apply(self, place), **options | {"copy": False})


def _numpy(self, force=False):
    if place_of(self) is Place.DEVICE and not force and not state.suspended:
        raise TypeError(f"can't convert {CUDA} device type tensor to numpy. Use Tensor.cpu()")
    with _disable_current_modes():
        return Base.numpy(self, force=force)


def _tolist(self):
    if _shows_cuda(self):
        events.emit("sync", "tolist")
    with _disable_current_modes():
        return Base.tolist(self)


def _pin_memory(self, device=None):
    if place_of(self) is Place.DEVICE:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return self.clone()


def _deepcopy(self, deepcopy, memo):
    with suspended():
        return put(deepcopy(self, memo), place_of(self))
