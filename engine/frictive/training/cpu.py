"""Two things that make a model faster on a CPU and change no result beyond rounding."""

import ctypes
import platform

import torch
from torch import nn

from frictive.training import linear

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def tune(model: nn.Module) -> None:
    if not torch.cuda.is_available():
        keep_freed_memory()
        linear.fuse(model, share_inputs=False)


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the system, which must then zero it page by page for the next step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
