"""The base class of every method, which defines the sequences that a row becomes and the loss on them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from frictive.data import friction, samples
from frictive.data.chat.messages import number
from frictive.data.encoder import Encoder
from frictive.data.example import Example, TokenSequence
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.plurals import counted

if TYPE_CHECKING:
    from pathlib import Path

    from frictive.methods.online import WeightedReward
    from frictive.tree.scores import Scores
    from frictive_kernels.objectives import Loss


@dataclass(frozen=True)
class SampledPerRow:
    completions: int = 0
    max_tokens: int = 0  # in each
    has_turns: bool = False  # then each may grow until it reaches --max-length


@dataclass(frozen=True)
class Method(ABC):
    """Subclass this as a frozen dataclass. Its fields become flags."""

    columns: ClassVar[frozenset[str]]  # those that it reads, which tell a table's header from a title
    numbers: ClassVar[Mapping[str, float]] = {}  # numeric columns that the objective reads, with their defaults
    sequence_names: ClassVar[tuple[str, ...]] = ()  # if rows differ in their sequences: every name that one may have
    learning_rates: ClassVar[tuple[float, float]] = (2e-5, 2e-4)  # the defaults for all weights, and for LoRA
    uses_reference: ClassVar[bool] = True
    scalar_head: ClassVar[bool] = False
    balances_experts: ClassVar[bool] = True  # by default, a mixture of experts' balance loss is added to the objective
    incidental: ClassVar[tuple[str, ...]] = ()  # fields that may change when a run resumes
    demonstration: ClassVar[Mapping[str, Any]] = {"data": samples.TRAIN, "eval_data": samples.HELD_OUT}  # its flags

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def aimed_margin(self) -> float | None:
        """The `margin` that the loss aims for. The log compares rounding noise with it."""
        return None

    @property
    def first_stage(self) -> tuple[Method, dict[str, Any]] | None:
        """A run to do first on the same rows, if any: its method, and the settings that differ."""
        return None

    def second_stage(self, start: str) -> Method | None:
        """The method that follows the first stage, if any. `start` is the model that the first stage began with."""
        return self

    @property
    def learns_decision(self) -> bool:
        """Whether silent rows teach it when to speak, through `Deciding`."""
        return not (self.scalar_head or self.sampled_per_row.completions)

    @property
    def accepts_reference(self) -> bool:
        """Whether `--reference` has any effect."""
        return self.uses_reference

    @property
    def uses_baseline(self) -> bool:
        """Whether `scores.numbers["baseline"]` holds the mean log-ratio of a step's `baseline_sequences`."""
        return False

    def baseline_sequences(self, examples: list[Example], max_length: int) -> list[TokenSequence]:
        """Sequences made from all of a step's rows. They are scored without a gradient before the step."""
        return []

    @property
    def steps_per_batch(self) -> int:
        """Optimiser steps on each batch of rows."""
        return 1

    @property
    def sampled_per_row(self) -> SampledPerRow:
        """How many completions the policy samples for each row, and how long they may be."""
        return SampledPerRow()

    @property
    def makes_prompts(self) -> bool:
        """Whether it generates its own prompts, and so needs no data."""
        return False

    @property
    def given_rewards(self) -> tuple[str, ...]:
        """The rewards as the user named them."""
        return ()

    def complete_rewards(self, given: list[WeightedReward], model: str, cache_dir: Path) -> list[WeightedReward]:
        """All the rewards of a run that starts from `model`."""
        return given

    @property
    def known_columns(self) -> frozenset[str]:
        return self.columns | {*self.numbers, "weight", friction.INTERVENE, "system", "tools", "chat_template_kwargs"}

    @abstractmethod
    def sequences(self, row: Row, encoder: Encoder) -> dict[str, TokenSequence]:
        """The row's token sequences by name. Raise `UnusableRow` to skip the row.

        Every row must give the same names in the same order, unless the method sets `sequence_names`.
        """

    @abstractmethod
    def objective(self, scores: Scores) -> Loss:
        """One loss for each example. A step minimises their mean."""

    def row_numbers(self, row: Row) -> Mapping[str, float | list[float]]:
        """Extra values for `scores.numbers`. All rows use the same names, and a list has a value for each sequence."""
        return {}

    def encode(self, row: Row, encoder: Encoder) -> Example:
        if not self.sampled_per_row.completions:  # to sample, a prompt is enough
            friction.skip_if_silent(row)
        numbers = {"weight": row_weight(row)} | {name: number(row, name, usual) for name, usual in self.numbers.items()}
        if not (sequences := self.sequences(row, encoder)):
            raise UnusableRow("there is no reply")
        if (token := max(sequence.tokens.max() for sequence in sequences.values())) >= encoder.vocab_size:
            raise UserError(f"{row.where}: the tokenizer gives token {token}, but the model has {encoder.vocab_size}.")
        example = Example(0, row.where, sequences, numbers)
        if self.sequence_names:
            example = _in_order(example, tuple(self.sequence_names))
        own = {name: _aligned(example, name, value) for name, value in self.row_numbers(row).items()}
        return replace(example, numbers=numbers | own)


def row_weight(row: Row) -> float:
    if (weight := number(row, "weight", 1.0)) < 0:
        raise UserError(f"{row.where}: 'weight' must be 0 or more, not {weight}.")
    return weight


def _in_order(example: Example, names: tuple[str, ...]) -> Example:
    """Sorts the example's sequences into the order of `names`. Each is followed by those that continue it."""
    branches = example.branches
    if unknown := [name for name in branches if name not in names]:
        raise UserError(f"{example.where}: the sequence {unknown[0]!r} is not in the method's `sequence_names`.")
    positions = [names.index(name) for name, sequences in branches.items() for _ in sequences]
    ordered = sorted(zip(positions, example.sequences.items(), strict=True), key=lambda item: item[0])
    return replace(example, sequences=dict(item for _, item in ordered), sequence_names=names)


def _aligned(example: Example, name: str, value: float | list[float]) -> float | list[float]:
    """Pads a list of per-sequence values with a 0 for each sequence that the row lacks."""
    if not isinstance(value, list | tuple):
        return float(value)
    present = [bool(sequences) for sequences in example.branches.values()]
    if len(value) != sum(present):
        sequences = counted(sum(present), "sequence")
        raise UserError(f"{example.where}: {name!r} has {counted(len(value), 'value')} for {sequences}.")
    values = iter(value)
    return [float(next(values)) if is_present else 0.0 for is_present in present]
