"""Which rows each step takes. It depends on the seed alone, not on the ranks."""

import math
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from frictive.config import Settings


def steps(prompts: np.ndarray, settings: Settings, repeats: int = 1) -> list[np.ndarray]:
    """`prompts` names each row's prompt. The last step of an epoch takes what is left, so each sees every row once."""
    rows = np.arange(len(prompts))

    def order(epoch: int) -> np.ndarray:
        shuffled = np.random.default_rng([settings.seed, epoch]).permutation(rows) if settings.shuffle else rows
        return (
            shuffled[_grouped(prompts[shuffled], max(2, settings.batch_size // 2))]
            if settings.group_by_prompt
            else shuffled
        )

    starts = range(0, len(rows), settings.batch_size)
    batches = (
        epoch_rows[start : start + settings.batch_size]
        for epoch_rows in map(order, count())
        for start in starts
        for _ in range(repeats)
    )
    return list(islice(batches, settings.max_steps or math.ceil(settings.epochs * len(starts)) * repeats))


def replacements(taken: np.ndarray, num_rows: int, seed: int, step: int) -> Iterator[int]:
    """Rows at random, for a step that needs more than its own. None repeats until the step has had them all."""
    generator = np.random.default_rng([seed, step, 1])  # not an epoch's
    yield from generator.permutation(np.setdiff1d(np.arange(num_rows), taken))
    while True:
        yield from generator.permutation(num_rows)


def _grouped(prompts: np.ndarray, most: int) -> np.ndarray:
    """An order in which rows move up behind an earlier one with their prompt, in groups of at most `most`."""
    by_prompt = prompts.argsort(kind="stable")
    positions = np.arange(len(prompts))
    within = positions - np.searchsorted(prompts[by_prompt], prompts[by_prompt])
    return by_prompt[by_prompt[positions - within % most].argsort(kind="stable")]
