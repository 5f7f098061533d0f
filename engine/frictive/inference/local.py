"""A model in this process. It generates with the built-in sampler, and chooses by scoring each option."""

import gc
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
import xxhash
from transformers import GenerationConfig

from frictive import distributed
from frictive.data.chat.messages import Chat
from frictive.data.chat.stops import configured_stops
from frictive.data.chat.tokens import common_prefix
from frictive.data.chunks import chunks
from frictive.data.decision import WAIT, speaking
from frictive.data.example import TokenSequence
from frictive.data.forms import said
from frictive.data.friction import STATE
from frictive.errors import UnusableRow, UserError
from frictive.inference.requests import (
    NO_THINKING,
    TOO_LONG,
    Answer,
    Choose,
    Decide,
    Keep,
    ModelRequest,
    Rate,
    Write,
    written,
)
from frictive.methods.reward import reward_model_input
from frictive.models.source import Source
from frictive.rollout import sampling
from frictive.rollout.rewards import reasoning

# What runs a model takes seconds to import, so it is imported only once the cache of answers has missed.
if TYPE_CHECKING:
    from frictive.tree.scoring import ModelScorer

MAX_TOKENS = {"cpu": 4096, "cuda": 16_384}  # tree tokens in one scoring pass. The next reads a shared prefix again
LONGEST = 32_768  # tokens in a prompt and its answer
# Fields of a generation config that do not change the answers.
INERT = ("transformers_version", "_from_model_config", "use_cache", "output_attentions", "output_hidden_states")
AT_LEAST = 4  # tokens before a `stop`, since a model that has not learnt the form may stop at once


