"""Makes a model faster on a CPU, and changes no result beyond rounding."""

import torch
from torch import nn

from frictive import allocator
from frictive.models.layers import linear


def tune(model: nn.Module) -> None:
    if not torch.cuda.is_available():
        allocator.keep_freed_memory()
        linear.fuse(model, share_inputs=False)
