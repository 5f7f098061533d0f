"""A prompt and its replies as token sequences."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from frictive.data.example import Sequence
from frictive.data.forms import ChatReplies, TextReplies, said
from frictive.data.messages import Chat, Message, is_blank
from frictive.data.template import Template
from frictive.data.tokens import Tokens, common_prefix
from frictive.errors import UnusableRow

CUT = "\ufdd1"  # a noncharacter, which no template strips


class Encoder:
    """Tokenises a prompt together with each reply, and scores from where the tokens part from the prompt's own.

    Where a sequence would pass `max_length`, the oldest dialogue goes, the same for every reply. The system prompt
    and the replies stay whole.
    """

    def __init__(self, tokenizer: Any, max_length: int, vocabulary: int = 2**31) -> None:
        self.tokenizer, self.max_length, self.vocabulary = tokenizer, max_length, vocabulary
        self.template = Template(tokenizer)
        self.tokens = Tokens(tokenizer, self.template.frame)
        self.pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def replies(self, row: ChatReplies | TextReplies) -> dict[str, Sequence]:
        if isinstance(row, ChatReplies):
            return self.chat(row.prompt, row.replies)
        asked = self.tokens.plain(row.prompt)
        sequences = _scored_after(asked, {name: self._ended(row.prompt + one) for name, one in row.replies.items()})
        if self._excess(sequences) <= 0:
            return sequences
        start = int(asked[0] == self.tokenizer.bos_token_id)
        return self._cut(sequences, start, int(next(iter(sequences.values())).scored.argmax()))

    def document(self, text: str) -> Sequence:
        """All of it is scored, and its end goes if it is too long."""
        tokens = self._ended(text)
        kept = tokens[: self.max_length]
        return Sequence(kept, np.arange(len(kept)) > 0, shortened=len(kept) < len(tokens))

    def conversation(self, chat: Chat) -> Sequence:
        """Each of the assistant's turns is scored."""
        ends = [i + 1 for i, turn in enumerate(chat.messages) if turn["role"] == "assistant" and not is_blank([turn])]
        if not ends:
            raise UnusableRow("the assistant says nothing")
        whole = self._escaped(replace(chat, messages=chat.messages[: ends[-1]]))
        kept = _latest(whole, lambda part: len(self.tokens.rendered(self.template.render(part))) <= self.max_length)
        text, spans = self.template.assistant_spans(kept)
        tokens = self.tokens.rendered(text)
        sequence = Sequence(tokens, np.zeros(len(tokens), bool), shortened=len(kept.messages) < len(whole.messages))
        for span in spans:
            start, end = (common_prefix(self.tokens.rendered(text[:place]), tokens) for place in span)
            sequence.scored[max(start, 1) : end] = True
        if not sequence.scored_count:
            raise UnusableRow("a reply has no token to score")
        if len(tokens) <= self.max_length:
            return sequence
        first = next(i for i, turn in enumerate(kept.messages) if turn["role"] == "assistant")
        return self._cut({"": sequence}, *self._oldest_turn(replace(kept, messages=kept.messages[:first])))[""]

    def chat(
        self, prompt: Chat, replies: Mapping[str, list[Message]], leads: Mapping[str, str] = {}
    ) -> dict[str, Sequence]:
        """`leads` gives, for any reply, the text of a preamble that it starts with."""
        prompt = self._escaped(prompt)
        replies = self.tokens.escape(dict(replies))
        leads = self.tokens.escape(dict(leads))
        sequences = self._whole(prompt, replies, leads)
        if self._excess(sequences) <= 0:
            return sequences
        prompt = self._fewer_turns(prompt, max(replies.items(), key=lambda item: len(sequences[item[0]].tokens))[1])
        return self._cut(self._whole(prompt, replies, leads), *self._oldest_turn(prompt))

    def prompt(self, prompt: Chat | str, room: int) -> Sequence:
        """To sample from, with `room` left for a completion."""
        if isinstance(prompt, str):
            whole = self.tokens.plain(prompt)
            start = int(whole[0] == self.tokenizer.bos_token_id)
            tokens = np.delete(whole, self._span(len(whole) + room - self.max_length, start, len(whole)))
        else:
            whole = self.tokens.rendered(self.template.render(self._escaped(prompt), open_turn=True))
            tokens = whole if len(whole) + room <= self.max_length else self.opening(prompt, "", room)
        return Sequence(tokens, np.zeros(len(tokens), bool), shortened=len(tokens) < len(whole))

    def opening(self, prompt: Chat, start: str, room: int) -> np.ndarray:
        """The tokens to generate from: the prompt and the `start` of a reply, with `room` left for the rest."""
        prompt = self._escaped(prompt)
        start = self.tokens.escape(start)

        def tokens_of(chat: Chat) -> np.ndarray:
            if not start:
                return self.tokens.rendered(self.template.render(chat, open_turn=True))
            # As in training, where a template may put something of its own before a reply.
            return self.tokens.rendered(self.template.render(chat, said(start + CUT)).rpartition(CUT)[0])

        prompt = _latest(prompt, lambda chat: len(tokens_of(chat)) + room <= self.max_length)
        tokens = tokens_of(prompt)
        if (excess := len(tokens) + room - self.max_length) <= 0:
            return tokens
        return np.delete(tokens, self._span(excess, *self._oldest_turn(prompt)))

    def _escaped(self, chat: Chat) -> Chat:
        return Chat(self.tokens.escape(chat.messages), self.tokens.escape(chat.options))

    def _ended(self, text: str) -> np.ndarray:
        return self.tokens.plain(text.removesuffix(self.tokenizer.eos_token) + self.tokenizer.eos_token)

    def _whole(
        self, prompt: Chat, replies: Mapping[str, list[Message]], leads: Mapping[str, str]
    ) -> dict[str, Sequence]:
        asked = self.tokens.rendered(self.template.render(prompt, open_turn=True))
        texts = {name: self.template.render(prompt, reply) for name, reply in replies.items()}
        sequences = _scored_after(asked, {name: self.tokens.rendered(text) for name, text in texts.items()})
        for name, lead in leads.items():
            before, found, _ = texts[name].rpartition(lead)
            if not found:
                raise UnusableRow("the chat template rewrites the start of the reply")
            end = common_prefix(self.tokens.rendered(before + lead), sequences[name].tokens)
            sequences[name] = replace(sequences[name], lead=int(sequences[name].scored[:end].sum()))
        return sequences

    def _fewer_turns(self, prompt: Chat, reply: list[Message]) -> Chat:
        return _latest(
            prompt, lambda chat: len(self.tokens.rendered(self.template.render(chat, reply))) <= self.max_length
        )

    def _oldest_turn(self, prompt: Chat) -> tuple[int, int]:
        """Where the text of the first user's turn starts and ends among the prompt's tokens."""
        turn = next((i for i, message in enumerate(prompt.messages) if message["role"] == "user"), None)
        if turn is None:
            return 0, 0

        def with_text(content: str) -> np.ndarray:
            turns = [
                *prompt.messages[:turn],
                prompt.messages[turn] | {"content": content},
                *prompt.messages[turn + 1 :],
            ]
            return self.tokens.rendered(self.template.render(replace(prompt, messages=turns), open_turn=True))

        real, one, other = (with_text(content) for content in (prompt.messages[turn]["content"], "a", "b"))
        return common_prefix(one, other), len(real) - common_prefix(one[::-1], other[::-1])

    def _excess(self, sequences: dict[str, Sequence]) -> int:
        return max(len(sequence.tokens) for sequence in sequences.values()) - self.max_length

    def _span(self, excess: int, start: int, end: int) -> slice:
        if excess > 0 and start + excess >= end:
            raise UnusableRow(f"the reply and the system prompt leave no room in --max-length {self.max_length}")
        return slice(start, start + max(excess, 0))

    def _cut(self, sequences: dict[str, Sequence], start: int, end: int) -> dict[str, Sequence]:
        """Drops from `start` on what is too much, and never as far as `end`."""
        span = self._span(self._excess(sequences), start, end)
        return {
            name: replace(one, tokens=np.delete(one.tokens, span), scored=np.delete(one.scored, span), shortened=True)
            for name, one in sequences.items()
        }


def _scored_after(prompt: np.ndarray, wholes: dict[str, np.ndarray]) -> dict[str, Sequence]:
    start = max(1, min(common_prefix(prompt, tokens) for tokens in wholes.values()))
    if any(len(tokens) <= start for tokens in wholes.values()):
        raise UnusableRow("a reply has no token to score")
    return {name: Sequence(tokens, np.arange(len(tokens)) >= start) for name, tokens in wholes.items()}


def _latest(chat: Chat, fits: Callable[[Chat], bool]) -> Chat:
    """The system prompt with as many of the latest exchanges as fit, and at least the last."""
    starts = [i for i, message in enumerate(chat.messages) if message["role"] == "user"]
    system = [message for message in chat.messages[:1] if message["role"] in ("system", "developer")]
    if not starts or fits(chat):
        return chat

    def since(start: int) -> Chat:
        return replace(chat, messages=system + chat.messages[start:])

    return since(starts[bisect_left(starts[:-1], True, key=lambda start: fits(since(start)))])
