"""Attention while decoding. A prompt's keys and values are computed and stored once, for all its completions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from frictive.tree.attention import Attention, TreeAttentionMetadata, attend


@dataclass
class _LayerCache:
    prompt_keys: Tensor  # [prompts, kv heads, L, D], padded on the left
    prompt_values: Tensor
    keys: Tensor  # [active completions, kv heads, T, D]
    values: Tensor


class KeyValueCache:
    def __init__(self, metadata: TreeAttentionMetadata, nodes: Tensor, group_size: int, max_new_tokens: int) -> None:
        """`nodes` [prompts, L] holds the tree's node for each prompt token, and -1 for the padding on the left."""
        self._metadata = metadata
        self._nodes = nodes
        self._group_size = group_size
        self._max_new_tokens = max_new_tokens
        self._layers: list[_LayerCache] = []
        self._calls = 0
        completions = torch.arange(len(nodes) * group_size, device=nodes.device)
        self._prompt_index = completions // group_size
        self._index_in_group = completions % group_size

    def prefill(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        prompts = (x[self._nodes].transpose(1, 2).contiguous() for x in (key, value))
        completions = (
            x.new_empty(len(self._prompt_index), x.shape[1], self._max_new_tokens, x.shape[2]) for x in (key, value)
        )
        self._layers.append(_LayerCache(*prompts, *completions))
        return attend(query, key, value, self._metadata, attention)

    def decode(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """One new token for each active completion. [active, heads, D]"""
        step, layer_index = divmod(self._calls, len(self._layers))  # each step calls every layer once, in order
        self._calls += 1
        layer = self._layers[layer_index]
        prompt_length = self._nodes.shape[1]
        layer.keys[:, :, step] = key
        layer.values[:, :, step] = value
        query = query.unflatten(1, (key.shape[1], -1)) * attention.scale  # first, or fp16 could overflow
        prompt_scores = self._matmul_with_prompt(query, layer.prompt_keys.mT).float()
        scores = torch.cat([prompt_scores, (query @ layer.keys[:, :, : step + 1].mT).float()], -1)
        if attention.softcap:
            scores = torch.tanh(scores / attention.softcap) * attention.softcap
        scores[..., :prompt_length].masked_fill_((self._nodes < 0)[self._prompt_index, None, None], -torch.inf)
        if attention.window:
            scores[..., : -attention.window] = -torch.inf
        on_prompt, on_completion = scores.softmax(-1).to(value.dtype).split([prompt_length, step + 1], -1)
        return (
            self._matmul_with_prompt(on_prompt, layer.prompt_values) + on_completion @ layer.values[:, :, : step + 1]
        ).flatten(1, 2)

    def keep(self, unfinished: Tensor) -> None:
        """Keeps the active completions at these indices, and drops the others."""
        self._prompt_index = self._prompt_index[unfinished]
        self._index_in_group = self._index_in_group[unfinished]
        num_active = len(unfinished)
        filled = self._calls // len(self._layers)
        for layer in self._layers:
            for stored in (layer.keys, layer.values):  # only the part that is filled
                stored[:num_active, :, :filled] = stored[unfinished, :, :filled]
            layer.keys = layer.keys[:num_active]
            layer.values = layer.values[:num_active]

    def _matmul_with_prompt(self, left: Tensor, right: Tensor) -> Tensor:
        """Each completion's matrix times its prompt's. [active, kv, r, a], [prompts, kv, a, b] -> [active, kv, r, b]"""
        grouped = left.new_zeros(len(right), left.shape[1], self._group_size, *left.shape[2:])
        grouped[self._prompt_index, :, self._index_in_group] = left
        result = (grouped.flatten(2, 3) @ right).unflatten(2, (self._group_size, -1))
        return result[self._prompt_index, :, self._index_in_group]
