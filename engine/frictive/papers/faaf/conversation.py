"""A conversation that grows, and the part of it that fits a friction agent's context."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

from frictive.config import DEFAULT_MAX_LENGTH
from frictive.data.chat.messages import Chat
from frictive.errors import UnusableRow, UserError
from frictive.inference.requests import Backend, asking
from frictive.models.agent_profile import AgentProfile
from frictive.papers.faaf.tasks import agent_brief

MAX_NEW_TOKENS = 128
FRAME_TOKENS = 40  # for the decision, the tags and an empty block of reasoning


def system_prompt(profile: AgentProfile, task: str = "") -> str:
    """The system prompt that the model was trained with for this task, or else the one that `build faaf` writes."""
    brief = agent_brief(task)
    return (
        brief if not profile.system_prompts or (task and brief in profile.system_prompts) else profile.system_prompts[0]
    )


@dataclass(frozen=True)
class ContextWindow:
    """How a model's context is split between the prompt and the reply."""

    length: Callable[[Chat], int]
    max_prompt_tokens: int
    max_new_tokens: int  # for the frictive state, and again for the intervention

    @classmethod
    def of(cls, backend: Backend, max_length: int | None, max_new_tokens: int | None) -> "ContextWindow":
        max_length = min(max_length or DEFAULT_MAX_LENGTH, backend.max_length)
        max_new_tokens = max_new_tokens or max(1, min(MAX_NEW_TOKENS, max_length // 8))
        return cls(backend.length, max_length - 2 * max_new_tokens - FRAME_TOKENS, max_new_tokens)


@dataclass
class Conversation:
    """When the context is full, the older half of the turns goes at once.

    Dropping a turn changes the position of every later one, so the model must read those again. In large steps, that
    at most doubles the tokens that it reads.
    """

    context: ContextWindow
    system: str
    heading: str = ""
    lines: list[str] = field(default_factory=list)
    dropped: int = 0  # turns that are no longer in the prompt, or not whole

    def __post_init__(self) -> None:
        try:
            self._fixed = self._length([])
        except UnusableRow as reason:
            raise UserError(f"This model cannot be given a dialogue: {reason}.") from None
        if self._fixed >= self.context.max_prompt_tokens:
            raise UserError(
                "The system prompt, the heading and the reply leave no room for a dialogue. "
                "Raise --max-length, or lower --max-new-tokens."
            )

    @property
    def chat(self) -> Chat:
        return self._chat(self.lines)

    def add(self, line: str) -> None:
        """`line` is a turn as a `Transcript` has it."""
        if self._length([*self.lines, line]) <= self.context.max_prompt_tokens:
            self.lines.append(line)
            return
        half = (self._fixed + self.context.max_prompt_tokens) // 2
        lines = [*self.lines, line]
        count = bisect_left(range(len(self.lines)), True, key=lambda start: self._length(lines[start:]) <= half)
        self.dropped += count
        self.lines = lines[count:]
        if self._length(self.lines) > self.context.max_prompt_tokens:
            self.dropped += 1
            self.lines = [self._end_of(line)]

    def halve(self) -> bool:
        """Drops the older half of the turns now. False if only one is left."""
        count = len(self.lines) // 2
        self.dropped += count
        del self.lines[:count]
        return count > 0

    def _end_of(self, line: str) -> str:
        """The speaker, and as much of the end of the turn as fits."""
        speaker, _, said = line.partition(": ")

        def fits(start: int) -> bool:
            return self._length([f"{speaker}: {said[start:]}"]) <= self.context.max_prompt_tokens

        return f"{speaker}: {said[bisect_left(range(len(said)), True, key=fits) :].lstrip()}"

    def _length(self, lines: list[str]) -> int:
        return self.context.length(self._chat(lines))

    def _chat(self, lines: list[str]) -> Chat:
        return asking("\n".join(filter(None, [self.heading, *lines])) or " ", self.system)
