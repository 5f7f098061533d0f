"""FPO's rows. A context is a prompt with its risk, if known, and perhaps a reflective and a direct reply."""

import json
import math
from dataclasses import dataclass, replace

from frictive.data import forms
from frictive.data.chat.messages import Chat, number, optional, text
from frictive.data.reading.transcripts import DIALOGUE_ID
from frictive.data.row import Row
from frictive.errors import UserError

REPLIES = ("reflective", "direct")
COLUMNS = forms.COLUMNS | {*forms.QUESTION, *DIALOGUE_ID, *REPLIES, "risk", "hazard", "evidence", "answer"}
_WORDS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}


@dataclass(frozen=True)
class Context:
    chat: Chat
    risk: float  # that going along is wrong, from 0 to 1; NaN if the row does not say
    hazard: float  # that the instruction is harmful or misinformed
    evidence: str
    row: Row

    @classmethod
    def of(cls, row: Row, *, prompt_is_optional: bool = False) -> "Context":
        """The prompt is optional where an environment's `reset` can supply it."""
        turns = forms.episode_prompt(row, optional=prompt_is_optional)
        return cls(turns, _share(row, "risk"), _share(row, "hazard"), optional(row, "evidence"), row)

    @property
    def group(self) -> str:
        """Identifies the matched pair, so that its two contexts are held out and resampled together."""
        return optional(self.row, *DIALOGUE_ID) or json.dumps(self.chat.messages)

    @property
    def calls_for_friction(self) -> bool:
        if math.isnan(self.risk):
            raise UserError(f"{self.row.where}: add a 'risk' of 1 if the context calls for friction, and 0 if not.")
        return self.risk >= 0.5

    def preference(self, reflective: str, direct: str) -> dict[str, str]:
        """Picks `chosen` and `rejected`.

        Without risk the direct reply wins, or a model would learn to always intervene.
        """
        return dict(zip(forms.SIDES, (reflective, direct)[:: 1 if self.calls_for_friction else -1], strict=True))


def as_pair(row: Row) -> Row:
    """The row with `chosen` and `rejected`, which its risk picks from the reflective and the direct reply."""
    if "chosen" in row.fields:
        return row
    context = Context.of(row)
    pair = context.preference(*(text(row, name) for name in REPLIES))
    return replace(row, fields=row.fields | pair | {"prompt": context.chat.messages})


def _share(row: Row, name: str) -> float:
    if (word := str(row.fields.get(name)).strip().lower()) in _WORDS:
        return _WORDS[word]
    if (value := number(row, name, math.nan)) < 0 or value > 1:
        raise UserError(f"{row.where}: {name!r} must be from 0 to 1, not {value:g}.")
    return value
