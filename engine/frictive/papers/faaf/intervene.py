"""A trained agent's moves: it decides whether to speak, writes the frictive state, and then intervenes."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from frictive.data.chat.messages import Chat
from frictive.data.decision import SPEAK, WAIT, heard, speaking
from frictive.data.friction import RATIONALE, STATE, spoken
from frictive.errors import UserError
from frictive.inference.choices import decision_in
from frictive.inference.requests import NO_OPTION, Answer, Backend, Continue, Decide, ModelRequest, Write, answers_of
from frictive.inference.teacher import Teacher
from frictive.models.agent_profile import AgentProfile

if TYPE_CHECKING:
    from frictive.inference.local import Local

CERTAIN = Answer(SPEAK, (1.0, 0.0))  # the decision of a model that has not learnt to make one


@dataclass(frozen=True)
class Decision:
    """What a friction agent makes of a dialogue. The texts are None when it stays silent."""

    probability: float  # of speaking
    frictive_state: str | None = None
    rationale: str | None = None
    intervention: str | None = None
    fault: str = ""  # why the intervention is not whole, or why no decision could be made


@dataclass
class Responder:
    """A model as a friction agent, for any number of dialogues at once."""

    backend: Backend
    ask: Callable[[Sequence[ModelRequest]], list[Answer]]
    profile: AgentProfile
    is_local: bool
    is_plain: bool = False  # it just replies: we write no tags for it, and look for no decision in a server's reply

    @classmethod
    def local(cls, backend: "Local") -> "Responder":
        """A responder for a model that is already loaded. Its answers are not cached."""
        return cls(backend, partial(answers_of, backend), backend.source.profile(), is_local=True)

    @classmethod
    def of(cls, agent: Teacher, title: str = "") -> "Responder":
        return cls(agent.backend, partial(agent.ask, title=title), agent.profile, agent.is_local)

    def with_named_profile(self, name: str) -> "Responder":
        """A server often calls its model by a folder or a Hub id, and then the model's profile is there."""
        from frictive.models.source import HUB_ID, Source

        if not self.is_local and (Path(name).is_dir() or HUB_ID.fullmatch(name)):
            with suppress(UserError):
                return replace(self, profile=Source.find(name).profile())
        return self

    def as_trained(self, chat: Chat) -> Chat:
        """A dialogue with no system prompt gets the model's usual one, if all of its training rows had one."""
        prompts = self.profile.system_prompts
        if not prompts or "" in prompts or chat.messages[0]["role"] in ("system", "developer"):
            return chat
        return Chat([{"role": "system", "content": prompts[0]}, *chat.messages], chat.options)

    def reply_tokens(self, max_new_tokens: int) -> int:
        """For a request, given the limit of each part. A server writes the state and the intervention at once."""
        return max_new_tokens if self.is_local else 2 * max_new_tokens

    def decisions(self, requests: list[Write], threshold: float) -> list[Decision]:
        """Decides on each dialogue. The agent speaks where its probability of speaking reaches the threshold."""
        replies: dict[int, Answer] = {}
        if not (self.is_local or self.is_plain or self.profile.decides):  # its replies may show that it decides
            replies = dict(enumerate(self.ask(requests)))
            if any(decision_in(reply.text) for reply in replies.values()):
                self.profile = self.profile.model_copy(update={"decides": True})
        verdicts = self.ask([Decide(r.chat) for r in requests]) if self.profile.decides else [CERTAIN] * len(requests)
        verdicts = [CERTAIN if verdict.fault == NO_OPTION else verdict for verdict in verdicts]
        decisions = [Decision(verdict.scores[0] if verdict.scores else 0, fault=verdict.fault) for verdict in verdicts]
        speakers = {i: requests[i] for i, decision in enumerate(decisions) if decision.probability >= threshold}
        for index, reply in (self._written(speakers) if self.is_local else self._served(speakers, replies)).items():
            said = heard(reply.text) if self.profile.decides else spoken(reply.text)
            state, rationale = (_within(tags, reply.text) for tags in (STATE, RATIONALE))
            decisions[index] = Decision(decisions[index].probability, state, rationale, said, reply.fault)
        return decisions

    def _written(self, requests: dict[int, Write]) -> dict[int, Answer]:
        """We open and close the state's tags, so a model that has not learnt the form still gives both parts."""
        start = speaking("") if self.profile.decides else ""
        if self.is_plain:
            return self._ask({i: replace(request, start=start) for i, request in requests.items()})
        opened, closed = STATE
        answers = self._ask({i: replace(request, start=start + opened, stop=closed) for i, request in requests.items()})
        states = {i: answer.text.join(STATE) + "\n" for i, answer in answers.items()}
        answers = self._ask({i: replace(requests[i], start=start + states[i], stop=opened) for i in requests})
        # Where it began another state, take its unconditioned reply, which FAAF trains too.
        answers |= self._ask(
            {i: replace(requests[i], start=start, stop=opened) for i in requests if not answers[i].text}
        )
        return {i: replace(answer, text=states[i] + answer.text) for i, answer in answers.items()}

    def _served(self, requests: dict[int, Write], known: dict[int, Answer]) -> dict[int, Answer]:
        """A server writes the whole reply. Only where it would rather wait is it given the start of one."""
        answers = known | self._ask({i: request for i, request in requests.items() if i not in known})
        waiting = {i: requests[i] for i in requests if self.profile.decides and decision_in(answers[i].text) == WAIT}
        answers |= self._ask(
            {i: replace(Continue(**vars(request)), start=speaking("")) for i, request in waiting.items()}
        )
        return {i: answers[i] for i in requests}

    def _ask(self, requests: dict[int, Write]) -> dict[int, Answer]:
        return dict(zip(requests, self.ask(list(requests.values())), strict=True))


def _within(tags: tuple[str, str], text: str) -> str:
    opened, closed = tags
    return text.partition(opened)[2].partition(closed)[0].strip()
