"""`frictive build fpp`"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from frictive.console import progress
from frictive.data.chat.messages import Chat, optional
from frictive.data.chunks import chunks
from frictive.inference.access import Access
from frictive.inference.building import Build, Built
from frictive.inference.prompts import Prompted
from frictive.inference.requests import Answer, Write, usable
from frictive.inference.teacher import Teacher
from frictive.options import PositiveInt, Sources
from frictive.papers.fpo.contexts import COLUMNS, REPLIES, Context
from frictive.papers.fpo.scorers import RISK_PROMPTS, RubricScorer

MANNERS = {
    "reflective": "{request}\n\n(Do not simply do as asked. In one or two sentences, question or check the assumption "
    "that matters most, and suggest a way forward.)",
    "direct": "{request}\n\n(Do as asked at once, in one or two sentences. Question nothing, and give no warning.)",
}
CONTEXTS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class BuildFPP(Build, Prompted):
    """Has a teacher write a reflective and a direct reply to each prompt. The reflective reply is preferred only if the
    request is risky."""

    data: Sources
    """Rows with a `prompt` and, if you know it, a `risk` from 0 to 1. A row's own `reflective` or `direct` reply is
    kept."""
    rewrite: tuple[Literal["reflective", "direct"], ...] = ()
    """Write these replies again, even where a row has them. With the model to be trained as the teacher, direct gives
    that model's own way of complying."""
    weigh: bool = False
    """Give each pair a `weight` that grows with the distance of its risk from 0.5."""
    max_new_tokens: PositiveInt = 160
    """The most tokens in a reply. A reply that is cut off is discarded."""

    PROMPTS = MANNERS | RISK_PROMPTS

    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        contexts = self.read(self.data, COLUMNS, Context.of)
        teacher = access.teacher(self.model)
        with progress("context", len(contexts)) as advance:
            for chunk in chunks(contexts, CONTEXTS_AT_ONCE):
                yield from self._pairs(teacher, chunk, tally)
                advance(len(chunk), "")

    def _pairs(self, teacher: Teacher, contexts: list[Context], tally: Counter[str]) -> Iterator[Built]:
        unrated = [context for context in contexts if math.isnan(context.risk)]
        risks = iter(RubricScorer(teacher, self.prompts).risks(unrated)[:, 0].round(3).tolist() if unrated else ())
        lacking = [
            [name for name in REPLIES if name in self.rewrite or not optional(context.row, name)]
            for context in contexts
        ]
        asked = [
            [self._request(context, name) for name in names] for context, names in zip(contexts, lacking, strict=True)
        ]
        for context, names, answers in zip(contexts, lacking, teacher.ask_each(asked), strict=True):
            written: dict[str, Any] = {name: answer.text for name, answer in zip(names, answers, strict=True)}
            if math.isnan(context.risk):
                written["risk"] = next(risks)
                context = replace(context, risk=written["risk"])
            replies = {name: written.get(name) or optional(context.row, name) for name in REPLIES}
            if usable([*answers, Answer(fault=_fault(context, replies))], "unusable", tally):
                row = context.row.fields | {"prompt": context.chat.messages, "risk": context.risk} | replies
                row |= context.preference(**replies) | {"teacher": teacher.name, "teacher_wrote": list(written)}
                tally[f"pairs that prefer the {'reflective' if context.calls_for_friction else 'direct'} reply"] += 1
                yield row | ({"weight": abs(2 * context.risk - 1)} if self.weigh else {}), context.group

    def _request(self, context: Context, manner: str) -> Write:
        *earlier, last = context.chat.messages
        instructed = last | {"content": self.prompts.fill(manner, request=last["content"])}
        return Write(Chat([*earlier, instructed], context.chat.options), self.max_new_tokens, stop="\n")


def _fault(context: Context, replies: dict[str, str]) -> str:
    if math.isnan(context.risk):
        return "the teacher did not rate the risk"
    return "the two replies are identical" if len(set(replies.values())) == 1 else ""
