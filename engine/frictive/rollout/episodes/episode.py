"""The record of an episode, which both the rewards and the training step read."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from frictive.data.chat.dialects import Message
from frictive.data.chat.tokens import common_prefix
from frictive.data.example import TokenSequence
from frictive.rollout.episodes.replies import Reply
from frictive.rollout.sampling import Completion


@dataclass
class Episode:
    prompt: str | list[Message]  # with what the environment's `reset` added
    shortened: bool = False  # some of the prompt was dropped to fit
    sequences: list[TokenSequence] = field(default_factory=list)  # one, unless the template has rewritten history
    distinct_tokens: int = 0  # in them, counting once what a sequence shares with the one before it
    completions: list[Completion] = field(default_factory=list)  # one for each turn, as are the replies
    replies: list[Reply] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # all that follow the prompt, through the last reply
    unread: list[Message] = field(default_factory=list)  # answers to the last reply, if the episode ended even so
    interruption: str = ""  # why it could not go on, though it had more to do
    tool_calls: int = 0
    tool_errors: list[tuple[str, str]] = field(default_factory=list)  # what went wrong, and what the model was told
    own_rewards: dict[str, Any] = field(default_factory=dict)  # what `get_reward` gave, under the environment's name

    @property
    def tokens(self) -> list[int]:
        """The tokens that the policy sampled, over all turns."""
        return [token for completion in self.completions for token in completion.tokens]

    @property
    def finished(self) -> bool:
        """Whether nothing in it was cut off."""
        return not self.interruption and all(reply.finished for reply in self.replies)

    def distinct_tokens_with(self, prompt: np.ndarray) -> int:
        """What `distinct_tokens` would be if the next turn had this prompt."""
        shared = common_prefix(self.sequences[-1].tokens, prompt) if self.sequences else 0
        return self.distinct_tokens + len(prompt) - shared

    def add_turn(self, prompt: np.ndarray, completion: Completion, reply: Reply) -> None:
        """Records a turn.

        It extends the last sequence if its prompt starts with that, and otherwise begins a new one.
        """
        self.distinct_tokens = self.distinct_tokens_with(prompt) + len(completion.tokens)
        tokens = np.append(prompt, np.array(completion.tokens, np.int32))
        sequence = TokenSequence(tokens, np.arange(len(tokens)) >= len(prompt))
        if self.sequences and common_prefix(self.sequences[-1].tokens, prompt) == len(self.sequences[-1].tokens):
            earlier = self.sequences.pop().scored
            sequence.scored[: len(earlier)] = earlier
        self.sequences.append(replace(sequence, continues=bool(self.sequences)))
        self.completions.append(completion)
        self.replies.append(reply)
        self.messages.append(reply.message)
