"""bitsandbytes, imported without a download. The other modules take it from here.

On a CPU with AVX-512 and bf16 its import asks the package `kernels` for a kernel from the Hub, and does without if that
fails. PEFT imports bitsandbytes for every LoRA adapter, so this must come first in runs that quantise nothing too.
"""

import logging
import sys

__all__ = ["bitsandbytes"]

logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would advise installing `kernels`
_kernels = sys.modules.get("kernels")
sys.modules["kernels"] = None  # type: ignore[assignment]  # importing it now fails
try:
    import bitsandbytes
finally:
    del sys.modules["kernels"]
    if _kernels:
        sys.modules["kernels"] = _kernels