class Local:
    """Answers requests with a local model, whose weights are loaded at the first request.

    A prompt that is too long is a fault. With `shortens`, its oldest turns are dropped instead.
    Thinking is switched off if the chat template allows that. With `may_think`, the model gets the template's default
    prompt, as it does in training.
    """

    WRITTEN_AT_ONCE: ClassVar[Mapping[str, int]] = {"cpu": 32, "cuda": 128}  # the cache stores answers after each batch

    def __init__(
        self,
        name: str,
        precision: str | None = None,
        *,
        max_length: int | None = None,
        shortens: bool = False,
        may_think: bool = False,
    ) -> None:
        self.source = Source.find(name)
        self._precision = precision or distributed.usual_precision()
        self.encoder = self.source.encoder(max_length if shortens else min(self.source.positions, LONGEST))
        self._options_for_template = {} if may_think else NO_THINKING
        self.max_length = self.encoder.max_length
        if not shortens:
            self.encoder.max_length = 2**31

    @cached_property
    def fingerprint(self) -> str:
        text = f"{self.encoder.tokenizer.chat_template}{self.encoder.tokenizer.backend_tokenizer.to_str()}"
        digest = xxhash.xxh3_64_hexdigest(text.encode())
        return f"{self.source.fingerprint()} {digest} {self._precision} {self.max_length}"

    def identity(self, request: ModelRequest) -> str:
        generation = self._generation if isinstance(request, Write) else ""
        return self.fingerprint + self.source.cache_suffix + self._prompting + generation

    def is_lasting(self, answer: Answer) -> bool:
        """A request always gets the same answer, even an empty one. An answer with reasoning left in is not kept."""
        return answer.fault != TOO_LONG and reasoning.CLOSE not in answer.text

    # The next two parts of the identity hold only what the model's config and template do not imply.
    # For most models they are empty, so answers that release 0.3.0 cached without them are still found.

    @cached_property
    def _prompting(self) -> str:
        tokenizer = self.encoder.tokenizer
        config = self.source.config.get_text_config()
        template = str(tokenizer.chat_template)
        unusual = {}
        if not self._options_for_template and any(switch in template for switch in NO_THINKING):
            unusual["thinking"] = "default"
        for name, token in tokenizer.special_tokens_map.items():
            is_implied = tokenizer.convert_tokens_to_ids(token) == getattr(config, f"{name}_id", None)
            if name in template and not is_implied:
                unusual[name] = token
        return json.dumps(unusual, sort_keys=True) if unusual else ""

    @cached_property
    def _generation(self) -> str:
        implied = GenerationConfig.from_model_config(self.source.config)
        ours = (self.source.generation_config() or implied).to_dict()
        theirs = implied.to_dict()
        ours["eos_token_id"] = sorted(self.encoder.stops.ids)
        theirs["eos_token_id"] = sorted(configured_stops(implied))
        unusual = {name: value for name, value in ours.items() if value != theirs.get(name) and name not in INERT}
        if self._least_before_stop != AT_LEAST:
            unusual["least_before_stop"] = self._least_before_stop
        return json.dumps(unusual, sort_keys=True, default=str) if unusual else ""

    @cached_property
    def _loaded(self) -> tuple[Any, "ModelScorer"]:
        """The model and its scorer. They are loaded only when an answer is not in the cache."""
        from frictive.models import loading
        from frictive.models.layers import cpu
        from frictive.tree.probe import probe

        gc.collect()  # an earlier model may be held by cycles alone
        pad = self.encoder.pad if self.source.is_reward_model else None
        model = loading.load(self.source, loading.DTYPES[self._precision], reward_pad=pad).requires_grad_(False)
        cpu.tune(model)
        return model, probe(model, self.max_length, distributed.device())

    def load(self) -> None:
        self._loaded  # noqa: B018

    def length(self, chat: Chat) -> int:
        return len(self.encoder.tokens.rendered(self.encoder.prompt_text(self._with_options(chat))))

    def answer(self, requests: list[ModelRequest], keep: Keep) -> None:
        if self.source.is_reward_model and not isinstance(requests[0], Rate):
            raise UserError(f"{self.source.adapter or self.source.base} is a classifier, so it cannot generate.")
        writes: dict[Write, dict[int, np.ndarray]] = defaultdict(dict)  # by all that one batch must have in common
        choices: dict[int, list[TokenSequence]] = {}
        decisions: dict[int, list[TokenSequence]] = {}
        faults = {}
        for index, request in enumerate(requests):
            try:
                if isinstance(request, Write):
                    manner = replace(request, chat=None, seed=0, start="")  # type: ignore[arg-type]
                    writes[manner][index] = self._opening(request.chat, request.start, request.max_tokens)
                elif isinstance(request, Decide):
                    decisions[index] = self._decision_replies(request.chat)
                else:
                    choices[index] = self._options(request) if isinstance(request, Choose) else self._rated(request)
            except UnusableRow as reason:
                faults[index] = Answer(fault=str(reason))
        keep(faults)
        episodes = self._episodes(requests)
        for manner, prompts in writes.items():
            order = sorted(prompts, key=lambda index: len(prompts[index]))
            size = self.WRITTEN_AT_ONCE[distributed.device().type]
            for batch in chunks(order, size):
                turns = [_turn(requests[i], prompts[i], episodes[i]) for i in batch]  # type: ignore[arg-type]
                keep(dict(zip(batch, self._write(turns, manner), strict=True)))

        def keep_scores(groups: dict[int, list[TokenSequence]], passes: Iterator[dict[int, np.ndarray]]) -> None:
            indices = list(groups)
            for scores in passes:
                by_request = {indices[group]: sums for group, sums in scores.items()}
                keep({index: _scored(requests[index], groups[index], sums) for index, sums in by_request.items()})

        if choices:
            keep_scores(choices, self._score(list(choices.values())))
        if decisions:
            keep_scores(decisions, self._decide(list(decisions.values()), [episodes[i] for i in decisions]))

    def _episodes(self, requests: list[ModelRequest]) -> list[int]:
        """The sampler's episode for each request."""
        return list(range(len(requests)))

    def _decide(self, groups: list[list[TokenSequence]], episodes: list[int]) -> Iterator[dict[int, np.ndarray]]:
        """As `_score`. A decision's two sequences differ only in their last token, so its logits would do as well."""
        return self._score(groups)

    def _score(self, groups: list[list[TokenSequence]]) -> Iterator[dict[int, np.ndarray]]:
        """For each forward pass, yields its sequences' summed log-probabilities or rewards, by their group's index."""
        from frictive.tree.batch import collate, pack

        model, scorer = self._loaded
        device = distributed.device()
        # Prompts that share a long start need room beside it, or each would read it again in a pass of its own.
        longest = max(len(sequence.tokens) for group in groups for sequence in group)
        max_tokens = max(MAX_TOKENS[device.type], longest + MAX_TOKENS[device.type] // 2)
        for members in filter(None, pack(groups, scorer.layout, 1, max_tokens)):
            sequences = [sequence for index in members for sequence in groups[index]]
            with torch.no_grad():
                values = scorer(model, collate(sequences, scorer.layout, device)).logprobs.double().cpu().numpy()
            self._check_finite(values)
            sums = np.add.reduceat(values, np.cumsum([0, *(sequence.scored_count for sequence in sequences[:-1])]))
            yield dict(
                zip(members, np.split(sums, np.cumsum([len(groups[i]) for i in members[:-1]], dtype=int)), strict=True)
            )

    def _check_finite(self, scores: np.ndarray) -> None:
        if not np.isfinite(scores).all():
            raise UserError(f"The scores of {self.source.base} are not finite. Try --precision fp32.")

    def _with_options(self, chat: Chat) -> Chat:
        return Chat(chat.messages, self._options_for_template | chat.options)

    def _opening(self, chat: Chat, start: str, room: int) -> np.ndarray:
        tokens = self.encoder.opening(self._with_options(chat), start, room)
        if len(tokens) + room > self.max_length:
            raise UnusableRow(TOO_LONG)
        return tokens

    def _options(self, request: Choose) -> list[TokenSequence]:
        wholes = [self._opening(request.chat, request.start + option, 0) for option in request.options]
        start = min(min(common_prefix(wholes[0], tokens), len(tokens) - 1) for tokens in wholes)
        return [TokenSequence(tokens, np.arange(len(tokens)) >= start) for tokens in wholes]

    def _decision_replies(self, chat: Chat) -> list[TokenSequence]:
        """The Speak and Wait replies as in training, up to the first token that differs. Only that token is scored."""
        replies = {"speak": said(speaking(STATE[0])), "wait": said(WAIT)}
        speak, wait = (sequence.tokens for sequence in self.encoder.chat(self._with_options(chat), replies).values())
        fork = common_prefix(speak, wait)
        if fork >= self.max_length:
            raise UnusableRow(TOO_LONG)
        return [TokenSequence(tokens[: fork + 1], np.arange(fork + 1) == fork) for tokens in (speak, wait)]

    def _rated(self, request: Rate) -> list[TokenSequence]:
        sequence = reward_model_input(self.encoder, request.chat, request.reply)
        if len(sequence.tokens) > self.max_length:
            raise UnusableRow(TOO_LONG)
        return [sequence]

    def _write(self, turns: list[sampling.Request], manner: Write) -> list[Answer]:
        from frictive.rollout.ends import end_tokens

        model, _ = self._loaded
        tokenizer = self.encoder.tokenizer

        def has_stopped(tokens: list[int]) -> bool:
            near = manner.stop and re.search(manner.stop, tokenizer.decode(tokens[-len(manner.stop) - 1 :]))
            return bool(near and re.search(manner.stop, tokenizer.decode(tokens).lstrip()))

        ends = end_tokens(model, tokenizer)
        least = self._least_before_stop if manner.stop else 0
        drawing = sampling.Sampling(manner.temperature, ends, min_new_tokens=least, stop=has_stopped)
        answers = []
        for turn, completion in zip(turns, self._complete(turns, drawing), strict=True):
            text = reasoning.opening(tokenizer, turn.prompt.tolist()) + reasoning.decoded(tokenizer, completion.tokens)
            answers.append(written(text, manner.stop, ended=completion.tokens[-1] in ends))
        return answers

    @cached_property
    def _least_before_stop(self) -> int:
        """A friction agent that decides has learnt the form, and its remark may be as short as "Why?"."""
        return 1 if self.source.profile().decides else AT_LEAST

    def _complete(self, turns: list[sampling.Request], drawing: sampling.Sampling) -> list[sampling.Completion]:
        from frictive.rollout.builtin.choice import builtin_sampler, complete

        return complete(builtin_sampler(*self._loaded, drawing), turns)


def _turn(request: Write, prompt: np.ndarray, episode: int) -> sampling.Request:
    """What is drawn depends on the prompt and the request's seed alone."""
    seed = xxhash.xxh3_64_intdigest(prompt.tobytes(), request.seed % 2**64)
    return sampling.Request(sampling.Key(episode), prompt, seed, 0, request.max_tokens)


def _scored(request: ModelRequest, sequences: list[TokenSequence], logprobs: np.ndarray) -> Answer:
    """If one option is a prefix of another, as 1 is of 10, the longer one's probability is subtracted from it."""
    if not isinstance(request, Choose | Decide):
        return Answer(scores=(logprobs.item(),))
    weights = np.exp(logprobs - logprobs.max())
    spellings = [sequence.tokens.tobytes() for sequence in sequences]
    for short in sorted(range(len(weights)), key=lambda index: -len(spellings[index])):
        longer = [other != spellings[short] and other.startswith(spellings[short]) for other in spellings]
        weights[short] = max(0, weights[short] - weights[longer].sum())
    return Answer(request.options[weights.argmax()], tuple((weights / weights.sum()).tolist()))
