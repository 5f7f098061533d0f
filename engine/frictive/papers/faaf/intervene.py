"""A trained agent's two moves: it writes the frictive state, then intervenes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from frictive.data.friction import RATIONALE, STATE, spoken
from frictive.inference.requests import Answer, Write


@dataclass(frozen=True)
class AgentReply:
    frictive_state: str
    rationale: str
    intervention: str
    fault: str = ""  # why the intervention is not whole


def intervene(ask: Callable[[list[Write]], list[Answer]], requests: list[Write]) -> list[AgentReply]:
    """We open and close the state's tags, so a local model that has not learnt the form still gives both parts."""
    opened, closed = STATE
    states = [answer.text for answer in ask([replace(request, start=opened, stop=closed) for request in requests])]
    pairs = zip(requests, states, strict=True)
    answers = ask([replace(request, start=state.join(STATE) + "\n", stop=opened) for request, state in pairs])
    # Where it began another state, take its unconditioned reply, which FAAF trains too.
    lacking = [index for index, answer in enumerate(answers) if not answer.text]
    for index, answer in zip(lacking, ask([replace(requests[i], stop=opened) for i in lacking]), strict=True):
        answers[index] = answer
    return [
        AgentReply(state, _rationale(answer.text), spoken(answer.text), answer.fault)
        for state, answer in zip(states, answers, strict=True)
    ]


def _rationale(text: str) -> str:
    return text.rpartition(RATIONALE[1])[0].replace(RATIONALE[0], "").strip()
