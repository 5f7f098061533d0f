"""A simulated CUDA device, on which the unchanged product takes its CUDA branches with real numbers.

    PYTHONPATH=tests python -m simulated_gpu deepspeed recipes/faaf.py --ds zero3.json

Tensors stay on the CPU, and each storage carries a tag that says where it pretends to be. Python sees `cuda`, and
whatever CUDA, NCCL or flash attention would refuse is refused. It cannot show speed, races between streams,
fragmentation, or the rounding of cuBLAS and flash attention. It relies on private names of the torch and Triton
versions in constraints.txt.
"""

import os
import sys
from pathlib import Path


def install():
    """Turns the device on for the rest of this process. Call it before importing anything that uses torch."""
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it while it is imported
    # Before it can see a GPU, so that bitsandbytes loads its kernels for the CPU.
    import frictive.models.bitsandbytes_import  # noqa: F401
    from simulated_gpu import nccl, operators, runtime, tensors, triton_kernels

    for part in (tensors, runtime, nccl, triton_kernels, operators):
        part.install()


def installed():
    return "simulated_gpu.operators" in sys.modules


def environment():
    """The variables with which every new Python process starts on the device."""
    package = Path(__file__).resolve().parent
    folders = [package / "startup", package.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
