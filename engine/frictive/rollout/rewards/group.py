"""A prompt and its episodes, in the forms that rewards read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from frictive.data.example import Example
from frictive.rollout.episodes.episode import Episode


@dataclass(frozen=True)
class Group:
    """Each property has a value for each episode."""

    example: Example
    episodes: list[Episode]
    environments: Sequence[Any] = ()  # if there are any, and only on the rank that played them

    @property
    def completions(self) -> list[Any]:
        """The completions as TRL gives them to a reward function: text if the prompt is plain text, else messages."""
        return [
            episode.replies[-1].text if isinstance(episode.prompt, str) else episode.messages
            for episode in self.episodes
        ]

    @property
    def finished(self) -> list[bool]:
        return [episode.finished for episode in self.episodes]

    @property
    def whole_texts(self) -> list[str]:
        """The last turn, with the `<think>` that the template opened, if it did."""
        return [episode.replies[-1].whole_text for episode in self.episodes]

    @property
    def first_replies(self) -> list[str]:
        """The text of the first turn that calls no tool, which is what the user reads in answer to the prompt."""
        return [
            next((reply.whole_text for reply in episode.replies if not (reply.tool_calls or reply.fault)), "")
            for episode in self.episodes
        ]

    @property
    def own_rewards(self) -> list[dict[str, Any]]:
        return [episode.own_rewards for episode in self.episodes]
