"""Tokenises a prompt and its replies, and marks the tokens that are scored."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from frictive.data.chat.dialects import Message, as_object, is_blank, is_scored, with_arguments
from frictive.data.chat.messages import Chat
from frictive.data.chat.stops import Stops
from frictive.data.chat.template import Template
from frictive.data.chat.tokens import CURSOR, Tokens, common_prefix
from frictive.data.chat.turns import Branch, Turns
from frictive.data.example import TokenSequence
from frictive.data.forms import ChatReplies, TextReplies, said
from frictive.errors import UnusableRow

Sequences = dict[str, TokenSequence]


class Encoder:
    """Tokenises a prompt together with each reply. Scoring starts where the tokens differ from the prompt's alone.

    A reply of several turns has several sequences if the chat template rewrites history: `chosen`, `chosen_2`, and so
    on. Where a sequence would pass `max_length`, the oldest dialogue goes, the same for every reply. The system prompt
    and the replies stay whole.
    """

    def __init__(self, tokenizer: Any, max_length: int, vocab_size: int = 2**31, stops: Iterable[int] = ()) -> None:
        """`stops` holds the generation config's stop tokens."""
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.vocab_size = vocab_size
        self.template = Template(tokenizer)
        self.stops = Stops(self.template, tokenizer, stops)
        self.tokens = Tokens(tokenizer, self.stops.frame)
        self.turns = Turns(self.template, self.stops, self.tokens)
        self.pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    @property
    def identity(self) -> tuple:
        """Two encoders with the same identity give the same tokens."""
        template = (self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self.template.today)
        return self.tokens.digest, template, self.stops.ids, self.max_length, self.vocab_size

    def replies(self, row: ChatReplies | TextReplies) -> Sequences:
        if isinstance(row, ChatReplies):
            return self.chat(row.prompt, row.replies)
        asked = self.tokens.plain(row.prompt)
        rendered = {name: self._ended(row.prompt + reply) for name, reply in row.replies.items()}
        first_scored = max(1, min(common_prefix(asked, tokens) for tokens in rendered.values()))
        sequences = {name: _scored(tokens, [first_scored, len(tokens)]) for name, tokens in rendered.items()}
        if self._excess(sequences) <= 0:
            return sequences
        return self._cut(sequences, int(asked[0] == self.tokenizer.bos_token_id), first_scored)

    def rated(self, row: ChatReplies | TextReplies) -> Sequences:
        """For a reward model, which reads a finished conversation as the template writes it, and generates nothing."""

        def finished(prompt: Chat) -> Sequences:
            texts = {name: self.template.render(_joined(prompt, reply)) for name, reply in replies.items()}
            rendered = {name: self.tokens.rendered(text) for name, text in texts.items()}
            return {
                name: TokenSequence(ids, np.zeros(len(ids), bool), templated=True) for name, ids in rendered.items()
            }

        if isinstance(row, ChatReplies):
            prompt, replies = self._prepared_replies(row.prompt, row.replies)
            sequences = self._fitted(prompt, finished)
        else:
            sequences = self.replies(row)
        return {name: sequence.rated(self.pad) for name, sequence in sequences.items()}

    def document(self, text: str) -> TokenSequence:
        """A text in which every token is scored. If it is too long, its end is cut off."""
        return self._all_scored(self._ended(text))

    def chat_document(self, chat: Chat) -> TokenSequence:
        """Like `document`, for a conversation in the chat template. Every speaker's tokens are scored."""
        if is_blank(chat.messages):
            raise UnusableRow("the text is empty")
        chat = self._prepared(chat)
        self.template.check(chat)
        return replace(self._all_scored(self.tokens.rendered(self.template.render(chat))), templated=True)

    def conversation(self, chat: Chat, name: str = "chosen") -> Sequences:
        """Each of the assistant's turns is scored, unless it is marked as context."""
        uncut = self._prepared(replace(chat, messages=through_last_reply(chat.messages)))
        self.template.check(uncut)

        def encode(part: Chat) -> Sequences:
            return self._encoded({name: self.turns.branches(part, self._scored_turns(part, 0))})

        def excess_of_last_turn(part: Chat) -> int:
            last = self.turns.turn(part, len(part.messages) - 1)
            return len(self.tokens.rendered(last.text + last.trailer)) - self.max_length

        # The last turn alone rules out most of a long conversation, or all of it, before every turn is rendered.
        kept = _latest(uncut, lambda part: excess_of_last_turn(part) <= 0)
        if kept is not uncut and (excess := excess_of_last_turn(kept)) > 0:
            self._span(excess, *self._oldest_turn(kept))
        sequences = self._fitted(kept, encode)
        return (
            sequences
            if kept is uncut
            else {key: replace(sequence, shortened=True) for key, sequence in sequences.items()}
        )

    def chat(self, prompt: Chat, replies: Mapping[str, list[Message]], preambles: Mapping[str, str] = {}) -> Sequences:
        """`preambles` gives, for any reply, the text of a preamble that it starts with."""
        prompt, replies = self._prepared_replies(prompt, replies)
        preambles = self.tokens.escape(dict(preambles))

        def encode(part: Chat) -> Sequences:
            shared_prompt = None
            branches = {}
            for name, reply in replies.items():
                answered = _joined(part, reply)
                scored = self._scored_turns(answered, len(part.messages))
                if follows_prompt := scored[0] == len(part.messages):
                    shared_prompt = shared_prompt or self.template.render(part, open_turn=True)
                branches[name] = self.turns.branches(answered, scored, shared_prompt if follows_prompt else None)
            sequences = self._encoded(branches)
            for name, preamble in preambles.items():
                sequences[name] = self._with_preamble(sequences[name], branches[name][0], preamble)
            return sequences

        return self._fitted(prompt, encode)

    def prompt(self, prompt: Chat | str, room: int) -> TokenSequence:
        """A prompt to sample from, shortened so that `room` tokens are left for the completion."""
        if isinstance(prompt, Chat):
            return self._opening(prompt, "", room)
        uncut = self.tokens.plain(prompt)
        start = int(uncut[0] == self.tokenizer.bos_token_id)
        tokens = np.delete(uncut, self._span(len(uncut) + room - self.max_length, start, len(uncut)))
        return TokenSequence(tokens, np.zeros(len(tokens), bool), shortened=len(tokens) < len(uncut))

    def prompt_text(self, prompt: Chat) -> str:
        """The whole prompt as the template writes it, for `tokens.rendered`."""
        prompt = self._prepared(prompt)
        self.template.check(prompt)
        return self.template.render(prompt, open_turn=True)

    def opening(self, prompt: Chat, start: str, room: int) -> np.ndarray:
        """The tokens to generate from: the prompt and the `start` of a reply, with `room` left for the rest."""
        return self._opening(prompt, start, room).tokens

    def _opening(self, prompt: Chat, start: str, room: int) -> TokenSequence:
        prompt = self._prepared(prompt)
        self.template.check(prompt)

        def encode(part: Chat) -> Sequences:
            if start:  # as in training, where a template may put something of its own before a reply
                begun = _joined(part, said(self.tokens.escape(start) + CURSOR))
                text = self.turns.turn(begun, len(part.messages)).text.rpartition(CURSOR)[0]
            else:
                text = self.template.render(part, open_turn=True)
            tokens = self.tokens.rendered(text)
            return {"": TokenSequence(tokens, np.zeros(len(tokens), bool), templated=True)}

        return self._fitted(prompt, encode, room)[""]

    def _prepared(self, chat: Chat) -> Chat:
        messages = [with_arguments(message, as_object) for message in chat.messages]  # JSON text can hide a token
        return self.template.adapted(Chat(self.tokens.escape(messages), self.tokens.escape(chat.options)))

    def _prepared_replies(
        self, prompt: Chat, replies: Mapping[str, list[Message]]
    ) -> tuple[Chat, dict[str, list[Message]]]:
        prompt = self._prepared(prompt)
        prepared = {name: self._prepared(Chat(reply)).messages for name, reply in replies.items()}
        for reply in prepared.values():
            self.template.check(_joined(prompt, reply))
        return prompt, prepared

    def _ended(self, text: str) -> np.ndarray:
        return self.tokens.plain(text.removesuffix(self.tokenizer.eos_token) + self.tokenizer.eos_token)

    def _all_scored(self, tokens: np.ndarray) -> TokenSequence:
        kept = tokens[: self.max_length]
        return TokenSequence(kept, np.arange(len(kept)) > 0, shortened=len(kept) < len(tokens))

    def _scored_turns(self, chat: Chat, start: int) -> list[int]:
        """The indices of the turns to score, from `start` on. An opening greeting needs a generation prompt."""
        indices = [index for index in range(max(start, 1), len(chat.messages)) if is_scored(chat.messages[index])]
        if indices and all(turn["role"] != "user" for turn in chat.messages[: indices[0]]):
            has_prompt = self.template.probe(chat.messages[: indices[0]], open_turn=True)
            indices = indices if has_prompt else indices[1:]
        if not indices:
            raise UnusableRow("a reply has no token to score")
        return indices

    def _encoded(self, replies: dict[str, list[Branch]]) -> Sequences:
        located = {
            name: [self.tokens.located(branch.text, [*chain(*branch.replies)]) for branch in branches]
            for name, branches in replies.items()
        }
        # After one prompt, all replies are scored from the same token, though one of them merges with the prompt's end.
        if len({first.text[: first.replies[0][0]] for first, *_ in replies.values()}) == 1:
            first_edges = [edges for (_, edges), *_ in located.values()]
            start = min(edges[0] for edges in first_edges)
            for edges in first_edges:
                edges[0] = start
        return {
            f"{name}_{index + 1}" if index else name: replace(_scored(*branch), templated=True, continues=index > 0)
            for name, branches in located.items()
            for index, branch in enumerate(branches)
        }

    def _with_preamble(self, sequence: TokenSequence, branch: Branch, preamble: str) -> TokenSequence:
        if (start := branch.text.rfind(preamble, branch.replies[0][0])) < 0:
            raise UnusableRow("the chat template rewrites the start of the reply")
        _, [end] = self.tokens.located(branch.text, [start + len(preamble)])
        return replace(sequence, preamble_length=int(sequence.scored[:end].sum()))

    def _fitted(self, chat: Chat, encode: Callable[[Chat], Sequences], room: int = 0) -> Sequences:
        """Drops the oldest exchanges, and then the start of the user's text, until every sequence fits."""
        sequences = encode(chat)
        if self._excess(sequences) + room <= 0:
            return sequences
        chat = _latest(chat, lambda part: part is not chat and self._excess(encode(part)) + room <= 0)
        return self._cut(encode(chat), *self._oldest_turn(chat), room)

    def _oldest_turn(self, chat: Chat) -> tuple[int, int]:
        """Where the text of the first user's turn starts and ends among the tokens of the prompt that follows it."""
        roles = [message["role"] for message in chat.messages]
        if "user" not in roles:
            return 0, 0
        turn = roles.index("user")
        messages = chat.messages[: [*roles, "assistant"].index("assistant", turn)]

        def with_text(content: str) -> np.ndarray:
            turns = [*messages[:turn], messages[turn] | {"content": content}, *messages[turn + 1 :]]
            return self.tokens.rendered(self.template.render(replace(chat, messages=turns), open_turn=True))

        real, with_a, with_b = (with_text(content) for content in (messages[turn]["content"], "a", "b"))
        return common_prefix(with_a, with_b), len(real) - common_prefix(with_a[::-1], with_b[::-1])

    def _excess(self, sequences: Sequences) -> int:
        return max(len(sequence.tokens) for sequence in sequences.values()) - self.max_length

    def _span(self, excess: int, start: int, end: int) -> slice:
        if excess > 0 and start + excess >= end:
            raise UnusableRow(f"the reply and the system prompt leave no room in --max-length {self.max_length}")
        return slice(start, start + max(excess, 0))

    def _cut(self, sequences: Sequences, start: int, end: int, room: int = 0) -> Sequences:
        """Removes the excess tokens between `start` and `end`. Only tokens that all sequences share may go."""
        first, *others = (sequence.tokens for sequence in sequences.values())
        end = min([end, *(common_prefix(first, tokens) + 1 for tokens in others)])
        span = self._span(self._excess(sequences) + room, start, end)
        return {
            name: replace(
                sequence,
                tokens=np.delete(sequence.tokens, span),
                scored=np.delete(sequence.scored, span),
                shortened=True,
            )
            for name, sequence in sequences.items()
        }


