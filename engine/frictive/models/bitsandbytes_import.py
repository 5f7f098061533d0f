"""bitsandbytes, imported without a download and without torch's compiler. The other modules take it from here.

On a CPU with AVX-512 and bf16 its import asks the package `kernels` for a kernel from the Hub, and does without if that
fails. PEFT imports bitsandbytes for every LoRA adapter, so this must come first in runs that quantise nothing too.
"""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch

from frictive.overrides import replaced

__all__ = ["bitsandbytes"]

_compile = torch.compile


def _compile_at_first_call(function: Callable | None = None, **options: Any) -> Callable:
    """`torch.compile` imports the whole compiler as it decorates a function, and few runs call any of these."""
    if function is None:
        return partial(_compile_at_first_call, **options)
    compiled = cache(partial(_compile, function, **options))
    return wraps(function)(lambda *args, **kwargs: compiled()(*args, **kwargs))


logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing `kernels`
_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None  # type: ignore[assignment]  # importing it now fails
try:
    with replaced(torch, "compile", _compile_at_first_call):
        import bitsandbytes
finally:
    del sys.modules["kernels"]
    if _kernels:
        sys.modules["kernels"] = _kernels
