"""Tracks which cache slots each episode holds and which prefixes can be reused. It touches no device memory."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

import numpy as np

from frictive.data.chat.tokens import common_prefix
from frictive.rollout.builtin.recurrent import State

GROWTH = 1.5  # of the number of slots, when they run out
_by_spelling = attrgetter("spelling")


@dataclass(frozen=True, eq=False)
class Prefix:
    """Tokens that the model has read, the slots of their keys and values, and any recurrent state after them."""

    tokens: np.ndarray  # int32
    path: np.ndarray
    state: State

    @cached_property
    def spelling(self) -> bytes:
        return self.tokens.tobytes()


@dataclass
class _Holding:
    path: np.ndarray
    prefixes: list[Prefix] = field(default_factory=list)


class PrefixCache:
    """An episode holds the slots of its latest turn. A slot is free when no episode holds it."""

    def __init__(self, memory: int, bytes_per_token: int, bytes_per_episode: int, empty: State) -> None:
        self._memory = memory
        self._bytes_per_token = bytes_per_token
        self._bytes_per_episode = bytes_per_episode
        self._nothing = Prefix(np.empty(0, np.int32), np.empty(0, np.int32), empty)
        self._holders = np.zeros(0, np.int32)  # how many episodes hold each slot
        self._holdings: dict[int, _Holding] = {}
        self._prefixes: list[Prefix] = []  # sorted, so that a prompt's best match lies next to it

    @property
    def num_slots(self) -> int:
        return len(self._holders)

    def path(self, episode: int) -> np.ndarray:
        return self._holdings[episode].path

    def longest(self, tokens: np.ndarray) -> Prefix:
        """The longest prefix of `tokens` that any episode has in the cache."""
        spelling = tokens.tobytes()
        index = bisect_left(self._prefixes, spelling + b"\0", key=_by_spelling)
        if self._nothing.state:  # a state cannot be rewound, so only a whole prefix will do
            earlier = (self._prefixes[before] for before in reversed(range(index)))
            return next((prefix for prefix in earlier if spelling.startswith(prefix.spelling)), self._nothing)
        neighbours = self._prefixes[max(0, index - 1) : index + 1]
        best = max(neighbours, key=lambda prefix: common_prefix(prefix.tokens, tokens), default=self._nothing)
        length = common_prefix(best.tokens, tokens)
        return Prefix(tokens[:length], best.path[:length], [])

    def has_room(self, episode: int, shared: np.ndarray, length: int, copies: int) -> bool:
        """Whether `reserve` would stay within the memory, beside `copies` more tokens' keys and values."""
        holders = self._holders.copy()
        if episode in self._holdings:
            holders[self.path(episode)] -= 1
        holders[shared] += 1
        needed = int(np.count_nonzero(holders)) + length - len(shared)
        episodes = len(self._holdings) + (episode not in self._holdings)
        return self._bytes_left(max(needed, self.num_slots) + copies, episodes) >= 0

    def reserve(self, episode: int, shared: np.ndarray, length: int, copies: int) -> np.ndarray:
        """Reserves `length` slots for the episode, starting with the `shared` ones, in place of those that it held."""
        self._holders[shared] += 1
        self.release(episode)
        count = length - len(shared)
        if (missing := count - int((self._holders == 0).sum())) > 0:
            self._grow(self.num_slots + missing, copies)
        own = np.flatnonzero(self._holders == 0)[:count].astype(np.int32)
        self._holders[own] = 1
        self._holdings[episode] = _Holding(np.concatenate([shared, own]))
        return self.path(episode)

    def offer(self, episode: int, tokens: np.ndarray, state: State) -> None:
        """Makes the episode's first tokens available to other prompts as a prefix."""
        holding = self._holdings[episode]
        prefix = Prefix(tokens, holding.path[: len(tokens)], state)
        holding.prefixes.append(prefix)
        insort(self._prefixes, prefix, key=_by_spelling)

    def trim(self, episode: int, length: int) -> None:
        """Frees the slots that a turn has not used."""
        holding = self._holdings[episode]
        self._holders[holding.path[length:]] -= 1
        holding.path = holding.path[:length]

    def release(self, episode: int) -> None:
        if holding := self._holdings.pop(episode, None):
            self._holders[holding.path] -= 1
            for prefix in holding.prefixes:
                self._prefixes.remove(prefix)

    def _bytes_left(self, tokens: int, episodes: int) -> int:
        return self._memory - tokens * self._bytes_per_token - episodes * self._bytes_per_episode

    def _grow(self, needed: int, copies: int) -> None:
        """Adds slots. The cache never shrinks, so spare slots may take at most half of the remaining memory."""
        left = self._bytes_left(needed + copies, len(self._holdings) + 1)
        spare = max(0, min(int(needed * (GROWTH - 1)), left // 2 // max(1, self._bytes_per_token)))
        self._holders = np.pad(self._holders, (0, needed + spare - self.num_slots))
