"""Resolves the settings, reads the data and checks all that can be checked, before any weights are loaded."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, fields, replace
from datetime import date
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from frictive import distributed
from frictive.config import Interval, Settings
from frictive.console import console
from frictive.data.dataset import Dataset
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.errors import UserError
from frictive.methods import Method, Online
from frictive.methods.deciding import Deciding
from frictive.models import quantization
from frictive.models.agent_profile import AgentProfile
from frictive.models.source import Source
from frictive.options import InMemory, default_cache
from frictive.parallel import deepspeed_config
from frictive.rollout.episodes.environments import Environments, load_environments
from frictive.rollout.rewards.parsing import WeightedReward, check_columns
from frictive.rollout.rewards.parsing import parse as parse_rewards
from frictive.trainer import order
from frictive.trainer.criterion import Criterion
from frictive.trainer.rows import Reader
from frictive.trainer.split import DataSplit, read_split
from frictive.trainer.storage import trackers
from frictive.trainer.storage.digests import (
    ENVIRONMENT,
    METHOD,
    Digests,
    method_digests,
    reward_part,
    tokenizer_digests,
)
from frictive.user_code.content_hash import stable_text
from frictive.user_code.plugins import module_at

# Settings that leave the result alone, or that the identity holds by content.
INCIDENTAL = {
    *("adam_beta1", "adam_beta2", "adam_epsilon"),
    *("model", "reference", "data", "eval_data", "columns", "ds", "report_to", "output_dir", "cache_dir"),
    *("max_tokens", "checkpointed_layers", "eval_every", "save_every", "keep_checkpoints", "time_limit"),
    *("eval_on_start", "eval_samples", "eval_sample_tokens", "save_last"),
}
# Settings that the identity holds only when they are set, so that a run from before them keeps its default folder.
OPTIONAL = (
    *("decision_weight", "assistant_only_loss"),
    *("held_out", "keep_best", "patience"),
    *("router_aux_loss_coef", "tools", "environment", "max_turns", "max_result_tokens"),
    *("dynamic_sampling", "max_sampling_rounds", "top_p", "top_k", "quantize"),
)


@dataclass(frozen=True)
class TokenBounds:
    """The most tokens that a run can meet, for the memory plan."""

    per_sequence: int
    per_example: int  # in its tree
    per_rank: int  # in one step


@dataclass(frozen=True)
class Job:
    """Everything that a run needs except the weights. `prepare` makes it."""

    method: Method
    settings: Settings  # with defaults and the DeepSpeed file's values filled in
    ds: deepspeed_config.Config
    source: Source
    reference: Source | None  # if it is not the model itself
    fingerprints: dict[str, str]  # of "model", "reference" and any reward models
    encoder: Encoder
    split: DataSplit
    steps: list[np.ndarray]  # the rows of each step
    rewards: list[WeightedReward]
    environments: Environments | None  # where episodes have tools or an environment
    file_digests: Digests  # of the user's code, and of each model's tokenizer
    router_aux_loss_coef: float  # a resumed run keeps the one that it began with, whatever the default now is

    @property
    def data(self) -> Dataset:
        return self.split.data

    @property
    def eval_data(self) -> Dataset | None:
        return self.split.eval_data

    @property
    def deciding(self) -> Deciding | None:
        """The method with the decision to speak, if replies start with one."""
        return self.split.deciding

    @property
    def criterion(self) -> Criterion | None:
        given = self.settings.keep_best
        return Criterion.parse(given, {reward.name: reward.weight for reward in self.rewards}) if given else None

    @property
    def identity(self) -> dict[str, Any]:
        """The settings and inputs that decide the result. They name the default folder, and may hold a secret."""
        identity = {name: value for name, value in asdict(self.settings).items() if name not in INCIDENTAL}
        options = {name: value for name, value in asdict(self.method).items() if name not in self.method.incidental}
        identity |= {"method": self.method.name, **options, **deepspeed_config.adam_options(self.settings)}
        defaults = {field.name: field.default for field in (*fields(self.settings), *fields(self.method))}
        for name in OPTIONAL:
            if name in identity and identity[name] == defaults[name]:
                del identity[name]
        identity |= {"scheduler": self.ds.get("scheduler"), **self.fingerprints, "data": self.data.digest}
        identity["eval_data"] = self.eval_data and self.eval_data.digest
        if self.settings.keep_best:  # it chooses among the evaluated steps
            identity |= {"eval_every": self.settings.eval_every, "eval_on_start": self.settings.eval_on_start}
        if self.settings.held_out or any(source.weight != 1 for source in self.split.sources):
            identity["sources"] = [{"rows": source.read, "weight": source.weight} for source in self.split.sources]
        return json.loads(json.dumps(identity, default=stable_text))

    @property
    def digests(self) -> Digests:
        """Hashes of the code and tokens. Two jobs with the same identity and digests are the same run."""
        flags = {"--data": self.data, "--eval-data": self.eval_data}
        return self.file_digests | {"the tokens": {flag: data.token_digest for flag, data in flags.items() if data}}

    @property
    def agent_profile(self) -> AgentProfile | None:
        """What the saved model records, if the run has a friction agent's rows. Otherwise it keeps what it had."""
        if not self.data.agent_briefs:
            return None
        before = self.source.profile()
        briefs = [*(brief for brief, _ in self.data.agent_briefs.most_common()), *before.system_prompts]
        return AgentProfile(decides=before.decides or bool(self.deciding), system_prompts=tuple(dict.fromkeys(briefs)))

    @property
    def datasets(self) -> list[Dataset]:
        return [data for data in (self.data, self.eval_data) if data]

    @property
    def tokens(self) -> TokenBounds:
        sampled = self.method.sampled_per_row
        longest_sequence = max(data.longest for data in self.datasets)
        largest_tree = max(data.largest for data in self.datasets)
        rows_per_rank = math.ceil(self.settings.batch_size / distributed.world_size())
        if sampled.has_turns:
            limit = self.encoder.max_length
            return TokenBounds(limit, limit, per_rank=sampled.completions * limit * rows_per_rank)
        if self.method.uses_baseline:  # whose sequences join parts of two rows
            longest_sequence = min(2 * longest_sequence, self.encoder.max_length)
        return TokenBounds(
            per_sequence=longest_sequence + sampled.max_tokens,
            per_example=largest_tree + sampled.max_tokens,
            per_rank=(largest_tree + sampled.completions * sampled.max_tokens) * rows_per_rank,
        )

    def steps_in(self, interval: Interval | None) -> int | None:
        if interval != "epoch":
            return interval
        return order.batches_per_epoch(self.split.mixture, self.settings) * self.method.steps_per_batch

    def used_examples(self) -> Iterator[Example]:
        """Yields each example that some step trains on, once, and then the held-out examples."""
        yield from (self.data[row] for row in np.unique(np.concatenate(self.steps)))
        yield from self.eval_data or ()


