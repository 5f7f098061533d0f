"""What a model under test says to a group."""

from frictive.console import console
from frictive.data.friction import spoken
from frictive.teacher.requests import CUT_OFF, Answer, Write
from frictive.teacher.teacher import Teacher


def interventions(agent: Teacher, requests: list[Write], title: str = "") -> list[Answer]:
    """Without φ or tags. One that is cut off stands as far as it got, if that is past φ."""
    answers = agent.ask(requests, title)
    if title and (count := sum(answer.fault == CUT_OFF for answer in answers)):
        console.print(f"{title}: {count} of {len(answers)} replies reached --max-new-tokens")
    return [Answer(said) if (said := spoken(a.text)) else Answer(fault=a.fault or "no intervention") for a in answers]
