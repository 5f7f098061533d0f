"""ReTAS (ACL 2026): SFT on TAS trajectories, then GRPO with rewards for the form, the attribution and the answer."""

import zlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

from frictive.data import forms, samples
from frictive.data.encoder import Encoder
from frictive.data.example import Example
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.inference.access import REACHING, Serving
from frictive.inference.requests import NO_THINKING
from frictive.inference.teacher import Teacher
from frictive.methods import GRPO, SFT, Method
from frictive.methods.online import WeightedReward
from frictive.options import NonNegativeFloat, PositiveFloat, PositiveInt
from frictive.papers.retas import cases
from frictive.papers.retas.actions import carry_out
from frictive.papers.retas.cases import Case
from frictive.papers.retas.reflection import ROLES, Verdict, committed, prompt
from frictive.rollout.rewards.builtin import texts_of


@dataclass(frozen=True)
class ReTAS(GRPO, Serving):
    """Trains a model to give the same cause for a failure whether it made the mistake or watched it. It runs SFT and
    then GRPO. Flags that start with `--sft-` set the SFT stage."""

    format_weight: NonNegativeFloat = 1.0
    """The weight of the reward for writing a thesis, an antithesis and a synthesis in the required form."""
    attribution_weight: NonNegativeFloat = 2.0
    """The weight of the reward for naming the right cause of the failure."""
    answer_weight: NonNegativeFloat = 4.0
    """The weight of the reward for a correct answer after the model's chosen action has been carried out."""
    answerer: str | None = None
    """The frozen model that answers the question again after a Search or Revise action. By default, --model as it was
    before SFT."""
    stages: Literal["both", "sft", "grpo"] = "both"
    """Which stages to run. Running only one gives the paper's ablations."""
    sft_epochs: PositiveFloat = 1.0
    """The length of the SFT stage, in passes over the data."""
    sft_steps: PositiveInt | None = None
    """The length of the SFT stage, in optimiser steps. It overrides --sft-epochs."""
    sft_learning_rate: NonNegativeFloat | None = None
    """The peak learning rate of the SFT stage. By default, that of `frictive train sft`."""
    sft_batch_size: PositiveInt | None = None
    """The number of rows in a step of the SFT stage. By default, --batch-size."""
    max_new_tokens: PositiveInt = 512
    """The most tokens in a completion."""

    columns = cases.COLUMNS | forms.COLUMNS
    demonstration = MappingProxyType(
        {"data": samples.TRAJECTORIES, "max_steps": 3, "batch_size": 2, "group_size": 4, "max_new_tokens": 96}
        | {"sft_steps": 12, "sft_batch_size": 4, "sft_learning_rate": 3e-4}
    )
    incidental = (*GRPO.incidental, *REACHING, "answerer", "stages")

    def __post_init__(self) -> None:
        super().__post_init__()
        Serving.__post_init__(self)
        if not (self.format_weight or self.attribution_weight or self.answer_weight or self.reward):
            raise UserError("Every reward has a weight of 0. For SFT alone, pass --stages sft.")

    @property
    def first_stage(self) -> tuple[Method, dict[str, Any]] | None:
        changes = {"epochs": self.sft_epochs, "max_steps": self.sft_steps, "learning_rate": self.sft_learning_rate}
        changes |= {"batch_size": self.sft_batch_size} if self.sft_batch_size else {}
        return None if self.stages == "grpo" else (Trajectories(), changes)

    def second_stage(self, start: str) -> Method | None:
        return None if self.stages == "sft" else replace(self, answerer=self._answerer(start))

    def encode(self, row: Row, encoder: Encoder) -> Example:
        case = Case.of(row)
        if "prompt" not in row.fields:  # a case with no trajectory is asked from one role, drawn by its id
            role = list(ROLES)[zlib.crc32(case.id.encode()) % 2]
            row = replace(row, fields=row.fields | {"prompt": prompt(case.trace, role, "tas").messages})
        example = super().encode(_without_thinking(row), encoder)
        return replace(example, fields=example.fields | {"case": case, "label": case.label})

    def own_rewards(self, model: str, cache_dir: Path) -> list[WeightedReward]:
        rewards = [
            WeightedReward("format", self.format_weight, _format),
            WeightedReward("attribution", self.attribution_weight, _label),
        ]
        if self.answer_weight:
            access = self.access(cache_dir)
            name = self._answerer(model)
            answerer = access.teacher(name)
            asked = answerer.fingerprint, answerer.backend.load, access.digests(name)
            rewards.append(WeightedReward("answer", self.answer_weight, partial(_answer, answerer), *asked))
        return rewards

    def _answerer(self, model: str) -> str | None:
        return self.answerer or (None if self.endpoint else model)


@dataclass(frozen=True)
class Trajectories(SFT):
    """The SFT stage. It renders prompts as the GRPO stage does, with thinking off."""

    columns = ReTAS.columns

    @property
    def name(self) -> str:
        return "sft"

    def encode(self, row: Row, encoder: Encoder) -> Example:
        return super().encode(_without_thinking(row), encoder)


def _without_thinking(row: Row) -> Row:
    """Turns the template's thinking off, as the evaluation does. Thesis, antithesis and synthesis take its place."""
    return replace(row, fields={"chat_template_kwargs": NO_THINKING} | row.fields)


def _verdicts(completions: list, whole_texts: list[str] | None) -> list[Verdict]:
    return list(map(committed, texts_of(completions, whole_texts)))


def _format(completions: list, whole_texts: list[str] | None = None, **_: Any) -> list[float]:
    return [float(verdict.is_tas) for verdict in _verdicts(completions, whole_texts)]


def _label(completions: list, label: list[str], whole_texts: list[str] | None = None, **_: Any) -> list[float]:
    pairs = zip(_verdicts(completions, whole_texts), label, strict=True)
    return [float(verdict.label == right) for verdict, right in pairs]


def _answer(
    answerer: Teacher, completions: list, case: list[Case], whole_texts: list[str] | None = None, **_: Any
) -> list[float]:
    steps = list(zip(case, _verdicts(completions, whole_texts), strict=True))
    answers = zip(steps, carry_out(answerer, steps), strict=True)
    return [float(bool(verdict.action) and problem.grade(answer.text)[0]) for (problem, verdict), answer in answers]