def prepare(method: Method, settings: Settings, given: Collection[str]) -> Job:
    """`given` names the settings that the user chose, which the DeepSpeed file may not contradict."""
    trackers.check(settings.report_to)
    ds = deepspeed_config.read(settings.ds)
    settings = deepspeed_config.reconcile(settings, given, ds, distributed.world_size())
    source = quantization.for_policy(Source.find(settings.model), settings)
    settings = replace(settings, quantize=source.quantize)
    encoder = source.encoder(settings.max_length)
    reference = _reference(method, settings, encoder)
    load = cache(module_at)  # the rewards, tools and environments of one file share its state
    rewards = parse_rewards(method.given_rewards, load)
    for name in (reward.source for reward in rewards if isinstance(reward.source, str)):
        Source.find(name).require_reward_model()
    default_rate = method.learning_rates[settings.lora_r > 0]
    settings = replace(
        settings,
        max_length=encoder.max_length,
        group_by_prompt=_groups_by_prompt(method, settings, given),
        learning_rate=default_rate if settings.learning_rate is None else settings.learning_rate,
        precision=settings.precision or distributed.usual_precision(),
        cache_dir=settings.cache_dir or default_cache(),
    )

    files = {"the model": tokenizer_digests(source), METHOD: method_digests(method)}
    split = read_split(Reader(method, encoder, settings), settings, decides=source.profile().decides)
    check_columns(rewards, split.data.columns)
    distributed.start()
    environments = None
    if isinstance(method, Online) and method.has_turns:
        environments = load_environments(method, encoder, load)
        environments.check_rows(chain(split.data, split.eval_data or ()))
        # As with a reward, a function may read values that rightly differ between ranks.
        is_in_memory = any(isinstance(given, InMemory) for given in (*method.tools, *method.environment))
        files[ENVIRONMENT] = distributed.all_gather(environments.digests)[0] if is_in_memory else environments.digests
        rewards += environments.rewards(files[ENVIRONMENT], taken={reward.name for reward in rewards})
    rewards = method.complete_rewards(rewards, settings.model, Path(str(settings.cache_dir)))
    fingerprints = dict.fromkeys(("model", "reference"), distributed.on_rank_zero(source.fingerprint))
    if reference:
        fingerprints["reference"] = distributed.on_rank_zero(reference.fingerprint)
    for reward in rewards:
        files[reward_part(reward.name)] = dict(reward.digests)
        if any(isinstance(given, InMemory) and given.value is reward.source for given in method.given_rewards):
            # A function may read values that rightly differ between ranks, such as a device.
            files[reward_part(reward.name)] = distributed.all_gather(dict(reward.digests))[0]
        if isinstance(reward.source, str):
            reward_model = Source.find(reward.source)
            fingerprints[f"reward_{reward.name}"] = distributed.on_rank_zero(reward_model.fingerprint)
            files[reward_part(reward.name)] = tokenizer_digests(reward_model)
        elif reward.identity:
            fingerprints[f"reward_{reward.name}"] = reward.identity
    balance = _router_aux_loss_coef(method, settings, source)
    job = Job(
        method,
        settings,
        ds,
        source,
        reference,
        fingerprints,
        encoder,
        split,
        _steps(method, settings, split),
        rewards,
        environments,
        files,
        balance,
    )
    _check_evaluation(job)
    check_ranks_agree(job.identity)
    return job


