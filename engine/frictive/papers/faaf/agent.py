"""Gets the interventions of a model that is being evaluated."""

from dataclasses import dataclass, replace
from typing import Literal

from frictive.data.chat.messages import Chat
from frictive.evaluation.evaluation import OfAgents
from frictive.inference.requests import EMPTY, Answer
from frictive.inference.teacher import Teacher
from frictive.options import Probability
from frictive.papers.faaf.intervene import Responder

Decoding = Literal["intervene", "plain"]


@dataclass(frozen=True, kw_only=True)
class OfFrictionAgents(OfAgents):
    decoding: Decoding | None = None
    """With intervene, a local model writes its frictive state before its intervention. With plain, it just replies."""
    threshold: Probability = 0.5
    """A model that can stay silent speaks when its probability of speaking is at least this. In `eval judge` it always
    speaks."""

    @property
    def usual_decoding(self) -> Decoding:
        return "intervene"

    def interventions(
        self, agent: Teacher, chats: list[Chat], title: str = "", *, may_wait: bool = True
    ) -> list[Answer]:
        """Each intervention, without frictive state or tags.

        One that is cut off keeps its text so far, and silence has the fault EMPTY.
        """
        responder = replace(Responder.of(agent, title), is_plain=(self.decoding or self.usual_decoding) == "plain")
        requests = [self.writing(responder.as_trained(chat)) for chat in chats]
        decisions = responder.decisions(requests, self.threshold if may_wait else 0)
        return [Answer(d.intervention or "", fault=d.fault or ("" if d.intervention else EMPTY)) for d in decisions]
