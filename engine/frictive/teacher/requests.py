"""What a model can be asked, and what comes back."""

import json
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

from frictive.data.messages import Chat

CUT_OFF, EMPTY, REFUSED, TOO_LONG, NO_OPTION = "cut off", "empty", "refused", "prompt too long", "named no option"


@dataclass(frozen=True)
class Write:
    chat: Chat
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    # A local model's answer is what it writes between these, which keeps a small one to the task.
    start: str = ""
    stop: str = ""


@dataclass(frozen=True)
class Choose:
    chat: Chat
    options: tuple[str, ...]
    start: str = ""


@dataclass(frozen=True)
class Rate:
    """For a reward model. The answer's one share is the reward."""

    chat: Chat
    reply: str


@dataclass(frozen=True)
class Answer:
    text: str = ""  # for a choice, the likeliest option
    shares: tuple[float, ...] = ()  # the options' probabilities; all on one option from an endpoint
    fault: str = ""  # why it cannot be used


Request = Write | Choose | Rate
Keep = Callable[[dict[int, Answer]], None]


class Backend(Protocol):
    @property
    def identity(self) -> str:
        """All that decides its answers, beside the request."""

    def load(self) -> None:
        """Takes its memory now, and not at the first request."""

    def answer(self, requests: list[Request], keep: Keep) -> None:
        """Hands the answers to `keep`, by index, as soon as it has each. It may do so from any thread."""


def asking(question: str, system: str = "") -> Chat:
    return Chat([{"role": role, "content": text} for role, text in (("system", system), ("user", question)) if text])


def quoted(text: str) -> str:
    """Marks every line, so that nothing in a user's or a model's text can pass for a part of our prompt."""
    return textwrap.indent(text.strip(), "> ", lambda _: True)


def transcript(chat: Chat, speakers: Mapping[str, str] = {}) -> str:
    """Turns as text. `speakers` renames roles."""
    lines = []
    for turn in chat.messages:
        calls = [json.dumps(call, ensure_ascii=False, default=str) for call in turn.get("tool_calls") or ()]
        said = "\n".join([turn["content"], *calls])
        lines.append(f"{speakers.get(turn['role'], turn['role'].capitalize())}:\n{quoted(said)}")
    return "\n".join(lines)


def remark(question: str, max_tokens: int, temperature: float = 0.0, seed: int = 0, system: str = "") -> Write:
    """Asks for something to say aloud."""
    chat = asking(f"{question} Reply with your words alone.", system)
    return Write(chat, max_tokens, temperature, seed, start='I say: "', stop='"')


def yes_or_no(question: str) -> Choose:
    return Choose(asking(f"{question} Answer Yes or No."), ("Yes", "No"))


def rating(question: str, top: int) -> Choose:
    chat = asking(f"{question} Answer with one number from 1 (worst) to {top} (best).")
    return Choose(chat, tuple(map(str, range(1, top + 1))), start="Score: ")


def mean_rating(answer: Answer) -> float:
    return round(sum(score * share for score, share in enumerate(answer.shares, 1)), 2)


def written(text: str, stop: str = "", *, ended: bool) -> Answer:
    """The answer in a reply, which `ended` by itself or ran out of tokens."""
    text, stopped, _ = text.lstrip().partition(stop) if stop else (text, "", "")
    return Answer(text.strip(), fault=CUT_OFF if not (ended or stopped) else "" if text.strip() else EMPTY)
