"""A trained agent's two moves: it writes the frictive state, then intervenes."""

from dataclasses import dataclass
from typing import Any

from frictive.data.encoder import Encoder
from frictive.data.friction import RATIONALE, STATE
from frictive.data.messages import Chat
from frictive.rollout.sampler import Sampling, end_tokens, sample
from frictive.tree.batch import Layout

AT_LEAST = 4  # tokens, since a model that has not learnt the form may stop at once


@dataclass(frozen=True)
class Reply:
    frictive_state: str
    rationale: str
    intervention: str


def intervene(model: Any, layout: Layout, encoder: Encoder, dialogues: list[Chat], max_new_tokens: int) -> list[Reply]:
    """Greedy. We open and close the state's tags, so a model that has not learnt the form still gives both parts."""
    (opened, closed), tokenizer = STATE, encoder.tokenizer

    def write(starts: list[str], stop: str) -> list[str]:
        def has_stopped(tokens: list[int]) -> bool:
            return stop in tokenizer.decode(tokens[-len(stop) :])

        prompts = [encoder.opening(*pair, max_new_tokens) for pair in zip(dialogues, starts, strict=True)]
        sampling = Sampling(1, max_new_tokens, 0.0, end_tokens(model, tokenizer), AT_LEAST, has_stopped)
        groups = sample(model, layout, prompts, [0] * len(prompts), sampling, len(prompts) * encoder.max_length)
        return [tokenizer.decode(one.tokens, skip_special_tokens=True).partition(stop)[0].strip() for [one] in groups]

    states, replies = write([opened] * len(dialogues), closed), []
    texts = write([state.join(STATE) + "\n" for state in states], opened)
    if not all(texts):  # it began another state, so take its unconditioned reply, which FAAF trains too
        texts = [text or alone for text, alone in zip(texts, write([""] * len(texts), opened), strict=True)]
    for state, text in zip(states, texts, strict=True):
        rationale, _, intervention = text.rpartition(RATIONALE[1])
        replies.append(Reply(state, rationale.replace(RATIONALE[0], "").strip(), intervention.strip()))
    return replies
