"""Tokens for the replies of a friction agent, which start with its decision to speak or to stay silent."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from frictive.data.chat.dialects import Message, is_scored
from frictive.data.chat.messages import Chat
from frictive.data.chat.tokens import common_prefix
from frictive.data.decision import WAIT, speaking
from frictive.data.encoder import Encoder, Sequences, through_last_reply
from frictive.data.example import Example, TokenSequence
from frictive.data.forms import ChatReplies, TextReplies, said
from frictive.errors import UnusableRow, UserError

SPEAKS = "decision_speak"
WAITS = "decision_wait"
DECISIONS = (SPEAKS, WAITS)


class DecidingEncoder(Encoder):
    """For one row. It starts each reply with the decision to speak, unscored, and keeps the row's dialogue.

    Its `decisions` are two more sequences. The decision that the row takes is scored whole. The other ends with
    the first token in which the two differ, so on the tree it costs nothing. The tokens up to there are the preamble
    of both.
    """

    def __init__(self, encoder: Encoder) -> None:
        vars(self).update(vars(encoder))
        self.decisions: Sequences = {}
        self.dialogue = Chat([])

    def replies(self, row: ChatReplies | TextReplies) -> Sequences:
        """An agent always reads its dialogue as the user's message, so plain text goes through the template too."""
        if isinstance(row, ChatReplies):
            return self.chat(row.prompt, row.replies)
        dialogue = Chat([{"role": "user", "content": row.prompt}])
        return self.chat(dialogue, {name: said(reply) for name, reply in row.replies.items()})

    def conversation(self, chat: Chat, name: str = "chosen") -> Sequences:
        """The decision starts the first reply to a user."""
        messages = through_last_reply(chat.messages)
        asked = next((index for index, message in enumerate(messages) if message["role"] == "user"), len(messages))
        start = next((index for index in range(asked, len(messages)) if is_scored(messages[index])), None)
        if start is None:
            raise UnusableRow("the prompt is empty")
        return self.chat(replace(chat, messages=messages[:start]), {name: messages[start:]})

    def chat_document(self, chat: Chat) -> TokenSequence:
        raise UserError("With silent rows, only an agent's own turns can be scored. Pass --assistant-only-loss.")

    def chat(self, prompt: Chat, replies: Mapping[str, list[Message]], preambles: Mapping[str, str] = {}) -> Sequences:
        """With no replies, the row is silent."""
        decisions = {SPEAKS: said(speaking("A")), WAITS: said(WAIT)}  # a template might strip a bare new line
        spoken = {name: _with_decision(reply) for name, reply in replies.items()}
        sequences = super().chat(prompt, spoken | decisions, {**preambles, SPEAKS: speaking("")})
        speaks = sequences.pop(SPEAKS)
        speaks = _first_scored(speaks, speaks.preamble_length)
        waits = sequences.pop(WAITS)
        through_fork = int(waits.scored[: common_prefix(speaks.tokens, waits.tokens) + 1].sum())
        if not self.decisions:  # a method may encode more than one prompt for a row
            self.dialogue = prompt
            self.decisions = {
                name: replace(
                    _first_scored(sequence, sequence.scored_count if is_taken else through_fork),
                    preamble_length=through_fork,
                    is_decision=True,
                )
                for name, sequence, is_taken in ((SPEAKS, speaks, bool(replies)), (WAITS, waits, not replies))
            }
        if not all(_follows(speaks, sequences[name]) for name in replies):
            raise UnusableRow("something, such as reasoning, would come before the decision to speak")
        return sequences | {name: _as_context(speaks, sequences[name]) for name in replies}

    def with_decisions(self, sequences: Sequences) -> Sequences:
        """A method's sequences and the row's decisions. One that scores its prompt, as ORPO does, leaves them out."""
        speaks = self.decisions.get(SPEAKS)
        return {
            name: _as_context(speaks, sequence) if speaks and _follows(speaks, sequence) else sequence
            for name, sequence in sequences.items()
        } | self.decisions


def trained_sequences(example: Example) -> Sequences:
    """Without the decision that the row does not take, which only the accuracy reads."""
    not_taken = SPEAKS if example.is_silent else WAITS
    return {name: sequence for name, sequence in example.sequences.items() if name != not_taken}


def _with_decision(reply: list[Message]) -> list[Message]:
    first = next((index for index, message in enumerate(reply) if is_scored(message)), None)
    return [
        message | {"content": speaking(message["content"].lstrip())} if index == first else message
        for index, message in enumerate(reply)
    ]


def _first_scored(sequence: TokenSequence, count: int) -> TokenSequence:
    """The sequence as far as that many scored tokens."""
    end = np.flatnonzero(sequence.scored)[count - 1] + 1
    return replace(sequence, tokens=sequence.tokens[:end], scored=sequence.scored[:end])


def _as_context(decision: TokenSequence, reply: TokenSequence) -> TokenSequence:
    """The reply, in which the decision's tokens are not scored."""
    in_decision = np.pad(decision.scored, (0, len(reply.tokens) - len(decision.tokens)))
    in_preamble = reply.scored & (reply.scored.cumsum() <= reply.preamble_length)
    return replace(reply, scored=reply.scored & ~in_decision, preamble_length=int((in_preamble & ~in_decision).sum()))


def _follows(decision: TokenSequence, reply: TokenSequence) -> bool:
    return common_prefix(decision.tokens, reply.tokens) == len(decision.tokens)
