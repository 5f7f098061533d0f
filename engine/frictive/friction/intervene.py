"""A trained agent's two moves: it writes the frictive state, then intervenes."""

from dataclasses import dataclass
from typing import Any

import torch

from frictive.data.encoder import Encoder
from frictive.data.friction import RATIONALE, STATE
from frictive.data.messages import Chat


@dataclass(frozen=True)
class Reply:
    frictive_state: str
    rationale: str
    intervention: str


def intervene(model: Any, encoder: Encoder, dialogues: list[Chat], max_new_tokens: int) -> list[Reply]:
    """Greedy. We open and close the state's tags, so a model that has not learnt the form still gives both parts."""
    opened, closed = STATE
    drafts = _continue(model, encoder, dialogues, [opened] * len(dialogues), max_new_tokens, closed)
    states = [draft.partition(closed)[0].strip() for draft in drafts]
    texts = _continue(model, encoder, dialogues, [state.join(STATE) + "\n" for state in states], max_new_tokens, opened)
    replies = []
    for state, text in zip(states, texts, strict=True):
        rationale, _, intervention = text.partition(opened)[0].rpartition(RATIONALE[1])
        replies.append(Reply(state, rationale.replace(RATIONALE[0], "").strip(), intervention.strip()))
    return replies


def _continue(
    model: Any, encoder: Encoder, dialogues: list[Chat], starts: list[str], room: int, stop: str
) -> list[str]:
    tokenizer = encoder.tokenizer
    prompts = [torch.from_numpy(encoder.opening(*pair, room)).long() for pair in zip(dialogues, starts, strict=True)]
    input_ids, mask = (
        torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)
        for rows in (prompts, [torch.ones_like(prompt) for prompt in prompts])
    )
    ends = model.generation_config.eos_token_id or []

    def has_stopped(tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        tails = tokenizer.batch_decode(tokens[:, input_ids.shape[1] :][:, -len(stop) :])
        return torch.tensor([stop in tail for tail in tails], device=tokens.device)

    output = model.generate(
        input_ids=input_ids,
        attention_mask=mask,
        max_new_tokens=room,
        min_new_tokens=min(room, 4),  # a model that has not learnt the form may stop at once
        do_sample=False,
        eos_token_id=[tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])],
        pad_token_id=tokenizer.eos_token_id,
        stopping_criteria=[has_stopped],
    )
    return tokenizer.batch_decode(output[:, input_ids.shape[1] :], skip_special_tokens=True)
