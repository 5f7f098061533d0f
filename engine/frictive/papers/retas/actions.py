"""Carries out a verdict's action: Search, Revise or Confirm."""

from frictive.inference.requests import Answer, Write, quoted
from frictive.inference.teacher import Teacher
from frictive.papers.retas.cases import Case
from frictive.papers.retas.reflection import Verdict
from frictive.papers.retas.tasks.retrieval import retrieve


def carry_out(answerer: Teacher, steps: list[tuple[Case, Verdict]], title: str = "") -> list[Answer]:
    """Each case's answer after its action.

    Search retrieves more evidence and answers again, Revise answers again from the same evidence, and Confirm keeps the
    answer.
    """
    replies = answerer.ask_each([_request(*step) for step in steps], title)
    return [answers[0] if answers else Answer(case.answer) for (case, _), answers in zip(steps, replies, strict=True)]


def _request(case: Case, verdict: Verdict) -> list[Write]:
    if verdict.action == "Search":
        return [retrieve(case, verdict.reason).request()]
    if verdict.action == "Revise":
        review = f"\nThe review said:\n{quoted(verdict.reason)}" if verdict.reason else ""
        return [case.request(f"An earlier answer was found wrong:\n{quoted(case.answer)}{review}")]
    return []
