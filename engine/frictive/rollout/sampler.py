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
from frictive.rollout.sampling import Completion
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
    batch_size = 1
    on_tree = layout == "tree" and _fits_our_cache(model)
    if on_tree and len(prompts) > 1:
        longest = max(map(len, prompts))
        batch_size = max(1, min(max_tokens // longest, memory // _bytes_per_prompt(model, longest, sampling)))
    groups: list[list[Completion]] = []
    device = head_of(language_model(model)).weight.device
    decode = _decode_on_tree if on_tree else _decode_with_generate
    for start in range(0, len(prompts), batch_size):
        state = DecodeState(seeds[start : start + batch_size], sampling, device)
        decode(model, prompts[start : start + batch_size], state)
        groups += chunks(map(Completion, state.tokens), sampling.group_size)
    return groups


def _fits_our_cache(model: nn.Module) -> bool:
    """Our cache knows plain causal attention with a window and a soft cap. The tree can score more than that."""
    inner = language_model(model)
    config = inner.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None) or ()
    return (
        set(kinds) <= {"full_attention", "sliding_attention"}
        and not any(
            isinstance(module, nn.Conv1d) or hasattr(module, "sinks") for module in inner.get_decoder().modules()
        )
        and not getattr(config, "attn_temperature_tuning", False)
    )


def _bytes_per_prompt(model: nn.Module, length: int, sampling: Sampling) -> int:
    """Measured on one token, since layers may differ in their heads, and keys may be wider than values."""
    inner = language_model(model)
    bytes_by_layer = []

    def measure(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
        bytes_by_layer.append(key.nbytes + value.nbytes)
        return query.new_zeros(*query.shape[:-1], value.shape[-1])

    zero = torch.zeros(1, 1, dtype=torch.long, device=head_of(inner).weight.device)
    with tree_attention(inner):
        output = model(input_ids=zero, attention_mask=zero + 1, position_ids=zero, attend=measure, use_cache=False)
    cached = (length + sampling.group_size * sampling.max_new_tokens) * sum(bytes_by_layer)
    return cached + 24 * sampling.group_size * output.logits.shape[-1]


class DecodeState:
    """The completions so far, and which of them are still active."""

    def __init__(self, seeds: Iterable[int], sampling: Sampling, device: torch.device) -> None:
        draws = [np.random.default_rng(seed).random((sampling.group_size, sampling.max_new_tokens)) for seed in seeds]
        self._draws = torch.from_numpy(np.concatenate(draws)).to(device)
        self.sampling = sampling
        self.device = device
        self.step = 0
        self.tokens: list[list[int]] = [[] for _ in self._draws]
        self.active = list(range(len(self.tokens)))

    def extend(self, logits: Tensor) -> tuple[Tensor, list[int]]:
        """Adds a token to each active completion. `logits` is [active, V].

        Returns those tokens, and the indices among them of the completions that are unfinished.
        """
        sampling = self.sampling
        logits = logits.float()
        if not logits.amax(-1).isfinite().all():
            raise UserError("The model's logits are not finite while sampling. In fp16, try --precision bf16.")
        if self.step < sampling.min_new_tokens:
            logits[:, sorted(sampling.stop_token_ids)] = -torch.inf
        if sampling.temperature:
            cumulative = (logits / sampling.temperature).softmax(-1).cumsum(-1, dtype=torch.float64)
            draws = self._draws[self.active, self.step, None] * cumulative[:, -1:]
            picked = torch.searchsorted(cumulative, draws, right=True)[:, 0].clamp_(max=logits.shape[1] - 1)
        else:
            picked = logits.argmax(-1)
        self.step += 1
        for completion, token in zip(self.active, picked.tolist(), strict=True):
            self.tokens[completion].append(token)
        unfinished = [index for index, completion in enumerate(self.active) if not self._is_finished(completion)]
        self.active = [self.active[index] for index in unfinished]
        return picked, unfinished

    def _is_finished(self, completion: int) -> bool:
        tokens = self.tokens[completion]
        sampling = self.sampling
        return tokens[-1] in sampling.stop_token_ids or self.step == sampling.max_new_tokens or sampling.stop(tokens)


def _decode_on_tree(model: nn.Module, prompts: list[np.ndarray], state: DecodeState) -> None:
    inner = language_model(model)
    group_size = state.sampling.group_size
    lengths = [len(prompt) for prompt in prompts]
    # With a dummy token appended, every prompt token predicts a scored one, and so is in `node_of_token`.
    sequences = [TokenSequence(np.append(prompt, np.int32(0)), np.arange(len(prompt) + 1) > 0) for prompt in prompts]
    [batch] = collate(sequences, "tree", state.device)
    assert batch.metadata and batch.position_ids is not None
    prompt_nodes = list(batch.node_of_token.split(lengths))
    nodes = pad_sequence(prompt_nodes, batch_first=True, padding_value=-1, padding_side="left")
    cache = KeyValueCache(batch.metadata, nodes, group_size, state.sampling.max_new_tokens)

    def logits_of(tokens: Tensor, positions: Tensor, attend: Callable) -> Tensor:
        mask = torch.ones_like(tokens)
        output = model(input_ids=tokens, attention_mask=mask, position_ids=positions, attend=attend, use_cache=False)
        return output.logits[0]

    def keep_last_of_each_prompt(_: nn.Module, head_inputs: tuple[Tensor]) -> Tensor:
        return head_inputs[0][:, nodes[:, -1]]

    with tree_attention(inner):
        with head_of(inner).register_forward_pre_hook(keep_last_of_each_prompt):
            logits = logits_of(batch.input_ids, batch.position_ids, cache.prefill).repeat_interleave(group_size, 0)
        prompt_lengths = torch.tensor(lengths, device=state.device).repeat_interleave(group_size)
        while True:
            tokens, unfinished = state.extend(logits)
            if not unfinished:
                return
            if len(unfinished) < len(tokens):
                kept = torch.tensor(unfinished, device=state.device)
                tokens = tokens[kept]
                prompt_lengths = prompt_lengths[kept]
                cache.keep(kept)
            logits = logits_of(tokens[None], prompt_lengths[None] + state.step - 1, cache.decode)


def _decode_with_generate(model: Any, prompts: list[np.ndarray], state: DecodeState) -> None:
    """`generate` keeps the model's own kind of cache, and we choose each token for it."""
    end = min(state.sampling.stop_token_ids)

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        tokens = torch.full((len(logits),), end, device=state.device)
        if state.active:
            picked, unfinished = state.extend(logits[state.active])
            tokens[state.active] = picked[unfinished]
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
