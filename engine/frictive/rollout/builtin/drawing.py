"""Draws the next token of each turn from its logits."""

import math

import numpy as np
import torch
from torch import Tensor

from frictive.errors import UserError
from frictive.rollout.sampling import Completion, Request, Sampling
from frictive.tree.batch import on_device
from frictive_kernels.truncation import Truncation, lowest_kept


class DecodeState:
    """A request, and what has been drawn for it so far."""

    def __init__(self, request: Request, sampling: Sampling) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.is_finished = False
        self._logprobs: list[float] = []
        self._sampling = sampling
        # The requests of one seed take consecutive stretches of its random numbers, one number for each token.
        self.random = np.random.Generator(np.random.PCG64(request.seed).advance(request.index * request.max_new_tokens))

    def extend(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self._logprobs.append(logprob)
        is_full = len(self.tokens) == self.request.max_new_tokens
        self.is_finished = token in self._sampling.stop_token_ids or is_full or self._sampling.stop(self.tokens)

    @property
    def completion(self) -> Completion:
        """The result. It has log-probabilities only under top-p or top-k, since they otherwise equal the policy's."""
        return Completion(self.tokens, self._logprobs if _truncation(self._sampling).drops_tokens else None)


def draw(turns: list[DecodeState], logits: Tensor, sampling: Sampling) -> None:
    """Extends each turn by a token. `logits` is [turns, V]. The host waits for the device once."""
    logits = logits.float()
    if too_short := [row for row, turn in enumerate(turns) if len(turn.tokens) < sampling.min_new_tokens]:
        stops = np.array(too_short)[:, None] * logits.shape[1] + np.array(list(sampling.stop_token_ids), np.int64)
        logits = logits.flatten().index_fill(0, on_device(stops.flatten(), logits.device), -torch.inf).view_as(logits)
    if sampling.temperature:
        numbers = on_device(np.array([[turn.random.random()] for turn in turns]), logits.device)
        picked, probabilities = _sample(logits, numbers, sampling)
    else:
        highest, picked = logits.max(1, keepdim=True)
        probabilities = highest * 0 + 1  # NaN unless it is finite
    for turn, (token, probability) in zip(turns, torch.cat([picked, probabilities], 1).tolist(), strict=True):
        if math.isnan(probability):
            raise UserError("The model's logits are not finite while sampling. In fp16, try --precision bf16.")
        turn.extend(int(token), math.log(probability))


def _sample(logits: Tensor, numbers: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Samples by the inverse of the cumulative distribution. Returns each token and its probability. [turns, 1]"""
    if sampling.temperature != 1:
        logits = logits / sampling.temperature
    if (truncation := _truncation(sampling)).drops_tokens:
        logits = logits.masked_fill(logits < lowest_kept(logits, truncation), -torch.inf)
    probabilities = logits.softmax(1)
    cumulative = probabilities.cumsum(1, dtype=torch.float64)
    picked = torch.searchsorted(cumulative, numbers * cumulative[:, -1:], right=True).clamp_(max=logits.shape[1] - 1)
    return picked, probabilities.gather(1, picked)


def _truncation(sampling: Sampling) -> Truncation:
    return Truncation(sampling.top_p, sampling.top_k)
