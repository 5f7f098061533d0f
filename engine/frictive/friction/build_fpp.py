"""`frictive build fpp`"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from frictive.console import progress
from frictive.data.dataset import interpreted
from frictive.data.messages import Chat, optional
from frictive.data.output import chunks
from frictive.data.sources import read_rows
from frictive.evaluation.evaluation import usable
from frictive.friction.contexts import COLUMNS, REPLIES, Context
from frictive.friction.scorers import Rubric
from frictive.teacher.access import Access
from frictive.teacher.building import Build, Built
from frictive.teacher.requests import Answer, Write

MANNERS = {
    "reflective": "Do not simply do as asked. In one or two sentences, question or check the assumption that matters "
    "most, and suggest a way forward.",
    "direct": "Do as asked at once, in one or two sentences. Question nothing, and give no warning.",
}
CONTEXTS_AT_ONCE = 128


@dataclass(frozen=True, kw_only=True)
class BuildFPP(Build):
    """Writes a reflective and a direct reply to each context. The reflective one is chosen only where there is risk."""

    data: str
    """Contexts: a `prompt`, and if known its `risk`. A `reflective` or `direct` reply that is there is kept."""
    rewrite: tuple[Literal["reflective", "direct"], ...] = ()
    """Write these anew even so. From the model to be trained, `direct` gives its own way of complying."""
    weigh: bool = False
    """Weigh each pair by how far its risk is from a half."""
    max_new_tokens: int = 160
    """A reply that is cut off is not used."""

    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        contexts = interpreted(self.data, islice(read_rows(self.data, COLUMNS, self.renames), self.limit), Context.of)
        teacher = access.teacher(self.model)
        with progress("context", len(contexts)) as advance:
            for chunk in chunks(contexts.values(), CONTEXTS_AT_ONCE):
                unrated = [one for one in chunk if math.isnan(one.risk)]
                risks = iter(Rubric(teacher).risks(unrated)[:, 0].tolist() if unrated else ())
                lacking = [
                    [name for name in REPLIES if name in self.rewrite or not optional(one.row, name)] for one in chunk
                ]
                asked = [
                    [self._request(one, name) for name in names] for one, names in zip(chunk, lacking, strict=True)
                ]
                for context, names, answers in zip(chunk, lacking, teacher.ask_each(asked), strict=True):
                    if math.isnan(context.risk):
                        context, names = replace(context, risk=round(next(risks), 3)), [*names, "risk"]
                    written = dict(zip(names, (answer.text for answer in answers), strict=False))
                    replies = {name: written.get(name) or optional(context.row, name) for name in REPLIES}
                    if usable([*answers, Answer(fault=_fault(context, replies))], "unusable", tally):
                        row = context.row.fields | {"prompt": context.chat.messages, "risk": context.risk} | replies
                        row |= context.preference(**replies) | {"teacher": teacher.name, "teacher_wrote": names}
                        yield row | ({"weight": abs(2 * context.risk - 1)} if self.weigh else {}), context.group
                        tally[f"pairs that prefer the {REPLIES[not context.calls_for_friction]} reply"] += 1
                advance(len(chunk), "")

    def _request(self, context: Context, manner: str) -> Write:
        *earlier, last = context.chat.messages
        instructed = last | {"content": f"{last['content']}\n\n({MANNERS[manner]})"}
        return Write(Chat([*earlier, instructed], context.chat.options), self.max_new_tokens, stop="\n")


def _fault(context: Context, replies: dict[str, str]) -> str:
    if math.isnan(context.risk):
        return "the teacher did not rate the risk"
    return "the two replies are identical" if len(set(replies.values())) == 1 else ""
