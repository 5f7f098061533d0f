"""Splits a step's examples into micro-batches, and scores them with the engine's model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from frictive import distributed
from frictive.data.chunks import chunks
from frictive.data.example import Example, TokenSequence
from frictive.parallel.engine import ScoringEngine
from frictive.trainer.balance import BalanceLoss, recorded_router_logits, token_index
from frictive.tree.batch import PackedBatch, collate, on_device, pack, with_last_token_read
from frictive.tree.comparisons import with_as_many_replies
from frictive.tree.scores import Scores, check_same_names, segment_offsets, sequences_of
from frictive.tree.scoring import ModelScorer
from frictive_kernels.truncation import Truncation

ReferenceLookup = Callable[[TokenSequence], np.ndarray]
DUMMY = TokenSequence(np.ones(2, np.int32), np.array([False, True]))


@dataclass(frozen=True)
class MicroBatch:
    examples: list[Example]
    is_dummy: bool  # a rank with no examples left runs a dummy, because ZeRO-3 waits for every rank
    packed_batches: list[PackedBatch]  # one for each call of the model
    offsets: Tensor
    numbers: dict[str, Tensor]  # each [B]
    reference: Tensor | None  # the reference's log-probability of each scored token
    mean_lengths: dict[str, float]
    per_token: dict[str, Tensor]
    mean_numbers: dict[str, float]
    dummy_calls: list[PackedBatch] = field(default_factory=list)  # each scores one token, which is thrown away
    token_index: Tensor | None = None  # for the balance loss: each token's row and node
    truncation: Truncation | None = None  # the sampler's top-p and top-k, if this pass is to find the kept tokens

    @property
    def tokens_computed(self) -> int:
        return 0 if self.is_dummy else sum(packed.input_ids.numel() for packed in self.packed_batches)


@dataclass(frozen=True)
class Policy:
    engine: ScoringEngine
    scorer: ModelScorer
    max_tokens: int
    balance: BalanceLoss | None = None

    def split(self, examples: list[Example], reference: ReferenceLookup | None = None) -> list[MicroBatch]:
        """This rank's micro-batches of a step's examples. Every rank gets the same number of them."""
        examples = with_as_many_replies(examples)
        check_same_names(examples)
        world_size = distributed.world_size()
        groups = [self._inputs([example]) for example in examples]
        assignments = pack(groups, self.scorer.layout, world_size, self.max_tokens)
        mean_lengths = {
            name: sum(sequence.scored_count for example in examples for sequence in example.branches[name])
            / len(examples)
            for name in examples[0].branches
        }
        shortest = min(examples, key=lambda example: example.token_count)  # what a dummy micro-batch holds
        mean_numbers = {
            name: float(np.mean([example.numbers[name] for example in examples])) for name in shortest.numbers
        }
        device = distributed.device()
        batches = []
        for indices_by_rank in chunks(assignments, world_size):
            examples_by_rank = [[examples[index] for index in indices] or [shortest] for indices in indices_by_rank]
            members = examples_by_rank[distributed.rank()]
            sequences = sequences_of(members)
            # Where each sequence is a call of the model, ZeRO-3 needs as many calls from every rank.
            missing_calls = max(len(sequences_of(others)) for others in examples_by_rank) - len(sequences)
            calls = collate(self._inputs(members), self.scorer.layout, device)
            dummy_calls = collate([DUMMY] * missing_calls, "alone", device) if self.scorer.layout == "alone" else []
            batch = MicroBatch(
                examples=members,
                is_dummy=not indices_by_rank[distributed.rank()],
                packed_batches=calls,
                offsets=segment_offsets(members, device),
                numbers={
                    name: on_device(np.array([example.numbers[name] for example in members], np.float32), device)
                    for name in shortest.numbers
                },
                reference=on_device(np.concatenate(list(map(reference, sequences))), device) if reference else None,
                mean_lengths=mean_lengths,
                per_token={
                    name: on_device(np.concatenate([example.per_token[name] for example in members]), device)
                    for name in shortest.per_token
                },
                mean_numbers=mean_numbers,
                dummy_calls=dummy_calls,
                token_index=on_device(token_index(members, calls + dummy_calls), device) if self.balance else None,
            )
            batches.append(batch)
        return batches

    def score(self, batch: MicroBatch) -> Scores:
        """The forward pass: each scored token's log-probability, and its value if the model has a value head."""
        scorer = replace(self.scorer, truncation=batch.truncation)
        outputs = self.engine.run(partial(scorer, packed_batches=batch.packed_batches + batch.dummy_calls))
        outputs = outputs.select(slice(len(outputs.logprobs) - len(batch.dummy_calls)))
        return Scores(
            names=list(batch.mean_lengths),
            token_logprobs=outputs.logprobs,
            token_reference=batch.reference,
            offsets=batch.offsets,
            mean_lengths=batch.mean_lengths,
            numbers=batch.numbers,
            per_token=batch.per_token,
            token_values=outputs.values,
            token_entropy=None if outputs.entropy is None else outputs.entropy.detach(),
            token_kept_logprobs=outputs.kept_logprobs,
            examples=batch.examples,
            mean_numbers=batch.mean_numbers,
        )

    def score_with_balance(self, batch: MicroBatch) -> tuple[Scores, Tensor | None]:
        """As `score`, with each example's balance loss if the run has one. [B]"""
        if self.balance is None or batch.token_index is None:
            return self.score(batch), None
        with recorded_router_logits(self.engine.model) as router_logits:
            scores = self.score(batch)
        return scores, self.balance(router_logits, batch.token_index, len(batch.examples))

    def _inputs(self, examples: list[Example]) -> list[TokenSequence]:
        """The model's inputs. A sequence's last token is usually left out, but the balance loss needs it."""
        sequences = sequences_of(examples)
        if self.balance and self.scorer.layout != "alone":
            return [with_last_token_read(sequence) for sequence in sequences]
        return sequences
