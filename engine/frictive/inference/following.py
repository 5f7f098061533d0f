"""A local model that follows many dialogues at once, so that each new turn costs only its own tokens."""

from collections.abc import Iterator
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from frictive.data.example import TokenSequence
from frictive.inference.local import Local
from frictive.inference.requests import DIALOGUES_AT_ONCE, ModelRequest
from frictive.rollout import sampling

if TYPE_CHECKING:  # as in `Local`, the model's code is imported only once the answer cache has missed
    from frictive.rollout.builtin.sampler import BatchSampler


class Following(Local):
    """Decides and writes for dialogues whose last message grows by whole lines, with the answers of `Local`.

    Each dialogue is an episode of one long-lived sampler, which keeps its keys and values within a memory limit.
    A model that the sampler cannot cache reads each prompt whole.
    """

    # A decoding step reads all the weights, however few replies share it.
    WRITTEN_AT_ONCE = dict.fromkeys(("cpu", "cuda"), DIALOGUES_AT_ONCE)

    def __init__(self, name: str, precision: str | None = None, *, may_think: bool = False) -> None:
        super().__init__(name, precision, may_think=may_think)
        self._followed: dict[str, int] = {}  # each dialogue's episode, by its latest text, oldest first
        self._new_episodes = count()

    @cached_property
    def _sampler(self) -> "BatchSampler | None":
        from frictive.rollout.builtin.choice import builtin_sampler
        from frictive.rollout.builtin.sampler import BatchSampler

        sampler = builtin_sampler(*self._loaded, sampling.Sampling(0, frozenset()))
        return sampler if isinstance(sampler, BatchSampler) else None

    def _episodes(self, requests: list[ModelRequest]) -> list[int]:
        """A wrong match would only cost time, since the sampler reuses nothing but tokens that are equal."""
        texts = ["\n".join(message["content"] for message in request.chat.messages) for request in requests]
        episodes = [self._continued_episode(text) for text in texts]
        for text, episode in zip(texts, episodes, strict=True):
            self._forget(text)
            self._followed[text] = episode
        for text in list(self._followed)[: -max(DIALOGUES_AT_ONCE, len(requests))]:
            self._forget(text)
        return episodes

    def _continued_episode(self, text: str) -> int:
        """Takes over the episode of the longest followed dialogue that `text` starts with, or begins a new one."""
        while text and text not in self._followed:
            text = text.rpartition("\n")[0]
        return self._followed.pop(text) if text else next(self._new_episodes)

    def _forget(self, text: str) -> None:
        if text in self._followed and self._sampler:
            self._sampler.release(self._followed[text])
        self._followed.pop(text, None)

    def _decide(self, groups: list[list[TokenSequence]], episodes: list[int]) -> Iterator[dict[int, np.ndarray]]:
        if not self._sampler:
            yield from super()._decide(groups, episodes)
            return
        prompts = {episode: speak.tokens[:-1] for episode, (speak, _) in zip(episodes, groups, strict=True)}
        options = [[sequence.tokens[-1] for sequence in group] for group in groups]
        logits = self._sampler.next_logits(prompts, np.array(options))
        self._check_finite(logits)
        yield dict(enumerate(logits))

    def _complete(self, turns: list[sampling.Request], drawing: sampling.Sampling) -> list[sampling.Completion]:
        from frictive.rollout.builtin.choice import complete

        if not self._sampler:
            return super()._complete(turns, drawing)
        self._sampler.sampling = drawing
        return complete(self._sampler, turns, release=False)
