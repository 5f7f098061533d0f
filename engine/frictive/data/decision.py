"""A friction agent's decision to speak or to stay silent, which is the first line of its reply."""

from frictive.data.friction import spoken

SPEAK = "Speak"
WAIT = "Wait"


def speaking(reply: str) -> str:
    """The reply of an agent that decides to speak. A silent agent's whole reply is `WAIT`."""
    return f"{SPEAK}\n{reply}"


def heard(reply: str) -> str:
    """What the group hears of a reply, with or without a decision. It is empty if the agent stays silent."""
    first_line, _, rest = reply.strip().partition("\n")
    if first_line.strip() == WAIT:
        return ""
    return spoken(rest if first_line.strip() == SPEAK else reply)
