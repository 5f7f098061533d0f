"""The state of recurrent and convolutional layers, which the model's own code keeps in its own cache."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionCacheLayerMixin

State = list[Tensor]  # every such layer's tensors, each [sequences, …]. It is empty if the model has only attention.


class StateCache(DynamicCache):
    """A `transformers` cache for recurrent state only. The sampler's attention keeps the keys and values."""

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Sequences differ in length, so the model is given each token's position instead."""
        return 0

    @property
    def is_recurrent(self) -> bool:
        """Unlike `is_linear`, this counts a layer that has attention as well, as Falcon-H1's do."""
        return any(isinstance(layer, LinearAttentionCacheLayerMixin) for layer in self.layers)

    def take(self) -> State:
        """Removes the layers' state from the cache, and returns it."""
        state = [tensors[index] for tensors, index in self._state_slots]
        self.put([None] * len(state))
        return state

    def put(self, state: Sequence[Tensor | None]) -> None:
        """Gives the layers a state, which the model will then change in place."""
        for (tensors, index), tensor in zip(self._state_slots, state, strict=True):
            tensors[index] = tensor

    @cached_property
    def _state_slots(self) -> list[tuple[dict, int]]:
        """Where the layers put their tensors in the model's first call."""
        layers = [layer for layer in self.layers if isinstance(layer, LinearAttentionCacheLayerMixin)]
        kinds = [tensors for layer in layers for tensors in (layer.conv_states, layer.recurrent_states)]
        return [(tensors, index) for tensors in kinds for index, tensor in tensors.items() if tensor is not None]


def cache_inputs(inner: Any, cache: StateCache) -> dict[str, Any]:
    """The keywords with which a model takes the cache."""
    parameters = inspect.signature(type(inner).forward).parameters
    keyword = next((name for name in ("cache", "cache_params") if name in parameters), "past_key_values")
    return {keyword: cache, "use_cache": True}


def joined(states: list[State]) -> State:
    """Concatenates the sequences' states into a new batch."""
    return [torch.cat(tensors) for tensors in zip(*states, strict=True)]


def each_alone(state: State, count: int) -> list[State]:
    """Views of each sequence's state."""
    rows = [tensor.split(1) for tensor in state]
    return [[row[index] for row in rows] for index in range(count)]
