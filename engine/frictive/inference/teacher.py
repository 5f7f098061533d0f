"""A model together with its answer cache, so that it is never asked the same thing twice."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import islice

from frictive.console import progress
from frictive.inference.cache import AnswerCache, key
from frictive.inference.requests import Answer, Backend, ModelRequest
from frictive.models.agent_profile import AgentProfile


@dataclass
class Teacher:
    name: str
    fingerprint: str  # identifies the model in a run. Unlike the back end's identity, it ignores a server's URL
    backend: Backend
    cache: AnswerCache
    is_local: bool = False
    profile: AgentProfile = field(default_factory=AgentProfile)  # of a local model
    calls: int = 0  # requests that the cache could not answer

    def ask(self, requests: Iterable[ModelRequest], title: str = "") -> list[Answer]:
        """The answers, from the cache where possible. With a `title`, a progress bar is shown."""
        requests = list(requests)
        keys = [key(self.backend.identity(request), request) for request in requests]
        known = self._lasting(self.cache.read(keys))
        missing = {name: request for name, request in zip(keys, requests, strict=True) if name not in known}
        order = list(missing)

        def keep(answers: dict[int, Answer]) -> None:
            named = {order[index]: answer for index, answer in answers.items()}
            self.cache.write(self._lasting(named))
            known.update(named)
            advance(len(named), "")

        if missing:
            with progress(title, len(missing)) if title else nullcontext(lambda *_: None) as advance:
                self.backend.answer(list(missing.values()), keep)
            self.calls += len(missing)
        return [known[name] for name in keys]

    def ask_each(self, groups: Sequence[Sequence[ModelRequest]], title: str = "") -> list[list[Answer]]:
        """The answers for each group. All requests are sent together, so that the back end can batch them."""
        answers = iter(self.ask((request for group in groups for request in group), title))
        return [list(islice(answers, len(group))) for group in groups]

    def _lasting(self, answers: dict[bytes, Answer]) -> dict[bytes, Answer]:
        return {name: answer for name, answer in answers.items() if self.backend.is_lasting(answer)}
