"""`frictive.FrictionAgent`"""

import os
from dataclasses import dataclass, replace

from frictive import process
from frictive.data.reading.transcripts import Transcript
from frictive.errors import UnusableRow, UserError
from frictive.inference.access import Access
from frictive.inference.requests import TOO_LONG, Write
from frictive.options import Checked, PositiveInt, Probability, with_home
from frictive.papers.faaf.conversation import ContextWindow, Conversation, system_prompt
from frictive.papers.faaf.groups.room import AGENT
from frictive.papers.faaf.intervene import Decision, Responder


@dataclass(frozen=True)
class _Bounds(Checked):
    threshold: Probability
    max_length: PositiveInt | None = None
    max_new_tokens: PositiveInt | None = None


class FrictionAgent:
    """Follows a conversation turn by turn, and speaks when it is confident enough that it should.

    Args:
        model: A folder or a Hub id, which may be an adapter. With an `endpoint`, the model's name on that server.
        threshold: It speaks when its probability of speaking is at least this. It can be changed at any time.
        heading: What the group sees throughout, such as "Cards: A, K, 4, 7".
        system: The system prompt. By default, the one that the model was trained with.
        endpoint: An OpenAI-compatible server. Its key is read from FRICTIVE_MODEL_API_KEY.
        max_length: Tokens in the prompt and the reply. By default 2048, or the model's limit if that is lower.
        max_new_tokens: For the frictive state, and again for the intervention. By default 128, or an eighth of
            `max_length` if that is lower.

    Attributes:
        transcript: Its `lines` are all the turns so far, the agent's own among them.
    """

    def __init__(
        self,
        model: str | os.PathLike,
        threshold: float = 0.5,
        *,
        heading: str = "",
        system: str | None = None,
        endpoint: str | None = None,
        max_length: int | None = None,
        max_new_tokens: int | None = None,
    ) -> None:
        self.threshold = _Bounds(threshold, max_length, max_new_tokens).threshold
        self._system = None if system is None else _checked_text("system", system)
        with process.borrowed():
            self._responder = open_responder(with_home(os.fspath(model)), endpoint, max_length, is_live=True)
            self._context = ContextWindow.of(self._responder.backend, max_length, max_new_tokens)
            self.reset(heading)
            self._responder.backend.load()

    @property
    def decides(self) -> bool:
        """Whether the model is known to have learnt to stay silent. Any other always speaks."""
        return self._responder.profile.decides

    @property
    def dropped_turns(self) -> int:
        """How many old turns have had to leave the model's context."""
        return self._conversation.dropped

    def reset(self, heading: str = "", task: str = "") -> None:
        """Starts another conversation. `task`, "wason" or "weights", picks among the system prompts of training."""
        if task not in ("", "wason", "weights"):
            raise UserError(f"task is 'wason' or 'weights', not {task!r:.60}.")
        system = system_prompt(self._responder.profile, task) if self._system is None else self._system
        self._conversation = Conversation(self._context, system, " ".join(_checked_text("heading", heading).split()))
        self.transcript = Transcript("live", task, self._conversation.heading)

    def observe(self, speaker: str, text: str) -> Decision:
        """Takes one new turn. If the agent speaks, its intervention becomes the next turn. An empty turn is ignored."""
        _Bounds(self.threshold)
        if not self._add(speaker, text):
            return Decision(0.0)
        decision = self._decide()
        if not decision.intervention:
            return decision
        said = decision.intervention.removeprefix(f"{AGENT}:").strip()
        self._add(AGENT, said)
        return replace(decision, intervention=said)

    def _add(self, speaker: str, text: str) -> bool:
        # A name such as "Ann: Yes. Bob" would put words in Ann's mouth.
        name = (" ".join(_checked_text("speaker", speaker).split()) + " ").replace(": ", " ").strip(": ")
        if not name:
            raise UserError("A turn needs the name of its speaker.")
        if not _checked_text("text", text).strip():
            return False
        self.transcript.add(name, text)
        try:
            self._conversation.add(self.transcript.lines[-1])
        except UnusableRow as reason:
            self.transcript.lines.pop()
            raise UserError(f"This turn cannot be read: {reason}.") from None
        return True

    def _decide(self) -> Decision:
        """A server's context may be shorter than we took it to be."""
        max_tokens = self._responder.reply_tokens(self._context.max_new_tokens)
        while True:
            [decision] = self._responder.decisions([Write(self._conversation.chat, max_tokens)], self.threshold)
            if decision.fault != TOO_LONG or not self._conversation.halve():
                return decision


def open_responder(model: str, endpoint: str | None, max_length: int | None, *, is_live: bool = False) -> Responder:
    """A local model that `is_live` keeps its cache. Any other takes many dialogues at once."""
    from frictive.inference.live import Live
    from frictive.inference.local import Local

    if not endpoint:
        return Responder.local(
            (Live if is_live else Local)(model, max_length=max_length, shortens=True, may_think=True)
        )
    agent = Access().agent(model, endpoint)
    return Responder.of(agent).with_named_profile(agent.name)


def _checked_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise UserError(f"{name} must be text, not {type(value).__name__}.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} is not valid Unicode text.") from None
    return value
