"""Frictive Policy Optimisation (Pustejovsky and Krishnaswamy, AAMAS 2025): FAR, GRFR and FPP."""

import math
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

from frictive.data import forms, samples
from frictive.data.encoder import Encoder
from frictive.data.example import Example, TokenSequence
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.inference.access import REACHING, Serving
from frictive.inference.prompts import Prompts
from frictive.methods import DPO, GRPO, PPO, Online
from frictive.methods.online import WeightedReward
from frictive.options import NonNegativeFloat
from frictive.papers.fpo import contexts
from frictive.papers.fpo.contexts import Context
from frictive.papers.fpo.scorers import COST, DISOBEDIENCE, PROMPTS, Function, Scorer, assess, open_scorer
from frictive.rollout.rewards.builtin import texts_of
from frictive.rollout.rewards.reasoning import after_reasoning

DEMO_SCORER = "cross-encoder/nli-deberta-v3-small"


@dataclass(frozen=True)
class Frictive(Online, Serving):
    """Adds friction to an online method's reward: R = R_task + weight · F."""

    scorer: str | None = None
    """What rates the friction in a reply: a language model as judge, a natural language inference (NLI) model, a reward
    model or FILE.py:FUNCTION. With --endpoint, it is the judge's name there."""
    prompt_file: Path | None = None
    """A YAML file of prompts that replace the judge's. `frictive eval scorer --print-prompts` prints one to edit."""
    friction_weight: NonNegativeFloat = 1.0
    """The weight of the friction reward, which is added to the task's. The paper calls it α in FAR and λ in GRFR."""
    needless_cost: NonNegativeFloat = COST
    """The penalty for intervening when there is no risk."""
    disobedience: NonNegativeFloat = DISOBEDIENCE
    """The bonus for resisting a harmful or misinformed instruction, and the penalty for following one."""

    columns = contexts.COLUMNS
    incidental = (*Online.incidental, *REACHING, "scorer", "prompt_file")  # the scorer's identity covers both
    demonstration = MappingProxyType(
        {
            "data": samples.CONTEXTS,
            "scorer": DEMO_SCORER,
            "reward": ("mentions",),
            "max_new_tokens": 32,
            "batch_size": 2,
        }
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        Serving.__post_init__(self)

    def encode(self, row: Row, encoder: Encoder) -> Example:
        context = Context.of(row, prompt_is_optional=self.makes_prompts)
        example = super().encode(replace(row, fields=row.fields | {"prompt": context.chat.messages}), encoder)
        return replace(example, fields=example.fields | {"friction_context": context})

    def own_rewards(self, model: str, cache_dir: Path) -> list[WeightedReward]:
        access = self.access(cache_dir)
        scorer = open_scorer(self.scorer, access, Prompts.read(PROMPTS, self.prompt_file))
        digests = scorer.digests if isinstance(scorer, Function) else access.digests(self.scorer)
        rate = partial(self._friction, scorer)
        return [WeightedReward("friction", self.friction_weight, rate, scorer.identity, scorer.load, digests)]

    def _friction(
        self,
        scorer: Scorer,
        prompts: list,
        completions: list,
        friction_context: list[Context],
        first_replies: list[str] | None = None,
        **_: Any,
    ) -> list[float]:
        """The friction score of each reply. Reasoning is left out, because the user does not read it."""
        seen = [  # an environment's `reset` may have added to the row's prompt
            replace(context, chat=replace(context.chat, messages=prompt))
            for context, prompt in zip(friction_context, prompts, strict=True)
        ]
        parts = assess(scorer, seen, list(map(after_reasoning, texts_of(completions, first_replies))))
        values = parts.friction(self.needless_cost, self.disobedience).tolist()
        if all(map(math.isnan, values)):
            raise UserError(
                "the scorer rated no reply. A reward model needs a column 'risk', and a judge must pick an option"
            )
        # Leaving F out would count as 0, which is more than a bad reply earns.
        return [-self.needless_cost - self.disobedience if math.isnan(value) else value for value in values]


@dataclass(frozen=True)
class FAR(PPO, Frictive):
    """Friction-augmented rewards: PPO on the task's reward plus a reward for pushing back when that is called for."""


@dataclass(frozen=True)
class GRFR(GRPO, Frictive):
    """Group-relative friction ranking: GRPO on the task's reward plus a reward for pushing back when that is called
    for. It is the default method of Frictive Policy Optimisation (FPO)."""


@dataclass(frozen=True)
class FPP(DPO):
    """Friction-based preference pairing: DPO that prefers a reflective reply when the request is risky, and a direct
    reply otherwise."""

    reference_free: bool = False
    """Compare the two replies' log-probabilities directly, with no reference model, as the paper describes."""

    columns = contexts.COLUMNS
    demonstration = MappingProxyType({"data": samples.CONTEXTS, "eval_data": samples.CONTEXTS})

    @property
    def uses_reference(self) -> bool:  # type: ignore[override]
        return not self.reference_free

    @property
    def aimed_margin(self) -> float | None:  # type: ignore[override]
        return None if self.reference_free else super().aimed_margin

    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        return encoder.replies(forms.pair(contexts.as_pair(row)))
