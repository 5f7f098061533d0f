"""Settles and checks everything that can be, before a weight is loaded."""

import errno
import json
import math
import os
import tempfile
from collections.abc import Collection
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from frictive.console import console
from frictive.data.dataset import Dataset
from frictive.data.encoder import Encoder
from frictive.data.sources import read_stored_rows, restored
from frictive.errors import UserError
from frictive.methods import Method, Online
from frictive.options import Sources, default_cache, sources_label
from frictive.rollout.rewards import Reward, check_columns
from frictive.rollout.rewards import parse as parse_rewards
from frictive.training import deepspeed_config, order, ranks, trackers
from frictive.training.settings import Inputs, Settings
from frictive.training.source import Source

# Settings that leave the result alone, or that the identity holds by content.
INCIDENTAL = {
    *("model", "reference", "data", "eval_data", "columns", "ds", "report_to", "output_dir", "cache_dir"),
    *("max_tokens", "checkpointed_layers", "eval_every", "save_every", "keep_checkpoints", "time_limit"),
}


@dataclass(frozen=True)
class Job:
    method: Method
    settings: Settings  # with defaults and the DeepSpeed file's values filled in
    ds: deepspeed_config.Config
    source: Source
    reference: Source | None  # if it is not the model itself
    fingerprints: dict[str, str]  # of "model", "reference" and any reward models
    encoder: Encoder
    data: Dataset
    eval_data: Dataset | None
    steps: list[np.ndarray]
    rewards: list[Reward]

    @property
    def identity(self) -> dict[str, Any]:
        """What decides the result. Two jobs with one identity are one run."""
        identity = {name: value for name, value in asdict(self.settings).items() if name not in INCIDENTAL}
        options = {name: value for name, value in asdict(self.method).items() if name not in self.method.incidental}
        identity |= {"method": self.method.name, **options, **deepspeed_config.adam_options(self.ds)}
        identity |= {"scheduler": self.ds.get("scheduler"), **self.fingerprints, "data": self.data.digest}
        identity["eval_data"] = self.eval_data and self.eval_data.digest
        return json.loads(json.dumps(identity, default=str))

    @property
    def datasets(self) -> list[Dataset]:
        return [data for data in (self.data, self.eval_data) if data]

    @property
    def tokens(self) -> tuple[int, int, int]:
        """At most: in a sequence, in an example's tree, and in a rank's share of a step."""
        new, count = (self.method.max_new_tokens, self.method.group_size) if isinstance(self.method, Online) else (0, 0)
        longest, largest = max(data.longest for data in self.datasets), max(data.largest for data in self.datasets)
        return (
            longest + new,
            largest + new,
            (largest + count * new) * math.ceil(self.settings.batch_size / ranks.count()),
        )


def prepare(method: Method, settings: Settings, given: Collection[str]) -> Job:
    """`given` names the settings that the user chose, which the DeepSpeed file may not contradict."""
    trackers.check(settings.report_to)
    ds = deepspeed_config.read(settings.ds)
    settings = deepspeed_config.reconcile(settings, given, ds, ranks.count())
    source = Source.find(settings.model)
    encoder = source.encoder(settings.max_length)
    reference = _reference(method, settings, encoder)
    rewards = parse_rewards(method.reward) if isinstance(method, Online) else []
    for name in (reward.source for reward in rewards if isinstance(reward.source, str)):
        Source.find(name).require_reward_model()
    default_rate = method.learning_rates[settings.lora_r > 0]
    settings = replace(
        settings,
        max_length=encoder.max_length,
        group_by_prompt=settings.group_by_prompt and (settings.shuffle or "group_by_prompt" in given),
        learning_rate=default_rate if settings.learning_rate is None else settings.learning_rate,
        precision=settings.precision or ranks.usual_precision(),
        cache_dir=settings.cache_dir or default_cache(),
    )

    def dataset(sources: Sources, split: str) -> Dataset:
        data = read_dataset(sources, split, method, encoder, settings)
        console.print(f"{sources_label(sources)}: {data.account}")
        return data

    data = dataset(settings.data or (), "train")
    eval_data = dataset(settings.eval_data, "test") if settings.eval_data else None
    check_columns(rewards, data.columns)
    ranks.start()
    if isinstance(method, Online):
        own = method.own_rewards(settings.model, Path(str(settings.cache_dir)))
        if taken := {reward.name for reward in own} & {reward.name for reward in rewards}:
            raise UserError(f"{method.name} has a reward {min(taken)!r} of its own. Give yours another name.")
        if not (rewards := rewards + own):
            raise UserError(
                f"{method.name} needs a --reward: FILE.py:FUNCTION, a reward model, or a built-in such as answer."
            )
    fingerprints = dict.fromkeys(("model", "reference"), ranks.on_first(source.fingerprint))
    if reference:
        fingerprints["reference"] = ranks.on_first(reference.fingerprint)
    for reward in rewards:
        if isinstance(reward.source, str):
            fingerprints[f"reward_{reward.name}"] = ranks.on_first(Source.find(reward.source).fingerprint)
        elif reward.identity:
            fingerprints[f"reward_{reward.name}"] = reward.identity
    steps = order.steps(np.array(data.prompts), settings, method.updates if isinstance(method, Online) else 1)
    job = Job(method, settings, ds, source, reference, fingerprints, encoder, data, eval_data, steps, rewards)
    if differing := {key for other in ranks.gather(job.identity) for key in other if other[key] != job.identity[key]}:
        raise UserError(
            f"The ranks differ in {', '.join(sorted(differing))}. Give every machine the same files and flags."
        )
    return job


def read_dataset(sources: Sources, split: str, method: Method, encoder: Encoder, inputs: Inputs) -> Dataset:
    rows = read_stored_rows(sources, method.known_columns, inputs.renames, split)
    workers = min(16, len(os.sched_getaffinity(0)) // ranks.on_this_machine()) or 1
    try:
        return Dataset(rows, lambda row: method.encode(restored(row), encoder), workers)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"The rows' tokens do not fit in the temporary folder {tempfile.gettempdir()} ({error.strerror}). "
            "Free some space there, or set TMPDIR to another folder."
        ) from None


def _reference(method: Method, settings: Settings, encoder: Encoder) -> Source | None:
    if not settings.reference:
        return None
    if not (method.beta if isinstance(method, Online) else method.uses_reference):
        raise UserError(f"{method.name} uses no reference here, so --reference would do nothing.")
    source = Source.find(settings.reference)
    if source.encoder(encoder.max_length).tokenizer.get_vocab() != encoder.tokenizer.get_vocab():
        raise UserError(f"--reference {settings.reference} has another vocabulary than --model {settings.model}.")
    return source
