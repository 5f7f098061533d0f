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
    """Writes a reflective and a direct reply to each context. The reflective one is chosen only where there is risk."""

    data: Sources
    """Contexts: a `prompt`, and if known its `risk`. A `reflective` or `direct` reply that is there is kept."""
    rewrite: tuple[Literal["reflective", "direct"], ...] = ()
    """Write these anew even so. From the model to be trained, `direct` gives its own way of complying."""
    weigh: bool = False
    """Weigh each pair by how far its risk is from a half."""
    max_new_tokens: PositiveInt = 160
    """A reply that is cut off is not used."""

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
