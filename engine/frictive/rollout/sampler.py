"""The one generator. The prompts are prefilled as a token tree, and a finished completion leaves the batch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from frictive.data.example import Sequence
from frictive.rollout.decoding import Cache
from frictive.tree.batch import Layout, lay_out
from frictive.tree.interface import tree_attention
from frictive.tree.scoring import head_of, language_model

CACHED_PER_TRAINED = 8  # a token's keys and values take at most this fraction of what training on it does


@dataclass(frozen=True)
class Sampling:
    count: int  # completions of each prompt
    max_new_tokens: int
    temperature: float  # 0 is greedy
    ends: frozenset[int]
    min_new_tokens: int = 0
    stop: Callable[[list[int]], bool] = lambda tokens: False


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the end token, if it reached one
    logprobs: list[float] | None = None  # as a sampler that is not the policy had them


def end_tokens(model: nn.Module, tokenizer: Any) -> frozenset[int]:
    ends = language_model(model).generation_config.eos_token_id
    return frozenset({tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None})


@torch.no_grad()
def sample(
    model: nn.Module, layout: Layout, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling, max_tokens: int
) -> list[list[Completion]]:
    """A prompt's completions depend on its seed, and not on which other prompts are sampled with it."""
    longest = max(map(len, prompts), default=1)
    cached = longest + sampling.count * sampling.max_new_tokens
    size = max(1, min(max_tokens // longest, CACHED_PER_TRAINED * max_tokens // cached)) if layout == "tree" else 1
    groups, device = [], head_of(language_model(model)).weight.device
    for start in range(0, len(prompts), size):
        draft = _Draft(seeds[start : start + size], sampling, device)
        (_on_tree if layout == "tree" else _unshared)(model, prompts[start : start + size], draft)
        completions = [Completion(tokens) for tokens in draft.tokens]
        groups += [completions[first : first + sampling.count] for first in range(0, len(completions), sampling.count)]
    return groups


class _Draft:
    """The completions so far, and which of them go on."""

    def __init__(self, seeds: Iterable[int], sampling: Sampling, device: torch.device) -> None:
        draws = [np.random.default_rng(seed).random((sampling.count, sampling.max_new_tokens)) for seed in seeds]
        self._draws = torch.from_numpy(np.concatenate(draws)).to(device)
        self.sampling, self.device, self.step = sampling, device, 0
        self.tokens: list[list[int]] = [[] for _ in self._draws]
        self.live = list(range(len(self.tokens)))

    def extend(self, logits: Tensor) -> tuple[Tensor, list[int]]:
        """Adds a token to each live completion. Returns those tokens, and which rows go on. [live, V]"""
        sampling, logits = self.sampling, logits.float()
        if self.step < sampling.min_new_tokens:
            logits[:, sorted(sampling.ends)] = -torch.inf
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
                token in sampling.ends or self.step == sampling.max_new_tokens or sampling.stop(self.tokens[index])
            ):
                rows.append(row)
        self.live = [self.live[row] for row in rows]
        return picked, rows


def _on_tree(model: nn.Module, prompts: list[np.ndarray], draft: _Draft) -> None:
    inner, count, lengths = language_model(model), draft.sampling.count, [len(prompt) for prompt in prompts]
    sequences = [Sequence(np.append(prompt, np.int32(0)), np.arange(len(prompt) + 1) > 0) for prompt in prompts]
    [tree] = lay_out(sequences, "tree", draft.device)
    assert tree.runs and tree.depths is not None
    nodes = pad_sequence(list(tree.places[tree.rows[tree.order]].split(lengths)), True, -1, "left")
    cache = Cache(tree.runs, nodes, count, draft.sampling.max_new_tokens)

    def logits_of(tokens: Tensor, positions: Tensor, attend: Callable) -> Tensor:
        mask = torch.ones_like(tokens)
        return model(
            input_ids=tokens, attention_mask=mask, position_ids=positions, attend=attend, use_cache=False
        ).logits[0]

    with tree_attention(inner):
        with head_of(inner).register_forward_pre_hook(lambda _, hidden: hidden[0][:, nodes[:, -1]]):
            logits = logits_of(tree.input_ids, tree.depths, cache.prefill).repeat_interleave(count, 0)
        starts = torch.tensor(lengths, device=draft.device).repeat_interleave(count)
        while True:
            tokens, rows = draft.extend(logits)
            if not rows:
                return
            if len(rows) < len(tokens):
                kept = torch.tensor(rows, device=draft.device)
                tokens, starts = tokens[kept], starts[kept]
                cache.keep(kept)
            logits = logits_of(tokens[None], starts[None] + draft.step - 1, cache.decode)


def _unshared(model: Any, prompts: list[np.ndarray], draft: _Draft) -> None:
    """`generate` keeps the model's own kind of cache, and we choose each token for it."""
    end = min(draft.sampling.ends)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        tokens = torch.full((len(logits),), end, device=draft.device)
        if draft.live:
            picked, rows = draft.extend(logits[draft.live])
            tokens[draft.live] = picked[rows]
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    input_ids = torch.from_numpy(prompts[0]).long().to(draft.device).repeat(draft.sampling.count, 1)
    model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        logits_processor=[choose],
        max_new_tokens=draft.sampling.max_new_tokens,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=end,
        pad_token_id=end,
    )
