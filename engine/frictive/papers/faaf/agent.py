"""What a model under test says to a group."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from frictive.data.chat.messages import Chat
from frictive.data.friction import spoken
from frictive.evaluation.evaluation import OfAgents
from frictive.inference.requests import EMPTY, Answer
from frictive.inference.teacher import Teacher
from frictive.papers.faaf.intervene import intervene

Decoding = Literal["intervene", "plain"]


@dataclass(frozen=True, kw_only=True)
class OfFrictionAgents(OfAgents):
    decoding: Decoding | None = None
    """With intervene, a local model writes its frictive state first, as in `frictive intervene`. plain is one reply."""

    @property
    def usual_decoding(self) -> Decoding:
        return "intervene"

    def interventions(self, agent: Teacher, chats: list[Chat], title: str = "") -> list[Answer]:
        """Without φ or tags. One that is cut off has its text so far, and one that ends in silence is EMPTY."""
        requests = list(map(self.writing, chats))
        if agent.is_local and (self.decoding or self.usual_decoding) == "intervene":
            replies = [
                (reply.intervention, reply.fault) for reply in intervene(partial(agent.ask, title=title), requests)
            ]
        else:  # a server cannot be given the start of a reply
            replies = [(spoken(answer.text), answer.fault) for answer in agent.ask(requests, title)]
        return [Answer(said, fault=fault or ("" if said else EMPTY)) for said, fault in replies]
