"""What fits."""

from typing import Any

import psutil
import torch

from frictive.training import ranks


def free_bytes() -> int:
    """The least that any rank has."""
    if torch.cuda.is_available():
        return min(ranks.gather(torch.cuda.mem_get_info()[0]))
    return min(ranks.gather(psutil.virtual_memory().available // ranks.on_this_machine()))


def max_tokens(config: Any, parameters: int, trained: int, itemsize: int, free: int, checkpointed: bool) -> int:
    hidden = config.hidden_size
    layer = (18 * hidden + 4 * (getattr(config, "intermediate_size", None) or 4 * hidden)) * itemsize
    token = (
        layer * 2 + hidden * itemsize * config.num_hidden_layers if checkpointed else layer * config.num_hidden_layers
    )
    room = free - parameters * itemsize - 20 * trained // ranks.count()
    return min(16384, max(512, int(0.5 * room / token) // 256 * 256))
