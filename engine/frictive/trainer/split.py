"""A run's rows, divided into those to train on and those to evaluate on, and counted for each source."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from frictive.config import Settings
from frictive.console import console
from frictive.data.dataset import Dataset
from frictive.data.held_out import held_out
from frictive.data.mixture import Mixture, source_weights
from frictive.errors import UserError
from frictive.methods.deciding import Deciding
from frictive.options import InMemory, sources_label
from frictive.plurals import counted
from frictive.trainer.rows import Reader


@dataclass(frozen=True)
class SourceRows:
    """What became of the rows of one source of `--data`."""

    name: str
    weight: float
    read: int
    training: int
    held_out: int
    per_epoch: int


@dataclass(frozen=True)
class DataSplit:
    data: Dataset
    eval_data: Dataset | None
    mixture: Mixture  # of `data`
    sources: list[SourceRows]
    deciding: Deciding | None  # what trains any decision to speak


def read_split(reader: Reader, settings: Settings, *, decides: bool) -> DataSplit:
    """`decides` says whether the starting model's replies begin with a decision to speak."""
    if settings.eval_data and set(source_weights(settings.eval_data)) != {1}:
        raise UserError("--eval-data takes no weights. Each of its sources is also evaluated alone.")
    sources = settings.data or InMemory.named("environment", [{"prompt": ""}] * settings.batch_size)
    data, deciding = reader.training_data(sources, settings.decision_weight, decides=decides)
    if settings.data:
        console.print(f"{sources_label(sources)}: {data.account}")
    eval_data = None
    set_aside: Counter[int] = Counter()
    if settings.held_out:
        data, eval_data = _divided(data, held_out(reader.rows(sources, "train"), settings.held_out, settings.seed))
        set_aside.update(eval_data.sources.tolist())
    elif settings.eval_data:
        eval_data = reader.dataset(settings.eval_data, "test", deciding)
        console.print(f"{sources_label(settings.eval_data)}: {eval_data.account}")

    weights = source_weights(sources)
    mixture = Mixture.of(data.sources, weights, settings.seed if settings.shuffle else None)
    counts = [
        SourceRows(name, weights[source], data.read_by_source[source], len(rows), set_aside[source], drawn)
        for source, (name, rows, drawn) in enumerate(zip(data.source_names, mixture.rows, mixture.counts, strict=True))
    ]
    if settings.held_out or weights != [1]:
        for rows in counts:
            aside = f" and {rows.held_out} held out" if settings.held_out else ""
            training = counted(rows.training, "row")
            console.print(f"  {rows.name}: {training} to train on{aside}; an epoch draws {rows.per_epoch}")
    return DataSplit(data, eval_data, mixture, counts, deciding)


def _divided(data: Dataset, is_held_out: np.ndarray) -> tuple[Dataset, Dataset]:
    """`is_held_out` covers every row that was read, skipped ones included."""
    is_held_out = is_held_out[data.row_numbers]
    if is_held_out.all() or not is_held_out.any():
        raise UserError(
            "--held-out leaves no usable row on one side, because rows with the same first prompt, dialogue or id "
            "stay together. Add data, or pass --eval-data instead."
        )
    return data.subset(np.flatnonzero(~is_held_out)), data.subset(np.flatnonzero(is_held_out))
