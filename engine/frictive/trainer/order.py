"""Which rows each step takes. It depends on the seed alone, not on the ranks."""

import math
from collections.abc import Iterator
from itertools import count, islice

import numpy as np

from frictive.config import Settings
from frictive.data.mixture import Mixture


def steps(prompts: np.ndarray, mixture: Mixture, settings: Settings, repeats: int = 1) -> list[np.ndarray]:
    """The rows of each step. `prompts` identifies each row's prompt. An epoch's last step may be smaller."""

    def order(epoch: int) -> np.ndarray:
        rows, times_before = mixture.draw(epoch)
        groups = prompts[rows].astype(np.uint64) + times_before  # or a row's copies would land in one step
        positions = np.arange(len(rows))
        if settings.shuffle:
            positions = np.random.default_rng([settings.seed, epoch]).permutation(positions)
        if settings.group_by_prompt:
            positions = positions[_grouped(groups[positions], max(2, settings.batch_size // 2))]
        return rows[positions]

    batches = (
        epoch_rows[start : start + settings.batch_size]
        for epoch_rows in map(order, count())
        for start in range(0, len(mixture), settings.batch_size)
        for _ in range(repeats)
    )
    length = math.ceil(settings.epochs * batches_per_epoch(mixture, settings)) * repeats
    return list(islice(batches, settings.max_steps or length))


def batches_per_epoch(mixture: Mixture, settings: Settings) -> int:
    return math.ceil(len(mixture) / settings.batch_size)


def replacements(taken: np.ndarray, mixture: Mixture, seed: int, step: int) -> Iterator[int]:
    """Rows at random, for a step that needs more than its own. None repeats until the step has had them all."""
    generator = np.random.default_rng([seed, step, 1])  # not an epoch's
    rows, _ = mixture.draw(step)
    yield from generator.permutation(rows[~np.isin(rows, taken)])
    while True:
        yield from generator.permutation(rows)


def _grouped(prompts: np.ndarray, most: int) -> np.ndarray:
    """A permutation that moves each row next to an earlier one with the same prompt, in groups of at most `most`."""
    by_prompt = prompts.argsort(kind="stable")
    positions = np.arange(len(prompts))
    within = positions - np.searchsorted(prompts[by_prompt], prompts[by_prompt])
    return by_prompt[by_prompt[positions - within % most].argsort(kind="stable")]