def _scored(tokens: np.ndarray, edges: list[int]) -> TokenSequence:
    """`edges` holds the start and the end of each reply in turn."""
    scored = np.zeros(len(tokens), bool)
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        scored[max(start, 1) : end] = True
    if not scored.any():
        raise UnusableRow("a reply has no token to score")
    return TokenSequence(tokens, scored)


def _joined(prompt: Chat, reply: list[Message]) -> Chat:
    return replace(prompt, messages=prompt.messages + reply)


def through_last_reply(messages: list[Message]) -> list[Message]:
    spoken = [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and not is_blank([turn])]
    if not spoken:
        raise UnusableRow("the assistant says nothing")
    if not (scored := [index for index in spoken if is_scored(messages[index])]):
        raise UnusableRow("every reply is marked as context")
    if scored == [0]:
        raise UnusableRow("the prompt is empty")
    return messages[: scored[-1] + 1]


def _latest(chat: Chat, fits: Callable[[Chat], bool]) -> Chat:
    """The system prompt with as many of the latest exchanges as fit, and at least the last."""
    starts = [i for i, message in enumerate(chat.messages) if message["role"] == "user"]
    system = [message for message in chat.messages[:1] if message["role"] in ("system", "developer")]
    if not starts or fits(chat):
        return chat

    def since(start: int) -> Chat:
        return replace(chat, messages=system + chat.messages[start:])

    return since(starts[bisect_left(starts[:-1], True, key=lambda start: fits(since(start)))])
