"""Where each tensor pretends to be, and how much of the device's memory is in use.

The tag is on the storage, so views, `.data =` and autograd carry it without help.
"""

import os
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

import torch

CPU = torch.device("cpu")
CUDA = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
real_device = torch._C.TensorBase.device.__get__


class Place(Enum):
    HOST = "host"
    DEVICE = "device"
    EITHER = "either"  # made inside C++ with another tensor's options, which the simulator cannot see


@dataclass
class Memory:
    capacity: int
    used: int = 0
    peak: int = 0
    is_limited: bool = True

    def change(self, amount):
        if self.is_limited and amount > 0 and self.used + amount > self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {amount} bytes")
        self.used += amount
        self.peak = max(self.peak, self.used)


class _ThreadState(threading.local):
    destination = None  # the Place that a factory function was asked for
    suspended = False  # the simulator's own work sees plain CPU tensors


memory = Memory(int(float(os.environ.get("SIMULATED_GPU_GIB", "80")) * 2**30))
state = _ThreadState()


def is_ordinary(tensor):
    """False for meta and sparse tensors, and for subclasses that only wrap others."""
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return not wraps and real_device(tensor).type == "cpu" and tensor.layout == torch.strided


def place_of(tensor):
    return getattr(tensor.untyped_storage(), "place", Place.HOST) if is_ordinary(tensor) else Place.HOST


def put(tensor, place):
    """Tags the tensor's storage, and returns the tensor."""
    if is_ordinary(tensor):
        storage = tensor.untyped_storage()
        if place is Place.DEVICE and place_of(tensor) is not Place.DEVICE:
            memory.change(storage.nbytes())
            weakref.finalize(storage, memory.change, -storage.nbytes())
        storage.place = place
    return tensor


def names_cuda(device):
    return device is not None and (isinstance(device, int) or torch.device(device).type == "cuda")


def check_index(device):
    if isinstance(device, torch.device) and device.type == "cuda" and device.index not in (None, CUDA.index):
        raise RuntimeError(f"The rank that owns {CUDA} touches {device}")


@contextmanager
def creating_on(place):
    before, state.destination = state.destination, place
    try:
        yield
    finally:
        state.destination = before


@contextmanager
def suspended():
    before, state.suspended = state.suspended, True
    try:
        yield
    finally:
        state.suspended = before
