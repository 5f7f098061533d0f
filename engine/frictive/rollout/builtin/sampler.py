"""A batch that turns join and leave token by token, on a cache that lasts from one turn of an episode to the next."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from frictive.rollout.builtin.attention import Segment
from frictive.rollout.builtin.cohorts import PromptGroup
from frictive.rollout.builtin.drawing import DecodeState, draw
from frictive.rollout.builtin.prefixes import PrefixCache
from frictive.rollout.builtin.recurrent import State, joined
from frictive.rollout.builtin.runner import Runner
from frictive.rollout.sampling import Completion, Key, Request, Sampling
from frictive.tree.batch import on_device
from frictive_kernels.truncation import BYTES_PER_LOGIT

# A template that drops a turn's reasoning also rewrites the last few tokens of its prompt, such as `<think>`.
# A recurrent state cannot be rewound, so a copy is kept from this many tokens before the prompt's end.
REWRITTEN_TOKENS = 8
STATES_PER_EPISODE = 4  # that copy, the present state, and two more while the batch changes


@dataclass
class _Prefill:
    """What the model has yet to read of a prompt, and the turns that have this prompt."""

    prompt: np.ndarray
    segment: Segment
    state: State  # before the segment
    turns: list[DecodeState] = field(default_factory=list)


class BatchSampler:
    """The cache and the logits stay within `memory` bytes, except that a turn which cannot fit runs alone.

    The model's weights must not change while the sampler lives. Its `sampling` may, while no turn is under way.
    """

    def __init__(self, runner: Runner, sampling: Sampling, memory: int) -> None:
        self._runner = runner
        self.sampling = sampling
        state_bytes = sum(tensor.nbytes for tensor in runner.empty_state)
        bytes_per_episode = BYTES_PER_LOGIT * runner.vocab_size + STATES_PER_EPISODE * state_bytes
        self._cache = PrefixCache(memory, runner.bytes_per_token, bytes_per_episode, runner.empty_state)
        self._waiting: deque[Request] = deque()
        self._running: list[DecodeState] = []
        self._state: State = []  # with a row for each running turn
        self._idle: dict[int, None] = {}  # the episodes that are cached between two turns, oldest first

    def submit(self, requests: Sequence[Request]) -> None:
        """An episode that is cached goes first, since it holds memory while it waits."""
        requests = sorted(requests, key=lambda request: len(request.prompt))  # neighbours then need little padding
        self._waiting.extendleft(request for request in reversed(requests) if request.key.episode in self._idle)
        self._waiting.extend(request for request in requests if request.key.episode not in self._idle)

    @torch.no_grad()
    def step(self) -> dict[Key, Completion]:
        """Lets in the turns that fit, and draws one token for every turn in the batch."""
        logits = self._read()
        draw(self._running, logits, self.sampling)
        return self._retire()

    @torch.no_grad()
    def next_logits(self, prompts: Mapping[int, np.ndarray], token_ids: np.ndarray) -> np.ndarray:
        """The logits of some tokens after each episode's prompt, which stays cached. No turn may be under way.

        `token_ids` and the result are [prompts, options].
        """
        row_of = {episode: row for row, episode in enumerate(prompts)}
        found = np.empty(token_ids.shape)
        self.submit([Request(Key(episode), prompt, 0, 0, 1) for episode, prompt in prompts.items()])
        while self._waiting:
            logits = self._read()
            rows = [row_of[turn.request.key.episode] for turn in self._running]
            options = on_device(token_ids[rows].astype(np.int64), logits.device)
            found[rows] = logits.gather(1, options).float().cpu().numpy()
            for turn in self._running:
                turn.is_finished = True
            self._retire()
        return found

    def release(self, episode: int) -> None:
        self._idle.pop(episode, None)
        self._cache.release(episode)

    def _read(self) -> Tensor:
        """Lets in the turns that fit, and returns the next token's logits for every turn in the batch. [turns, V]"""
        decoding = [self._last_token(turn) for turn in self._running]
        prefills, groups = self._admit()
        self._runner.resize(self._cache.num_slots)
        read = self._read_with_state if self._runner.empty_state else self._read_together
        logits = read(decoding, prefills)  # a row for each running turn, and then one for each prefill
        if prefills:
            sizes = [1] * len(decoding) + [len(prefill.turns) for prefill in prefills]
            logits = logits.index_select(0, on_device(np.repeat(np.arange(len(sizes)), sizes), logits.device))
            self._running += [turn for prefill in prefills for turn in prefill.turns]
            if self._runner.cohorts:
                self._runner.cohorts.join(groups, [prefill.segment.path for prefill in prefills])
        return logits

    def _last_token(self, turn: DecodeState) -> Segment:
        length = len(turn.request.prompt) + len(turn.tokens)
        return Segment(np.array(turn.tokens[-1:]), self._cache.path(turn.request.key.episode)[:length])

    def _admit(self) -> tuple[list[_Prefill], list[PromptGroup]]:
        """A turn takes the slots for its longest completion at once, so none ever has to leave the batch early."""
        prefills: dict[bytes, _Prefill] = {}  # by prompt
        groups: dict[bytes, PromptGroup] = {}
        cohorts = self._runner.cohorts
        while self._waiting:
            request = self._waiting[0]
            episode = request.key.episode
            prompt = request.prompt.astype(np.int32)
            spelling = prompt.tobytes()
            prefill = prefills.get(spelling)
            known = self._cache.longest(prompt[:-1])  # the last token is always read, for its logits
            shared = prefill.segment.path if prefill else known.path
            length = len(prompt) + request.max_new_tokens - 1
            group = groups.get(spelling, PromptGroup(len(prompt))).with_turn(request.max_new_tokens)
            copies = cohorts.tokens_with((groups | {spelling: group}).values()) if cohorts else 0
            if not self._make_room(episode, shared, length, copies, is_alone=not (self._running or prefills)):
                break
            self._waiting.popleft()
            self._idle.pop(episode, None)
            path = self._cache.reserve(episode, shared, length, copies)
            prefill = prefill or _Prefill(prompt, Segment(prompt[len(shared) :], path[: len(prompt)]), known.state)
            prefill.turns.append(DecodeState(request, self.sampling))
            prefills[spelling] = prefill
            groups[spelling] = group
            if not prefill.state:  # the keys and values will be there by the time a later prompt attends to them
                self._cache.offer(episode, prompt, [])
        return list(prefills.values()), list(groups.values())

    def _make_room(self, episode: int, shared: np.ndarray, length: int, copies: int, *, is_alone: bool) -> bool:
        """Drops idle episodes' caches, last needed first. A new episode does not, unless nothing else can go on."""
        may_evict = is_alone or episode in self._idle
        while not self._cache.has_room(episode, shared, length, copies):
            other = next((other for other in reversed(self._idle) if other != episode), None)
            if other is None or not may_evict:
                return is_alone
            self.release(other)
        return True

    def _read_together(self, decoding: list[Segment], prefills: list[_Prefill]) -> Tensor:
        """Prompts that join share the model's call with the turns that are decoding."""
        return self._runner.read_packed(decoding, [prefill.segment for prefill in prefills])

    def _read_with_state(self, decoding: list[Segment], prefills: list[_Prefill]) -> Tensor:
        logits = []
        states = []
        if decoding:
            rows, self._state = self._runner.read(decoding, self._state, len(decoding))
            if not prefills:
                return rows
            logits.append(rows)
            states.append(self._state)
        self._read_to_checkpoints(prefills)
        last_logits, last_states = self._runner.read_apart(
            [prefill.segment for prefill in prefills], [prefill.state for prefill in prefills]
        )
        states += [state for prefill, state in zip(prefills, last_states, strict=True) for _ in prefill.turns]
        self._state = joined(states)
        return torch.cat(logits + last_logits)

    def _read_to_checkpoints(self, prefills: list[_Prefill]) -> None:
        """Reads all but the end of each prompt, and keeps the state there for the episodes' next turns."""
        long = [prefill for prefill in prefills if len(prefill.segment.tokens) > REWRITTEN_TOKENS]
        parts = [prefill.segment.split(len(prefill.segment.tokens) - REWRITTEN_TOKENS) for prefill in long]
        _, states = self._runner.read_apart([first for first, _ in parts], [prefill.state for prefill in long])
        for prefill, (_, rest), state in zip(long, parts, states, strict=True):
            prefill.segment = rest
            prefill.state = [tensor.clone() for tensor in state]  # a view would keep the other prompts' alive
        for prefill in prefills:
            for turn in prefill.turns:
                self._cache.offer(turn.request.key.episode, prefill.prompt[: prefill.segment.start], prefill.state)

    def _retire(self) -> dict[Key, Completion]:
        """Takes the finished turns out of the batch. What they have read stays cached until `release`."""
        finished = {row: turn for row, turn in enumerate(self._running) if turn.is_finished}
        for row, turn in finished.items():
            episode = turn.request.key.episode
            tokens = np.concatenate([turn.request.prompt, np.array(turn.tokens[:-1], np.int32)], dtype=np.int32)
            self._cache.trim(episode, len(tokens))
            self._cache.offer(episode, tokens, [tensor[row : row + 1].clone() for tensor in self._state])
            self._idle[episode] = None
        is_unfinished = np.array([not turn.is_finished for turn in self._running])
        if self._runner.cohorts:
            self._runner.cohorts.advance(is_unfinished)
        if finished and self._state:
            unfinished = on_device(np.flatnonzero(is_unfinished), self._runner.device)
            self._state = [tensor.index_select(0, unfinished) for tensor in self._state]
        self._running = [turn for turn in self._running if not turn.is_finished]
        return {turn.request.key: turn.completion for turn in finished.values()}
