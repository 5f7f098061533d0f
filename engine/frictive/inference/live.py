"""A local model that follows one conversation, and keeps its cache from each request to the next."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from frictive.data.chat.messages import Chat
from frictive.data.chat.tokens import common_prefix
from frictive.data.example import TokenSequence
from frictive.inference.local import Local
from frictive.inference.requests import Keep, ModelRequest
from frictive.rollout import sampling
from frictive.rollout.builtin.choice import suits_our_cache
from frictive.rollout.builtin.runner import Runner
from frictive.rollout.builtin.sequence import SequenceCache


class Live(Local):
    """Decides and writes for a dialogue whose last message grows by a line at a time.

    A model that the built-in sampler cannot cache reads each prompt whole.
    """

    @cached_property
    def _cache(self) -> SequenceCache | None:
        model, scorer = self._loaded
        return SequenceCache(Runner(model)) if suits_our_cache(model, scorer) else None

    def load(self) -> None:
        self._cache  # noqa: B018

    def answer(self, requests: list[ModelRequest], keep: Keep) -> None:
        if self._cache and self._cache.is_recurrent:
            self._cache.checkpoint = self._lasting_tokens(requests[-1].chat)
        super().answer(requests, keep)

    def _lasting_tokens(self, chat: Chat) -> int:
        """How many of the prompt's tokens stay as they are when another line is added."""
        *earlier, last = chat.messages
        longer = Chat([*earlier, last | {"content": last["content"] + "\nA"}], chat.options)
        return common_prefix(self._opening(chat, "", 0), self._opening(longer, "", 0))

    def _decide(self, groups: list[list[TokenSequence]], episodes: list[int]) -> Iterator[dict[int, np.ndarray]]:
        if not self._cache:
            yield from super()._decide(groups, episodes)
            return
        for index, (speak, wait) in enumerate(groups):
            logits = self._cache.logits(speak.tokens[:-1])[0].double().cpu().numpy()
            scores = logits[[speak.tokens[-1], wait.tokens[-1]]]
            self._check_finite(scores)
            yield {index: scores}

    def _complete(self, turns: list[sampling.Request], drawing: sampling.Sampling) -> list[sampling.Completion]:
        if not self._cache:
            return super()._complete(turns, drawing)
        return [self._cache.complete(turn, drawing) for turn in turns]
