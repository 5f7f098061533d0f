"""Attention while decoding. A prompt's keys and values are computed and stored once, for all its completions."""

from dataclasses import dataclass

import torch
from torch import Tensor

from frictive.tree.attention import Attention, TreeAttentionMetadata, attend


@dataclass
class _Layer:
    prompt_keys: Tensor  # [prompts, kv heads, L, D], padded on the left
    prompt_values: Tensor
    keys: Tensor  # [live completions, kv heads, T, D]
    values: Tensor


class KeyValueCache:
    def __init__(self, metadata: TreeAttentionMetadata, nodes: Tensor, count: int, length: int) -> None:
        """`nodes` [prompts, L] are the prompts' places in the tree, or -1. Each gets `count` completions."""
        self._metadata, self._nodes, self._count, self._length = metadata, nodes, count, length
        self._layers: list[_Layer] = []
        self._calls = 0
        live = torch.arange(len(nodes) * count, device=nodes.device)
        self._prompt, self._member = live // count, live % count

    def prefill(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        prompts = (x[self._nodes].transpose(1, 2).contiguous() for x in (key, value))
        own = (x.new_empty(len(self._prompt), x.shape[1], self._length, x.shape[2]) for x in (key, value))
        self._layers.append(_Layer(*prompts, *own))
        return attend(query, key, value, self._metadata, attention)

    def decode(self, query: Tensor, key: Tensor, value: Tensor, attention: Attention) -> Tensor:
        """One new token for each live completion. [live, heads, D]"""
        step, index = divmod(self._calls, len(self._layers))
        layer, prompt_length, self._calls = self._layers[index], self._nodes.shape[1], self._calls + 1
        layer.keys[:, :, step], layer.values[:, :, step] = key, value
        query = query.unflatten(1, (key.shape[1], -1)) * attention.scale  # first, or fp16 could overflow
        shared = self._by_prompt(query, layer.prompt_keys.mT).float()
        scores = torch.cat([shared, (query @ layer.keys[:, :, : step + 1].mT).float()], -1)
        if attention.softcap:
            scores = torch.tanh(scores / attention.softcap) * attention.softcap
        scores[..., :prompt_length].masked_fill_((self._nodes < 0)[self._prompt, None, None], -torch.inf)
        if attention.window:
            scores[..., : -attention.window] = -torch.inf
        on_prompt, on_own = scores.softmax(-1).to(value.dtype).split([prompt_length, step + 1], -1)
        return (self._by_prompt(on_prompt, layer.prompt_values) + on_own @ layer.values[:, :, : step + 1]).flatten(1, 2)

    def keep(self, rows: Tensor) -> None:
        """The other completions have finished."""
        self._prompt, self._member = self._prompt[rows], self._member[rows]
        filled = self._calls // len(self._layers)
        for layer in self._layers:
            for stored in (layer.keys, layer.values):  # only the part that is filled
                stored[: len(rows), :, :filled] = stored[rows, :, :filled]
            layer.keys, layer.values = layer.keys[: len(rows)], layer.values[: len(rows)]

    def _by_prompt(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each completion's rows times its prompt's matrix. [live, kv, r, a], [P, kv, a, b] -> [live, kv, r, b]"""
        grid = rows.new_zeros(len(matrices), rows.shape[1], self._count, *rows.shape[2:])
        grid[self._prompt, :, self._member] = rows
        return (grid.flatten(2, 3) @ matrices).unflatten(2, (self._count, -1))[self._prompt, :, self._member]
