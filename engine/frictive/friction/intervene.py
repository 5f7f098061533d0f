"""A trained agent's two moves: it writes the frictive state, then intervenes."""

from dataclasses import dataclass

from frictive.data.friction import RATIONALE, STATE
from frictive.data.messages import Chat
from frictive.teacher.requests import Answer, Backend, Write


@dataclass(frozen=True)
class Reply:
    frictive_state: str
    rationale: str
    intervention: str


def intervene(agent: Backend, dialogues: list[Chat], max_new_tokens: int) -> list[Reply]:
    """Greedy. We open and close the state's tags, so a model that has not learnt the form still gives both parts."""
    opened, closed = STATE

    def write(starts: list[str], stop: str) -> list[str]:
        answers: dict[int, Answer] = {}
        pairs = zip(dialogues, starts, strict=True)
        agent.answer([Write(chat, max_new_tokens, start=start, stop=stop) for chat, start in pairs], answers.update)
        return [answers[index].text for index in range(len(starts))]

    states, replies = write([opened] * len(dialogues), closed), []
    texts = write([state.join(STATE) + "\n" for state in states], opened)
    if not all(texts):  # it began another state, so take its unconditioned reply, which FAAF trains too
        texts = [text or alone for text, alone in zip(texts, write([""] * len(texts), opened), strict=True)]
    for state, text in zip(states, texts, strict=True):
        rationale, _, intervention = text.rpartition(RATIONALE[1])
        replies.append(Reply(state, rationale.replace(RATIONALE[0], "").strip(), intervention.strip()))
    return replies
