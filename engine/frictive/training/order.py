"""Which rows each step takes. It depends on the seed alone, not on the ranks."""

import math
from itertools import count, islice

import numpy as np

from frictive.training.settings import Settings


def steps(rows: int, settings: Settings) -> list[np.ndarray]:
    """The last step of an epoch takes what is left, so every row is seen once in each."""
    starts = range(0, rows, settings.batch_size)
    orders = (
        np.random.default_rng([settings.seed, epoch]).permutation(rows) if settings.shuffle else np.arange(rows)
        for epoch in count()
    )
    batches = (order[start : start + settings.batch_size] for order in orders for start in starts)
    return list(islice(batches, settings.max_steps or math.ceil(settings.epochs * len(starts))))
