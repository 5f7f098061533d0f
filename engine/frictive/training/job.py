"""Settles and checks everything that can be, before a weight is loaded."""

import json
import os
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from frictive.data.dataset import Dataset
from frictive.data.encoder import Encoder
from frictive.data.sources import read_rows
from frictive.methods import Method
from frictive.training import deepspeed_config, order, ranks
from frictive.training.console import console
from frictive.training.settings import Settings
from frictive.training.source import Source

# Settings that leave the result alone, or that the identity holds by content.
INCIDENTAL = {
    "model",
    "data",
    "eval_data",
    "eval_every",
    "ds",
    "output_dir",
    "cache_dir",
    "max_tokens",
    "columns",
    "gradient_checkpointing",
}


@dataclass(frozen=True)
class Job:
    method: Method
    settings: Settings  # with defaults and the DeepSpeed file's values filled in
    ds: deepspeed_config.Config
    source: Source
    fingerprint: str
    encoder: Encoder
    data: Dataset
    eval_data: Dataset | None
    steps: list[np.ndarray]

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the result. Two jobs with one identity are one run."""
        identity = {name: value for name, value in asdict(self.settings).items() if name not in INCIDENTAL}
        identity |= {"method": self.method.name, **asdict(self.method), **deepspeed_config.adam_options(self.ds)}
        identity |= {"scheduler": self.ds.get("scheduler"), "model": self.fingerprint, "data": self.data.digest}
        identity["eval_data"] = self.eval_data and self.eval_data.digest
        return json.loads(json.dumps(identity, default=str))


def prepare(method: Method, settings: Settings, given: Collection[str]) -> Job:
    """`given` names the settings that the user chose, which the DeepSpeed file may not contradict."""
    ds = deepspeed_config.read(settings.ds)
    settings = deepspeed_config.reconcile(settings, given, ds, ranks.count())
    source = Source.find(settings.model)
    encoder = source.encoder(settings.max_length)
    settings = replace(
        settings,
        max_length=encoder.max_length,
        learning_rate=method.learning_rates[settings.lora_r > 0]
        if settings.learning_rate is None
        else settings.learning_rate,
        precision=settings.precision or ("bf16" if torch.cuda.is_available() else "fp32"),
        cache_dir=settings.cache_dir or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "frictive",
    )

    def dataset(name: str, split: str) -> Dataset:
        data = Dataset(
            read_rows(name, method.columns, settings.renames, split), partial(method.sequences, encoder=encoder)
        )
        console.print(f"{name}: {data.account}")
        return data

    data = dataset(str(settings.data), "train")
    eval_data = dataset(settings.eval_data, "test") if settings.eval_data else None
    ranks.start()
    fingerprint = ranks.on_first(source.fingerprint)
    return Job(method, settings, ds, source, fingerprint, encoder, data, eval_data, order.steps(len(data), settings))
