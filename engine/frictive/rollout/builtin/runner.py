"""Runs the model on the new tokens of many sequences, whose earlier tokens are in the sampler's cache."""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from frictive.rollout.builtin.attention import HostAttention, PagedAttention, Segment
from frictive.rollout.builtin.cohorts import Cohorts
from frictive.rollout.builtin.recurrent import State, StateCache, cache_inputs, each_alone, joined
from frictive.tree.attention import Attention
from frictive.tree.batch import on_device
from frictive.tree.interface import CausalMask
from frictive.tree.patches import tree_attention
from frictive.tree.scoring import head_of, language_model

TOKENS_PER_CALL = 4096  # this bounds the activations of a prefill


class Runner:
    """Owns the key-value cache.

    It finds the cache's shapes by running one token, since layers differ in their heads and some have no keys of their
    own.
    """

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._inner = language_model(model)
        self.device = head_of(self._inner).weight.device
        self.cohorts = Cohorts() if self.device.type == "cpu" else None
        self._state_cache = StateCache(config=self._inner.config)
        self._cache_inputs = cache_inputs(self._inner, self._state_cache) if self._state_cache.is_recurrent else {}
        self._masks: dict[str, CausalMask] = {}
        seen: list[tuple[Tensor, Tensor]] = []
        masks: list[CausalMask] = []

        def measure(query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
            seen.append((key, value))
            masks.append(CausalMask(attention.window, attention.chunk))
            return query.new_zeros(*query.shape[:2], value.shape[2])

        zero = np.zeros(1, np.int32)
        self.vocab_size = self._logits([Segment(zero, zero)], measure).shape[1]
        self.empty_state = [torch.zeros_like(tensor) for tensor in self._state_cache.take()]
        if any(mask.chunk for mask in masks):  # to find a chunked mask's pattern anew, the host would wait
            self._masks = dict(zip(self._inner.config.get_text_config().layer_types, masks, strict=True))
        if not self.empty_state:
            self._cache_inputs = {}
        addresses = [(key.data_ptr(), value.data_ptr()) for key, value in seen]
        self._owners = [addresses.index(address) for address in addresses]  # whose keys and values each layer reads
        self._keys_values = {
            owner: [tensor.new_empty(0, *tensor.shape[1:]) for tensor in seen[owner]] for owner in self._owners
        }
        self.bytes_per_token = sum(tensor.nbytes for owner in self._keys_values for tensor in seen[owner])

    def resize(self, num_slots: int) -> None:
        """Grows the cache a tensor at a time, so that it is never held twice."""
        for pair in self._keys_values.values():
            for index, old in enumerate(pair):
                if len(old) < num_slots:
                    pair[index] = old.new_empty(num_slots, *old.shape[1:])
                    pair[index][: len(old)] = old

    def read(self, segments: list[Segment], state: State, decoding: int = 0) -> tuple[Tensor, State]:
        """In one call: the logits after each segment [segments, V], and the state, which it changes in place.

        With a state, the segments must be equally long. The first `decoding` are the last tokens of the running turns.
        """
        cached = (
            HostAttention(self._keys_values, segments, self.cohorts, decoding)
            if self.cohorts
            else PagedAttention(self._keys_values, segments, self.device)
        )
        self._state_cache.put(state)
        logits = self._logits(segments, partial(self._attend, cached, count()))
        return logits, self._state_cache.take()

    def read_packed(self, decoding: list[Segment], prefills: list[Segment]) -> Tensor:
        """For a model with no state: the logits after each segment. A segment may see the slots of earlier ones."""
        logits = []
        for members, complete in _packed(prefills):
            rows, _ = self.read(decoding + members, [], len(decoding))
            logits.append(rows[: len(decoding) + complete])
            decoding = []
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def read_apart(self, segments: list[Segment], states: list[State]) -> tuple[list[Tensor], list[State]]:
        """For a model with a state: the logits [1, V] and the state after each segment. `states` is left intact.

        Padding would enter the state, so each call reads equally many tokens of every segment that has them.
        """
        left = dict(enumerate(segments))
        logits: dict[int, Tensor] = {}
        states = list(states)
        while left:
            length, indices = _next_call({index: len(segment.tokens) for index, segment in left.items()})
            parts = [left.pop(index).split(length) for index in indices]
            rows, state = self.read([first for first, _ in parts], joined([states[index] for index in indices]))
            logits.update(zip(indices, rows.split(1), strict=True))
            for index, (_, rest), own_state in zip(indices, parts, each_alone(state, len(indices)), strict=True):
                states[index] = own_state
                if len(rest.tokens):
                    left[index] = rest
        return [logits[index] for index in range(len(segments))], states

    def _attend(
        self,
        cached: HostAttention | PagedAttention,
        layers: Iterator[int],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention: Attention,
    ) -> Tensor:
        layer = next(layers)  # a call of the model enters each layer once, in order
        owner = self._owners[layer]
        if owner == layer:
            cached.store(layer, key, value)
        return cached.attend(owner, query, key, value, attention)

    def _logits(self, segments: list[Segment], attend: Any) -> Tensor:
        """Runs the model. The segments are concatenated, or stacked as a batch if the model has recurrent layers."""
        tokens = np.concatenate([segment.tokens for segment in segments])
        positions = np.concatenate([np.arange(segment.start, len(segment.path)) for segment in segments])
        shape = (3, len(segments) if self._cache_inputs else 1, -1)
        inputs = np.stack([tokens, positions, np.ones_like(tokens)], dtype=np.int64).reshape(shape)
        input_ids, position_ids, ones = on_device(inputs, self.device)
        # Without a cache, a mask keeps `transformers` from waiting for the device to look for packed sequences.
        options = self._cache_inputs or {"use_cache": False, "attention_mask": self._masks or ones}

        def keep_last_of_each(_: nn.Module, head_inputs: tuple[Tensor]) -> Tensor | None:
            if len(tokens) == len(segments):
                return None
            ends = np.cumsum([len(segment.tokens) for segment in segments])
            return head_inputs[0].flatten(0, 1).index_select(0, on_device(ends - 1, self.device))[None]

        with tree_attention(self._inner), head_of(self._inner).register_forward_pre_hook(keep_last_of_each):
            output = self._model(input_ids=input_ids, position_ids=position_ids, attend=attend, **options)
        return output.logits.flatten(0, 1)


def _packed(segments: list[Segment]) -> Iterator[tuple[list[Segment], int]]:
    """The segments of each call, and how many of them are complete. The last may go on in the next call."""
    members: list[Segment] = []
    room = TOKENS_PER_CALL
    for segment in segments:
        while len(segment.tokens) > room:
            first, segment = segment.split(room)
            yield [*members, first] if room else members, len(members)
            members = []
            room = TOKENS_PER_CALL
        members.append(segment)
        room -= len(segment.tokens)
    yield members, len(members)


def _next_call(lengths: dict[int, int]) -> tuple[int, list[int]]:
    """How many tokens to read, and of which segments.

    That finishes a segment and halves the longest, so the calls are few however many segments there are.
    """
    longest = max(lengths.values())
    length = min(TOKENS_PER_CALL, *(length for length in lengths.values() if 2 * length > longest))
    return length, [index for index in lengths if lengths[index] >= length][: TOKENS_PER_CALL // length]
