"""The cache of one sequence whose end keeps changing, as the prompt of a live conversation does."""

import numpy as np
import torch
from torch import Tensor

from frictive.data.chat.tokens import common_prefix
from frictive.rollout.builtin.attention import Segment
from frictive.rollout.builtin.drawing import DecodeState, draw
from frictive.rollout.builtin.runner import Runner
from frictive.rollout.sampling import Completion, Request, Sampling


class SequenceCache:
    """A token's slot is its position, so going back to an earlier token only means writing over the later ones.

    A recurrent state cannot go back. A copy of it is kept at the `checkpoint`: the number of tokens with which the
    caller expects later sequences to start.
    """

    def __init__(self, runner: Runner) -> None:
        self.checkpoint = 0
        self.is_recurrent = bool(runner.empty_state)
        self._runner = runner
        self._tokens = np.empty(0, np.int32)
        self._states = {0: runner.empty_state}  # by the number of tokens that each has read

    @torch.no_grad()
    def logits(self, tokens: np.ndarray) -> Tensor:
        """After the last token, [1, V]. The model reads only what the cache does not hold."""
        shared = common_prefix(self._tokens, tokens[:-1])
        self._states = {length: state for length, state in self._states.items() if length <= shared}
        self._tokens = tokens[: max(self._states) if self.is_recurrent else shared]
        self._runner.resize(1 << len(tokens).bit_length())
        if self.is_recurrent and len(self._tokens) < self.checkpoint < len(tokens):
            self._read(tokens[: self.checkpoint])
        return self._read(tokens)

    def complete(self, request: Request, sampling: Sampling) -> Completion:
        turn = DecodeState(request, sampling)
        while not turn.is_finished:
            draw([turn], self.logits(np.append(request.prompt, np.array(turn.tokens, np.int32))), sampling)
        return turn.completion

    def _read(self, tokens: np.ndarray) -> Tensor:
        segment = Segment(tokens[len(self._tokens) :], np.arange(len(tokens), dtype=np.int32))
        [logits], [state] = self._runner.read_apart([segment], [self._states[max(self._states)]])
        kept = max(length for length in self._states if length <= self.checkpoint)
        self._states = {0: self._states[0], kept: self._states[kept], len(tokens): state}
        self._tokens = tokens
        return logits
