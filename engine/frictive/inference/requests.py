"""What a model can be asked, and what comes back."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Protocol

from frictive.data.chat.dialects import REASONING, as_object, with_arguments
from frictive.data.chat.messages import Chat
from frictive.data.chat.reasoning import THINK
from frictive.data.decision import SPEAK, WAIT

THINKING = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.DOTALL)
NO_THINKING = {"enable_thinking": False}  # for a chat template
END_OF_QUOTE = r'(?<=[.?!])"|"?[ ]*\n'  # not the quotes around a word within it
DIALOGUES_AT_ONCE = 256  # a local model keeps the keys and values of at most this many growing dialogues
CUT_OFF = "cut off"
EMPTY = "empty"
REFUSED = "refused"
TOO_LONG = "prompt too long"
NO_OPTION = "named no option"
NOT_CONTINUED = "the server cannot continue a reply"


@dataclass(frozen=True)
class Write:
    """Asks for generated text."""

    chat: Chat
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    # A local model continues the text `start` until the pattern `stop` matches. That keeps a small model on task.
    start: str = ""
    stop: str = ""


@dataclass(frozen=True)
class Continue(Write):
    """A `Write` whose `start` is also given to a server. Not every server can continue a reply."""


@dataclass(frozen=True)
class Choose:
    """Asks for one of the `options`. A local model scores each as the continuation of `start`."""

    chat: Chat
    options: tuple[str, ...]
    start: str = ""


@dataclass(frozen=True)
class Decide:
    """Asks whether a friction agent speaks. The probabilities come from the first token of Speak and of Wait."""

    chat: Chat
    options: ClassVar[tuple[str, ...]] = (SPEAK, WAIT)


@dataclass(frozen=True)
class Rate:
    """Asks a reward model to score a reply. The reward is the only element of the answer's `scores`."""

    chat: Chat
    reply: str


@dataclass(frozen=True)
class Answer:
    text: str = ""  # for a choice, the likeliest option
    scores: tuple[float, ...] = ()  # a reward, or the options' probabilities, which are 0 or 1 if a server gives none
    fault: str = ""  # why the answer cannot be used; empty if it can


ModelRequest = Write | Choose | Decide | Rate
Keep = Callable[[dict[int, Answer]], None]


class Backend(Protocol):
    max_length: int  # tokens in a prompt and its answer, as far as that is known

    def length(self, chat: Chat) -> int:
        """The tokens in this prompt. For a server it is an estimate."""

    def identity(self, request: ModelRequest) -> str:
        """Everything that determines the answer, apart from the request. It is part of the cache key."""

    def is_lasting(self, answer: Answer) -> bool:
        """Whether the answer is as good as asking again. Only such answers are cached or reused."""

    def load(self) -> None:
        """Loads the model now instead of at the first request."""

    def answer(self, requests: list[ModelRequest], keep: Keep) -> None:
        """Hands the answers to `keep`, by index, as soon as it has each. It may do so from any thread."""


def answers_of(backend: Backend, requests: Sequence[ModelRequest]) -> list[Answer]:
    """The answers in the order of the requests, without using the answer cache."""
    answers: dict[int, Answer] = {}
    if requests:
        backend.answer(list(requests), answers.update)
    return [answers[index] for index in range(len(requests))]


def asking(question: str, system: str = "") -> Chat:
    return Chat([{"role": role, "content": text} for role, text in (("system", system), ("user", question)) if text])


def quoted(text: str) -> str:
    """Starts every line with "> ", so that a user's or a model's text cannot pose as part of the prompt."""
    return textwrap.indent(text.strip(), "> ", lambda _: True)


def transcript(chat: Chat, speakers: Mapping[str, str] = {}) -> str:
    """A chat as quoted text, for a judge to read. `speakers` gives the name to show for a role."""
    as_json = partial(json.dumps, ensure_ascii=False, default=str)
    lines = [f"Tools:\n{quoted(as_json(tools))}"] if (tools := chat.options.get("tools")) else []
    for turn in chat.messages:
        calls = [as_json(with_arguments(turn, as_object)["tool_calls"])] if turn.get("tool_calls") else []
        reasoning = THINK.before + turn[REASONING] + THINK.after if REASONING in turn else ""
        said = "\n".join([reasoning + turn["content"], *calls])
        name = f" ({as_json(turn['name'])})" if turn.get("name") else ""
        lines.append(f"{speakers.get(turn['role'], turn['role'].capitalize())}{name}:\n{quoted(said)}")
    return "\n".join(lines)


def remark(question: str, max_tokens: int, temperature: float = 0.0, seed: int = 0, system: str = "") -> Write:
    """Asks for something to say aloud."""
    chat = asking(f"{question} Reply with your words alone.", system)
    return Write(chat, max_tokens, temperature, seed, start='I say: "', stop=END_OF_QUOTE)


def yes_or_no(question: str) -> Choose:
    return Choose(asking(f"{question} Answer Yes or No."), ("Yes", "No"))


def rating(question: str, top: int) -> Choose:
    chat = asking(f"{question} Rate it out of {top}. Reply in the form `Score: N`.")
    return Choose(chat, tuple(map(str, range(1, top + 1))), start="Score: ")


def mean_rating(answer: Answer) -> float:
    return round(sum(points * probability for points, probability in enumerate(answer.scores, 1)), 2)


def written(text: str, stop: str = "", *, ended: bool) -> Answer:
    """Extracts the answer from a generated reply. `ended` is false if the reply ran out of tokens."""
    text = THINKING.sub("", text).lstrip()
    if found := stop and re.search(stop, text):
        text, ended = text[: found.start()], not text[: found.start()].rstrip().endswith(":")  # more was to come
    text = text.strip()
    if stop == END_OF_QUOTE and text.count('"') % 2:
        text = text.removesuffix('"')
    text = re.sub(r'\A"([^"]*)"\Z', r"\1", text)
    return Answer(text, fault=CUT_OFF if not ended else "" if text else EMPTY)


def usable(answers: Sequence[Answer], whose: str, unusable: Counter[str]) -> bool:
    """Whether no answer has a fault. Each fault is counted in `unusable`, labelled with `whose`."""
    unusable.update(f"{whose}: {answer.fault}" for answer in answers if answer.fault)
    return not any(answer.fault for answer in answers)
