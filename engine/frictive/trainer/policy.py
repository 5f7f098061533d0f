"""Scoring examples with the engine's model, a step's worth at a time."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from torch import Tensor

from frictive import distributed
from frictive.data.chunks import chunks
from frictive.data.example import Example, TokenSequence
from frictive.parallel.engine import Frozen
from frictive.tree.batch import PackedBatch, collate, on_device, pack
from frictive.tree.scores import Scores, check_same_names, segment_offsets, sequences_of
from frictive.tree.scoring import ModelScorer

ReferenceLookup = Callable[[TokenSequence], np.ndarray]
DUMMY = TokenSequence(np.ones(2, np.int32), np.array([False, True]))


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    counts: bool  # False for a stand-in, which a rank with no rows left runs because ZeRO-3 waits for every rank
    passes: list[PackedBatch]
    offsets: Tensor
    numbers: dict[str, Tensor]  # each [B]
    reference: Tensor | None
    mean_lengths: dict[str, float]
    per_token: dict[str, Tensor]
    dummy_passes: list[PackedBatch] = field(default_factory=list)  # each scores one token, which is thrown away

    @property
    def tokens_computed(self) -> int:
        return self.counts * sum(one.input_ids.numel() for one in self.passes)


@dataclass(frozen=True)
class Policy:
    engine: Frozen
    scorer: ModelScorer
    max_tokens: int

    def split(self, examples: list[Example], reference: ReferenceLookup | None = None) -> list[MicroBatch]:
        """This rank's share of the examples. Every rank gets the same number of micro-batches."""
        check_same_names(examples)
        groups = [list(example.sequences.values()) for example in examples]
        shares = pack(groups, self.scorer.layout, distributed.world_size(), self.max_tokens)
        mean_lengths = {
            name: sum(one.scored_count for example in examples for one in example.branches[name]) / len(examples)
            for name in examples[0].branches
        }
        stand_in = min(examples, key=lambda example: sum(len(one.tokens) for one in example.sequences.values()))
        device, batches = distributed.device(), []
        for simultaneous in chunks(shares, distributed.world_size()):
            by_rank = [[examples[index] for index in share] or [stand_in] for share in simultaneous]
            members = by_rank[distributed.rank()]
            sequences = sequences_of(members)
            # Where each sequence is a call of the model, ZeRO-3 needs as many calls from every rank.
            missing = max(len(sequences_of(others)) for others in by_rank) - len(sequences)
            batch = MicroBatch(
                members,
                bool(simultaneous[distributed.rank()]),
                collate(sequences, self.scorer.layout, device),
                segment_offsets(members, device),
                {
                    name: on_device(np.array([example.numbers[name] for example in members], np.float32), device)
                    for name in stand_in.numbers
                },
                on_device(np.concatenate([reference(one) for one in sequences]), device) if reference else None,
                mean_lengths,
                {
                    name: on_device(np.concatenate([example.per_token[name] for example in members]), device)
                    for name in stand_in.per_token
                },
                collate([DUMMY] * missing, "alone", device) if self.scorer.layout == "alone" else [],
            )
            batches.append(batch)
        return batches

    def score(self, batch: MicroBatch) -> Scores:
        columns = self.engine.run(partial(self.scorer, packed_batches=batch.passes + batch.dummy_passes))
        logprobs, *values = (column[: len(column) - len(batch.dummy_passes)] for column in columns)
        constants = (batch.reference, batch.offsets, batch.mean_lengths, batch.numbers, batch.per_token)
        return Scores(list(batch.mean_lengths), logprobs, *constants, *values)
