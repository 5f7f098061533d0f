"""The episodes of `online.Colleague` for TRL, which has no user turns of its own, as a `rollout_func`."""

from itertools import cycle, islice
from typing import Any

import torch
from transformers import DynamicCache
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import pad

import online

Tokens = list[list[int]]


def rollout(prompts: list, trainer: Any, *, turns: int, keeps_cache: bool) -> dict[str, Any]:
    """One sequence for each episode, which is right for a template that keeps history."""
    tokenizer = trainer.processing_class
    prompt_ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    sample = (KeptCache if keeps_cache else Backend)(trainer, len(prompts))
    completions: Tokens = [[] for _ in prompts]
    masks: Tokens = [[] for _ in prompts]
    unread = prompt_ids
    for message in [*islice(cycle(online.FOLLOW_UPS), turns - 1), None]:
        replies = sample(unread)
        suffix = _after_reply(tokenizer, message) if message else []
        unread = [suffix[1:] if reply[-1:] == suffix[:1] else suffix for reply in replies]  # one stop token
        for completion, mask, reply, rest in zip(completions, masks, replies, unread, strict=True):
            completion += reply + rest
            mask += [1] * len(reply) + [0] * len(rest)
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None, "env_mask": masks}


class Backend:
    """Gives the whole conversation to TRL's own sampler at each turn, as TRL's loop for tools does."""

    def __init__(self, trainer: Any, size: int) -> None:
        self.trainer = trainer
        self.conversations: Tokens = [[] for _ in range(size)]

    def __call__(self, unread: Tokens) -> Tokens:
        prompts = [old + new for old, new in zip(self.conversations, unread, strict=True)]
        replies = self.trainer._generate_single_turn(prompts, None, 1)[0]
        self.conversations = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        return replies


class KeptCache:
    """More than TRL offers: `generate` keeps its keys and values between turns, with padding in their midst."""

    def __init__(self, trainer: Any, size: int) -> None:
        self.trainer = trainer
        self.cache = DynamicCache()
        self.ids = torch.empty(size, 0, dtype=torch.long, device=trainer.accelerator.device)
        self.mask = self.ids

    @torch.no_grad()
    def __call__(self, unread: Tokens) -> Tokens:
        trainer = self.trainer
        new = pad([self.ids.new_tensor(tokens) for tokens in unread], padding_value=-1, padding_side="left")
        ids = torch.cat([self.ids, new.clamp(min=0)], 1)
        mask = torch.cat([self.mask, new >= 0], 1)
        with unwrap_model_for_generation(
            trainer.model_wrapped, trainer.accelerator, generation_kwargs=trainer.generation_kwargs
        ) as model:
            self.ids = model.generate(
                ids, trainer.generation_config, attention_mask=mask, past_key_values=self.cache, use_cache=True
            )
        drawn = self.ids[:, ids.shape[1] :]
        is_stop = torch.isin(drawn, drawn.new_tensor(trainer.eos_token_ids)).long()
        in_reply = is_stop.cumsum(1) == is_stop
        self.mask = torch.cat([mask, in_reply], 1)
        return [row[kept].tolist() for row, kept in zip(drawn.cpu(), in_reply.cpu(), strict=True)]


def _after_reply(tokenizer: Any, message: str) -> list[int]:
    """From a reply's stop token, through the user's message, to where the next reply starts."""
    turns = [("user", "Hello."), ("assistant", "(reply)"), ("user", message)]
    chat = [{"role": role, "content": content} for role, content in turns]
    text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text.partition("(reply)")[2], add_special_tokens=False)
