"""The one generator. The prompts are prefilled as a token tree, and a finished completion leaves the batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from frictive.data.chat.stops import stop_tokens
from frictive.data.chunks import chunks
from frictive.data.example import TokenSequence
from frictive.errors import UserError
from frictive.rollout.decoding import KeyValueCache
from frictive.tree.batch import Layout, collate
from frictive.tree.patches import tree_attention
from frictive.tree.scoring import head_of, language_model


@dataclass(frozen=True)
class Sampling:
    group_size: int  # completions of each prompt
    max_new_tokens: int
    temperature: float  # 0 is greedy
    stop_token_ids: frozenset[int]
    min_new_tokens: int = 0
    stop: Callable[[list[int]], bool] = lambda tokens: False


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the end token, if it reached one
    logprobs: list[float] | None = None  # as a sampler that is not the policy had them


def end_tokens(model: nn.Module, tokenizer: Any) -> frozenset[int]:
    """Those of the generation config, and those with which the chat template ends a turn."""
    return frozenset(stop_tokens(tokenizer, language_model(model).generation_config))


@torch.no_grad()
def sample(
    model: nn.Module,
    layout: Layout,
    prompts: list[np.ndarray],
    seeds: list[int],
    sampling: Sampling,
    max_tokens: int,
    memory: int = 2**32,
) -> list[list[Completion]]:
    """A prompt's completions depend on its seed, and not on which other prompts are sampled with it.

    As many prompts go together as have `max_tokens` between them, and keys, values and logits within `memory` bytes.
    """
    size = 1
    if layout == "tree" and len(prompts) > 1:
        longest = max(map(len, prompts))
        size = max(1, min(max_tokens // longest, memory // _bytes_for_a_prompt(model, longest, sampling)))
    groups: list[list[Completion]] = []
    device = head_of(language_model(model)).weight.device
    for start in range(0, len(prompts), size):
        state = DecodeState(seeds[start : start + size], sampling, device)
        (_on_tree if layout == "tree" else _unshared)(model, prompts[start : start + size], state)
        groups += chunks(map(Completion, state.tokens), sampling.group_size)
    return groups


def _bytes_for_a_prompt(model: nn.Module, length: int, sampling: Sampling) -> int:
    """Measured on one token, since layers may differ in their heads, and keys may be wider than values."""
    inner, per_token = language_model(model), []

    def measure(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        per_token.append(key.nbytes + value.nbytes)
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    zero = torch.zeros(1, 1, dtype=torch.long, device=head_of(inner).weight.device)
    with tree_attention(inner):
        output = model(input_ids=zero, attention_mask=zero + 1, position_ids=zero, attend=measure, use_cache=False)
    cached = (length + sampling.group_size * sampling.max_new_tokens) * sum(per_token)
    return cached + 24 * sampling.group_size * output.logits.shape[-1]


class DecodeState:
    """The completions so far, and which of them go on."""

    def __init__(self, seeds: Iterable[int], sampling: Sampling, device: torch.device) -> None:
        draws = [np.random.default_rng(seed).random((sampling.group_size, sampling.max_new_tokens)) for seed in seeds]
        self._draws = torch.from_numpy(np.concatenate(draws)).to(device)
        self.sampling, self.device, self.step = sampling, device, 0
        self.tokens: list[list[int]] = [[] for _ in self._draws]
        self.live = list(range(len(self.tokens)))

    def extend(self, logits: Tensor) -> tuple[Tensor, list[int]]:
        """Adds a token to each live completion. Returns those tokens, and which rows go on. [live, V]"""
        sampling, logits = self.sampling, logits.float()
        if not logits.amax(-1).isfinite().all():
            raise UserError("The model's logits are not finite while sampling. In fp16, try --precision bf16.")
        if self.step < sampling.min_new_tokens:
            logits[:, sorted(sampling.stop_token_ids)] = -torch.inf
        if sampling.temperature:
            cumulative = (logits / sampling.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
            draws = self._draws[self.live, self.step, None] * cumulative[:, -1:]
            picked = torch.searchsorted(cumulative, draws, right=True)[:, 0].clamp_(max=logits.shape[1] - 1)
        else:
            picked = logits.argmax(-1)
        self.step += 1
        rows = []
        for row, (index, token) in enumerate(zip(self.live, picked.tolist(), strict=True)):
            self.tokens[index].append(token)
            if not (
                token in sampling.stop_token_ids
                or self.step == sampling.max_new_tokens
                or sampling.stop(self.tokens[index])
            ):
                rows.append(row)
        self.live = [self.live[row] for row in rows]
        return picked, rows


def _on_tree(model: nn.Module, prompts: list[np.ndarray], state: DecodeState) -> None:
    inner, count, lengths = language_model(model), state.sampling.group_size, [len(prompt) for prompt in prompts]
    sequences = [TokenSequence(np.append(prompt, np.int32(0)), np.arange(len(prompt) + 1) > 0) for prompt in prompts]
    [tree] = collate(sequences, "tree", state.device)
    assert tree.metadata and tree.depths is not None
    nodes = pad_sequence(
        list(tree.logits_to_keep[tree.hidden_index[tree.sequence_order]].split(lengths)), True, -1, "left"
    )
    cache = KeyValueCache(tree.metadata, nodes, count, state.sampling.max_new_tokens)

    def logits_of(tokens: Tensor, positions: Tensor, attend: Callable) -> Tensor:
        mask = torch.ones_like(tokens)
        return model(
            input_ids=tokens, attention_mask=mask, position_ids=positions, attend=attend, use_cache=False
        ).logits[0]

    with tree_attention(inner):
        with head_of(inner).register_forward_pre_hook(lambda _, hidden: hidden[0][:, nodes[:, -1]]):
            logits = logits_of(tree.input_ids, tree.depths, cache.prefill).repeat_interleave(count, 0)
        starts = torch.tensor(lengths, device=state.device).repeat_interleave(count)
        while True:
            tokens, rows = state.extend(logits)
            if not rows:
                return
            if len(rows) < len(tokens):
                kept = torch.tensor(rows, device=state.device)
                tokens, starts = tokens[kept], starts[kept]
                cache.keep(kept)
            logits = logits_of(tokens[None], starts[None] + state.step - 1, cache.decode)


def _unshared(model: Any, prompts: list[np.ndarray], state: DecodeState) -> None:
    """`generate` keeps the model's own kind of cache, and we choose each token for it."""
    end = min(state.sampling.stop_token_ids)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        tokens = torch.full((len(logits),), end, device=state.device)
        if state.live:
            picked, rows = state.extend(logits[state.live])
            tokens[state.live] = picked[rows]
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    input_ids = torch.from_numpy(prompts[0]).long().to(state.device).repeat(state.sampling.group_size, 1)
    model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        logits_processor=[choose],
        max_new_tokens=state.sampling.max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=end,
        pad_token_id=end,
    )
