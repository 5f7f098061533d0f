"""A mixer's memory for each token of a path. It differs severalfold between kernels, so it is measured."""

import copy
from dataclasses import dataclass
from importlib.util import find_spec

import torch
from torch import nn

from frictive import distributed
from frictive.tree.patches import Peak, flatten

KERNEL_PACKAGES = ("fla", "mamba_ssm", "causal_conv1d")  # `transformers` runs them on a GPU, where they are installed
TOKENS = 256  # a whole number of any scan's chunks
# For a mixer that cannot run alone: bytes for each value that it projects a token to. The delta rule takes about this.
TYPICAL_BYTES = 32


@dataclass(frozen=True)
class PathMemory:
    """Bytes for one token."""

    saved: int = 0  # for the backward pass
    peak: int = 0  # over a forward and a backward pass


def path_memory(mixer: nn.Module, hidden: int, projected: int, dtype: torch.dtype) -> PathMemory:
    """`mixer` is on the meta device. It takes `hidden` values of a token, and projects them to `projected`."""
    has_kernels = torch.cuda.is_available() and any(map(find_spec, KERNEL_PACKAGES))
    device = distributed.device() if has_kernels else torch.device("meta")
    try:
        return _measure(copy.deepcopy(mixer).to_empty(device=device).eval(), hidden, dtype, device)
    except (TypeError, RuntimeError):  # it takes more arguments, or it needs values
        return PathMemory(TYPICAL_BYTES * projected, 2 * TYPICAL_BYTES * projected)
    finally:
        if has_kernels:  # the plan is about to ask how much memory is free
            torch.cuda.empty_cache()


@torch.enable_grad()
def _measure(mixer: nn.Module, hidden: int, dtype: torch.dtype, device: torch.device) -> PathMemory:
    for weight in mixer.parameters():
        nn.init.zeros_(weight).requires_grad_(weight.dim() != 2)  # a matrix's gradient does not grow with the tokens
    inputs = torch.zeros(1, TOKENS, hidden, dtype=dtype, device=device, requires_grad=True)

    def run() -> PathMemory:
        with Peak([inputs, *mixer.parameters()]) as memory:
            total = flatten(mixer(inputs))[0][0].sum()
            saved = memory.now
            total.backward()
        return PathMemory(saved // TOKENS, memory.most // TOKENS)

    if device.type == "cuda":  # Triton takes more memory while it tunes a kernel
        run()
    return run()