def on_date(job: Job, today: date) -> Job:
    """For a chat template that prints the date: the job with the tokens that it had on that day."""
    if job.encoder.template.today in (None, today):
        return job
    console.print(f"The chat template prints the date, so the rows are read as on the run's first day, {today}.")
    job.encoder.template.today = today
    reader = Reader(job.method, job.encoder, job.settings)
    split = read_split(reader, job.settings, decides=job.source.profile().decides)
    return replace(job, split=split, steps=_steps(job.method, job.settings, split))


def check_ranks_agree(local: dict[str, Any]) -> None:
    first, *others = distributed.all_gather(local)
    if differing := {key for other in others for key in first | other if other.get(key) != first.get(key)}:
        raise UserError(
            f"The ranks differ in {', '.join(sorted(differing))}. Give every machine the same files and flags."
        )


def _check_evaluation(job: Job) -> None:
    if job.criterion and not job.eval_data:
        raise UserError("--keep-best needs rows to evaluate on. Pass --held-out 0.05, or --eval-data.")
    if job.settings.eval_samples and job.method.scalar_head:
        raise UserError("A reward model writes no text, so --eval-samples would do nothing.")


def _steps(method: Method, settings: Settings, split: DataSplit) -> list[np.ndarray]:
    return order.steps(split.data.prompts, split.mixture, settings, method.steps_per_batch)


def _groups_by_prompt(method: Method, settings: Settings, given: Collection[str]) -> bool:
    is_asked_for = settings.group_by_prompt and "group_by_prompt" in given
    if method.uses_baseline and (is_asked_for or settings.batch_size < 2):
        advice = "Leave --group-by-prompt out." if is_asked_for else "Raise --batch-size to 2 or more."
        raise UserError(f"{method.name} takes its baseline from rows with different prompts in one step. {advice}")
    return is_asked_for or (settings.group_by_prompt and settings.shuffle and not method.uses_baseline)


def _router_aux_loss_coef(method: Method, settings: Settings, source: Source) -> float:
    if settings.router_aux_loss_coef is not None:
        return settings.router_aux_loss_coef
    declared = getattr(source.config.get_text_config(), "router_aux_loss_coef", None)
    return declared if declared and method.balances_experts else 0.0


def _reference(method: Method, settings: Settings, encoder: Encoder) -> Source | None:
    if not settings.reference:
        return None
    if not method.accepts_reference:
        raise UserError(f"{method.name} uses no reference here, so --reference would do nothing.")
    source = quantization.for_run(Source.find(settings.reference), settings)
    if source.encoder(encoder.max_length).tokenizer.get_vocab() != encoder.tokenizer.get_vocab():
        raise UserError(f"--reference {settings.reference} has a different vocabulary from --model {settings.model}.")
    return source
