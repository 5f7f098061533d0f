"""The interface of every sampler. A request holds a prompt's token ids, and gets back one turn's token ids."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. It is the same for all requests to a sampler."""

    temperature: float  # 0 is greedy
    stop_token_ids: frozenset[int]
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    min_new_tokens: int = 0
    stop: Callable[[list[int]], bool] = lambda tokens: False


class Key(NamedTuple):
    """Identifies a request. A turn after the first continues an episode that the same sampler has answered before."""

    episode: int  # unique for as long as the sampler lives
    turn: int = 0


@dataclass(frozen=True)
class Request:
    """Asks for one turn. The result depends on the prompt, `seed` and `index`, and not on the other requests."""

    key: Key
    prompt: np.ndarray  # all of it. A template may rewrite earlier turns, so it need not extend the last prompt.
    seed: int  # shared by the first turns of a group, which have the same prompt
    index: int  # among the requests with this seed
    max_new_tokens: int


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # with the end token, if it reached one
    logprobs: list[float] | None = None  # the sampler's, where they may differ from the policy's


class Sampler(Protocol):
    def submit(self, requests: Sequence[Request]) -> None:
        """Queues the requests. Others may still be running, but at most one for each episode."""

    def step(self) -> dict[Key, Completion]:
        """Does some work, and returns the turns that have finished, if any. Call it only while some are unfinished."""

    def release(self, episode: int) -> None:
        """Says that the episode has ended, so that whatever is cached for it can be freed."""
