"""Sets up the online feed: its sampler, its reward models and its reference."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from frictive import distributed
from frictive.methods import Online
from frictive.models import loading, lora
from frictive.models.source import Source
from frictive.parallel.plan import Plan
from frictive.trainer.assembly import load_frozen, plan_memory
from frictive.trainer.feeds import backends
from frictive.trainer.feeds.generation import SamplerBackend
from frictive.trainer.feeds.online import OnlineFeed
from frictive.trainer.feeds.rewards import RewardModel
from frictive.trainer.job import Job
from frictive.trainer.policy import MicroBatch, Policy
from frictive.trainer.stopping import Watch
from frictive.trainer.storage.folder import Folder
from frictive.tree.batch import collate
from frictive.tree.scores import sequences_of


class OnlineSetup:
    def __init__(self, job: Job, method: Online, folder: Folder, cleanup: ExitStack) -> None:
        self._job = job
        self._method = method
        self._folder = folder
        self._cleanup = cleanup
        self._rollouts = backends.rollouts_of(job, method)
        self._server = backends.FromServer(method.vllm, folder.path, job.encoder.tokenizer) if method.vllm else None
        self._sampler = "server"  # its name in run.json, until one in this process starts
        self._reward_models: dict[str, RewardModel] = {}
        self._reference_model: Policy | None = None  # under LoRA, the policy as it started does instead

    def reserve_memory(self, plan: Plan) -> Plan:
        job = self._job
        for reward in job.rewards:
            reward.load()
        for reward in job.rewards:
            if isinstance(reward.source, str):
                self._reward_models[reward.name] = _load_reward_model(job, reward.source)
        if self._method.beta and (job.reference or not plan.size.lora):
            self._reference_model = load_frozen(job, job.reference or job.source)
        self._plan = plan_memory(job, plan.size, self._rollouts)
        return self._plan

    def before_policy_loads(self, plan: Plan, watch: Watch) -> None:
        """There is nothing to score until the policy has sampled."""

    def extend_model(self, model: Any) -> None:
        if self._method.beta and not self._reference_model:
            lora.keep_start(model, self._job.source)
        if self._method.has_values:
            loading.add_value_head(model)

    def make_feed(self, policy: Policy, watch: Watch) -> OnlineFeed:
        method = self._method
        scorer = replace(policy.scorer, temperature=method.temperature, values=method.has_values)
        policy = replace(policy, scorer=scorer)
        reference = partial(_reference_logprobs, policy, self._reference_model) if method.beta else None
        policy = replace(policy, scorer=replace(scorer, entropy=True))
        backend: SamplerBackend | None = self._server
        if backend is None:
            self._sampler, backend = backends.in_this_process(self._job, method, self._plan, policy, self._cleanup)
        return OnlineFeed(self._job, method, policy, backend, self._reward_models, reference, self._folder)

    @property
    def facts(self) -> dict[str, Any]:
        return {"sampler": self._sampler, "reference_tokens_computed": 0, "reference_seconds": 0}


def _load_reward_model(job: Job, name: str) -> RewardModel:
    source = Source.find(name)
    encoder = source.encoder(min(source.positions, 2 * job.encoder.max_length))  # its tokenizer may need more tokens
    policy = load_frozen(job, source, encoder.pad)
    return RewardModel(replace(policy, max_tokens=job.tokens.per_example * 4), encoder)


def _reference_logprobs(policy: Policy, reference_model: Policy | None, batch: MicroBatch) -> Tensor:
    """Scores the reference on the policy's micro-batch and temperature, so that equal weights give equal numbers."""
    if reference_model is None:
        with lora.as_it_started(policy.engine.model):
            return policy.score(batch).token_logprobs
    scorer = replace(reference_model.scorer, temperature=policy.scorer.temperature)
    if scorer.layout != policy.scorer.layout:
        batch = replace(
            batch, packed_batches=collate(sequences_of(batch.examples), scorer.layout, distributed.device())
        )
    return replace(reference_model, scorer=scorer).score(batch).token_logprobs
