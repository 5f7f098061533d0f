"""`torch.cuda`, `torch.accelerator` and autocast, for one H100 to each rank."""

import contextlib
import os
from types import SimpleNamespace

import torch

from simulated_gpu import events
from simulated_gpu.placement import CUDA, memory

PROPERTIES = SimpleNamespace(
    name="Simulated H100",
    major=9,
    minor=0,
    total_memory=memory.capacity,
    multi_processor_count=4,  # not 132: kernels start a program for each, and the interpreter runs them in turn
    memory_clock_rate=2_619_000,
    memory_bus_width=5120,
)


class _Inert(contextlib.nullcontext):
    """A stream, an event or a device guard. All work is done when its call returns, so these have nothing to do."""

    def __init__(self, *_, **__):
        super().__init__()

    def __getattr__(self, name):
        return lambda *_, **__: name != "is_capturing"


ANSWERS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "is_current_stream_capturing": False,
    "device_count": int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or "1"),
    "current_device": CUDA.index,
    "get_device_name": PROPERTIES.name,
    "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
    "get_device_properties": PROPERTIES,
    "get_rng_state": torch.get_rng_state(),
    "memory_stats": {},
    "memory_reserved": 0,
    "max_memory_reserved": 0,
    "current_stream": _Inert(),
    "default_stream": _Inert(),
}
IGNORED = "_lazy_init init set_device empty_cache manual_seed manual_seed_all set_rng_state"


def install():
    cuda = torch.cuda
    for name, answer in (ANSWERS | dict.fromkeys(IGNORED.split())).items():
        setattr(cuda, name, lambda *_, answer=answer, **__: answer)
    cuda.Stream = cuda.Event = cuda.stream = cuda.device = cuda.device_of = _Inert
    cuda.synchronize = lambda *_, **__: events.emit("sync", "synchronize")
    cuda.memory_allocated = lambda *_: memory.used
    cuda.max_memory_allocated = lambda *_: memory.peak
    cuda.reset_peak_memory_stats = lambda *_: setattr(memory, "peak", memory.used)
    cuda.mem_get_info = lambda *_: (memory.capacity - memory.used, memory.capacity)
    cuda.nccl.version = lambda: (2, 28, 0)
    cuda.nvtx.range_push = cuda.nvtx.range_pop = lambda *_: None

    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.accelerator.current_device_index = cuda.current_device
    for name in ("is_available", "device_count", "synchronize", "current_stream", "empty_cache"):
        setattr(torch.accelerator, name, getattr(cuda, name))

    # The tensors are really on the CPU, so the CPU's autocast stands in for CUDA's.
    torch.autocast.__init__ = _with_cpu_for_cuda(torch.autocast.__init__)
    torch.is_autocast_enabled = _with_cpu_for_cuda(torch.is_autocast_enabled)
    torch.get_autocast_dtype = _with_cpu_for_cuda(torch.get_autocast_dtype)


def _with_cpu_for_cuda(function):
    def renamed(value):
        return "cpu" if isinstance(value, str) and value == "cuda" else value

    return lambda *args, **kwargs: function(*map(renamed, args), **{k: renamed(v) for k, v in kwargs.items()})
