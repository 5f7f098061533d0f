"""Triton kernels, ours and Liger's, under Triton's interpreter."""

import dataclasses
import inspect
import os
import threading

import numpy as np
import torch
import triton
import triton.experimental.gluon.nvidia  # its import fails once TRITON_INTERPRET has changed
import triton.language as tl
from torch.utils._python_dispatch import _disable_current_modes
from triton.language.extra import libdevice
from triton.runtime import interpreter

from simulated_gpu import dry_run, events
from simulated_gpu.placement import Place, place_of, suspended

_interpret = interpreter.GridExecutor.__call__
_convert_argument = interpreter._implicit_cvt
_one_at_a_time = threading.Lock()  # the interpreter patches Triton's modules while a kernel runs


def install():
    triton.jit = lambda function=None, **_: interpreter.InterpretedFunction(function) if function else triton.jit
    del os.environ["TRITON_INTERPRET"]  # with it set, the host's tensors would take the Triton path too
    interpreter.GridExecutor.__call__ = _launch
    interpreter._implicit_cvt = _as_compiled
    # It would repeat each integer operation in 64 bits, for an assertion that it then never makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    # The interpreter has no libdevice, and Liger and TRL use these.
    libdevice.rsqrt = lambda x: tl.math.rsqrt(x)
    libdevice.expm1 = lambda x: tl.exp(x) - 1
    libdevice.tanh = lambda x: 2 * tl.sigmoid(2 * x) - 1


def _as_compiled(argument):
    """A compiled kernel receives a float as an fp32 scalar."""
    if isinstance(argument, float):
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)
    return _convert_argument(argument)


def _launch(executor, *args, **kwargs):
    kernel = executor.fn.__name__
    arguments = dict(zip(inspect.signature(executor.fn).parameters, args, strict=False)) | kwargs
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if place_of(tensor) is Place.HOST:
            raise ValueError(f"Pointer argument {name} of {kernel} cannot be accessed from Triton (cpu tensor?)")
    if not callable(executor.grid) and (executor.grid[0] >= 2**31 or max(executor.grid[1:], default=0) >= 2**16):
        raise RuntimeError(f"Triton Error [CUDA]: invalid argument (the grid of {kernel} is {executor.grid})")
    with _one_at_a_time, suspended(), _disable_current_modes():
        events.emit("triton", kernel, arguments)
        if not dry_run.active:
            _interpret_in_fp32(executor, arguments, tensors)


def _interpret_in_fp32(executor, arguments, tensors):
    """The interpreter's bf16 arithmetic is wrong, so a kernel gets fp32 copies of whole bf16 storages."""
    copies, widened = {}, {}
    for name, tensor in tensors.items():
        if tensor.dtype == torch.bfloat16:
            storage = tensor.untyped_storage()
            flat = torch.empty(0, dtype=torch.bfloat16).set_(storage)
            _, copy = copies.setdefault(storage.data_ptr(), (flat, flat.float()))
            widened[name] = copy.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    dtypes = {name: tl.float32 for name, value in arguments.items() if value is tl.bfloat16}
    with np.errstate(all="ignore"):  # a GPU does not report overflow
        _interpret(executor, **arguments | widened | dtypes)
    for flat, copy in copies.values():
        flat.copy_(copy)
