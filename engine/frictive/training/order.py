"""Which rows each step takes. It depends on the seed alone, not on the ranks."""

import math
from itertools import count, islice

import numpy as np

from frictive.training.settings import Settings


def steps(prompts: np.ndarray, settings: Settings, repeats: int = 1) -> list[np.ndarray]:
    """`prompts` names each row's prompt. The last step of an epoch takes what is left, so each sees every row once."""
    rows = np.arange(len(prompts))
    leaders = rows  # the row whose place each row takes
    if settings.group_by_prompt:
        _, first, group = np.unique(prompts, return_index=True, return_inverse=True)
        leaders = first[group]

    def order(epoch: int) -> np.ndarray:
        places = np.random.default_rng([settings.seed, epoch]).permutation(rows) if settings.shuffle else rows
        return places[leaders].argsort(kind="stable")

    starts = range(0, len(rows), settings.batch_size)
    batches = (one[start : start + settings.batch_size] for one in map(order, count()) for start in starts for _ in range(repeats))
    return list(islice(batches, settings.max_steps or math.ceil(settings.epochs * len(starts)) * repeats))
