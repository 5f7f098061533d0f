"""The sampler for models that our cache cannot serve. `generate` keeps the cache, and we draw each token for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from frictive.data.chunks import chunks
from frictive.overrides import replaced
from frictive.rollout.builtin.drawing import DecodeState, draw
from frictive.rollout.sampling import Completion, Key, Request, Sampling
from frictive.tree.scoring import language_model

# In `transformers`, these model types mix up the rows of a batch when they decode from their cache.
ONE_ROW_AT_A_TIME = ("rwkv",)


class GenerateSampler:
    """A step completes all the requests that have the oldest prompt."""

    def __init__(self, model: Any, sampling: Sampling) -> None:
        self._model = model
        self._inner = language_model(model)
        self._sampling = sampling
        self._waiting: dict[bytes, list[DecodeState]] = {}  # by prompt

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._waiting.setdefault(request.prompt.tobytes(), []).append(DecodeState(request, self._sampling))

    def step(self) -> dict[Key, Completion]:
        turns = self._waiting.pop(next(iter(self._waiting)))
        for batch in chunks(turns, 1 if self._inner.config.model_type in ONE_ROW_AT_A_TIME else len(turns)):
            self._generate(batch)
        return {turn.request.key: turn.completion for turn in turns}

    def release(self, episode: int) -> None:
        """Nothing is cached."""

    def _generate(self, turns: list[DecodeState]) -> None:
        end = min(self._sampling.stop_token_ids)

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            if active := [row for row, turn in enumerate(turns) if not turn.is_finished]:
                draw([turns[row] for row in active], logits[active], self._sampling)
            chosen = [[end if turn.is_finished else turn.tokens[-1]] for turn in turns]
            tokens = torch.tensor(chosen, device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(1, tokens, 0)

        prompts = np.stack([turn.request.prompt for turn in turns])
        input_ids = torch.from_numpy(prompts).to(self._inner.device, torch.long)
        # The model's own generation config could ban or force tokens before `choose` sees the logits.
        with replaced(self._inner, "generation_config", GenerationConfig(eos_token_id=end, pad_token_id=end)):
            self._model.generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                logits_processor=[choose],
                max_new_tokens=max(turn.request.max_new_tokens for turn in turns),
            )
