"""How fast a step was, and how much memory it took."""

import time

import torch

from frictive import distributed
from frictive_kernels.backend import matmul_fp32

LONG_ENOUGH = 2e-3  # seconds, for a matmul to time the device and not its launch


class Meter:
    def __init__(self, flops_per_token: float) -> None:
        self._flops_per_token = flops_per_token
        self._peak = sum(distributed.all_gather(_matmul_flops()))

    def __call__(self, tokens_flat: float, tokens_computed: float, seconds: float) -> dict[str, float]:
        return {
            "seconds": seconds,
            "tokens_per_second": tokens_flat / seconds,
            "share_of_peak_flops": self._flops_per_token * tokens_computed / seconds / self._peak,
            "peak_memory_bytes": max(distributed.all_gather(distributed.peak_bytes())),
        }


def _matmul_flops() -> float:
    """FLOP/s in a large matrix product, measured: in bf16 on a GPU, and in fp32 on a CPU."""
    device = distributed.device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    for size in (768, 2048, 8192):
        matrix = torch.linspace(-1, 1, size * size, device=device).view(size, size).to(dtype)
        seconds = []
        for _ in range(4):
            began = time.perf_counter()
            matmul_fp32(matrix, matrix)[0, 0].item()
            seconds.append(time.perf_counter() - began)
        if device.type == "cpu" or min(seconds) > LONG_ENOUGH:
            break
    return 2 * size**3 / min(seconds)
