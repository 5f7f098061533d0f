"""Top-k and top-p: the tokens that a sampler keeps, and log-probabilities that are normalised over those alone."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

LOGITS_AT_ONCE = 2**24  # 64 MiB in fp32, and a sort needs several times that
BYTES_PER_LOGIT = 32  # while a sampler draws a token: for the logits, a sort, and a cumulative sum in float64


class Truncation(NamedTuple):
    """As in `transformers` and vLLM, top-k comes first. Top-p then keeps the fewest tokens that have that share."""

    top_p: float  # 1 keeps every token
    top_k: int  # and so does 0

    @property
    def drops_tokens(self) -> bool:
        return self.top_p < 1 or self.top_k > 0


def lowest_kept(logits: Tensor, truncation: Truncation) -> Tensor:
    """The lowest logit that each row keeps. [R, V] -> [R, 1]"""
    top_p, top_k = truncation
    if 0 < top_k < logits.shape[1]:
        descending = logits.topk(top_k).values
    elif logits.is_cpu:  # NumPy's sort is vectorised, and torch's is not
        descending = torch.from_numpy(np.sort(logits.numpy())).flip(1)
    else:
        descending = logits.sort(descending=True).values
    if top_p == 1:
        return descending[:, -1:]
    cumulative = descending.softmax(1).cumsum_(1)
    return descending.gather(1, (cumulative[:, :-1] < top_p).sum(1, keepdim=True))


@torch.no_grad()
def kept_logprobs(
    logits_at: Callable[[Tensor], Tensor],
    hidden_index: Tensor,
    target_ids: Tensor,
    vocab_size: int,
    truncation: Truncation,
) -> Tensor:
    """Each target's log-probability among the kept tokens. [M], [M] -> fp32 [M]

    `logits_at` gives the fp32 logits, at the temperature, for a part of `hidden_index`. A sampler drew each target,
    so it is kept, with every likelier token, even where rounding would put it just outside.
    """
    size = max(1, LOGITS_AT_ONCE // vocab_size)
    parts = []
    for indices, targets in zip(hidden_index.split(size), target_ids.split(size), strict=True):
        logits = logits_at(indices)
        picked = logits.gather(1, targets[:, None])
        lowest = torch.minimum(lowest_kept(logits, truncation), picked)
        parts.append(picked[:, 0] - logits.masked_fill(logits < lowest, -torch.inf).logsumexp(1))
    return torch.cat(parts)
