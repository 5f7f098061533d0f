"""The words that scripted members use. The sentences are in `wordings.yaml`."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, Literal

import yaml

Wording = Literal["seen", "new"]  # those for training, and those that are kept for evaluation


@dataclass(frozen=True)
class Wordings:
    """Agreement and disagreement are said in the same words, so only an earlier turn tells them apart."""

    claims: dict[str, list[str]]  # by the answer that they state, or under "any"
    small_talk_lines: list[str]
    openings: list[str]
    after_checking: list[str]

    def claim(self, subject: str, answer: str, random: Random) -> str:
        return _sentence(random.choice(self.openings) + self._statement(subject, answer, random))

    def correction(self, subject: str, answer: str, random: Random) -> str:
        return _sentence(random.choice(self.after_checking) + self._statement(subject, answer, random))

    def small_talk(self, subject: str, random: Random) -> str:
        return _sentence(random.choice(self.small_talk_lines).format(subject=subject))

    def _statement(self, subject: str, answer: str, random: Random) -> str:
        return random.choice(self.claims.get(answer) or self.claims["any"]).format(subject=subject, answer=answer)


def wordings_for(task: str, wording: Wording) -> Wordings:
    shared = _sentences()["shared"][wording]
    own = _sentences()[task][wording]
    return Wordings(
        own["claims"], shared["small_talk"] + own["small_talk"], shared["openings"], shared["after_checking"]
    )


@cache
def _sentences() -> dict[str, Any]:
    return yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())


def _sentence(text: str) -> str:
    return text[0].upper() + text[1:]
