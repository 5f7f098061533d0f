"""A case: a question, the evidence retrieved for it, an answer, and a label that says why a wrong answer is wrong."""

from dataclasses import asdict, dataclass, field, fields
from functools import cache
from typing import Any, Literal

from frictive.data.chat.messages import Chat
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.inference.requests import Write, asking, quoted
from frictive.papers.retas.tasks import numbers, sql

EXTERNAL, INTERNAL, RIGHT = LABELS = ("FalseExt", "FalseInt", "True")
INSTRUCTIONS = {
    "finqa": "Reply with the answer alone: a number, yes or no, or a program such as subtract(9, 6), divide(#0, 6).",
    "spider": "Reply with one SQLite query alone.",
}
ANSWER_TOKENS = {"finqa": 64, "spider": 192}


@dataclass(frozen=True)
class Case:
    id: str
    task: Literal["finqa", "spider"]
    group: str  # the report or the question's gold query: rows of one group are not independent
    question: str
    pool: dict[str, str]  # all the evidence that there is, by id
    gold_ids: list[str]
    gold_answer: str
    table: list[list[str]] = field(default_factory=list)  # FinQA's, for programs
    database: str = ""  # Spider's
    top_k: int = 0
    evidence_ids: list[str] = field(default_factory=list)
    answer: str = ""

    @classmethod
    def of(cls, row: Row) -> "Case":
        """Reads a row that `frictive build attribution` wrote."""
        if missing := [column.name for column in fields(cls) if row.fields.get(column.name) is None]:
            raise UserError(f"{row.where}: no column {missing[0]!r}. `frictive build attribution` writes such rows.")
        try:
            case = _adapter().validate_python({column.name: row.fields[column.name] for column in fields(cls)})
            if unknown := {*case.evidence_ids, *case.gold_ids} - case.pool.keys():
                raise ValueError(f"{min(unknown)} is not in its pool")
            if case.task == "finqa" and case.gold_answer not in ("yes", "no"):
                float(case.gold_answer.removesuffix("%"))
        except ValueError as error:
            cause = " ".join(str(error).split())
            raise UserError(f"{row.where}: not a case from `frictive build attribution` ({cause:.160}).") from None
        if case.database:
            sql.check(case.database)
        return case

    @property
    def missing(self) -> list[str]:
        return [gold_id for gold_id in self.gold_ids if gold_id not in self.evidence_ids]

    @property
    def label(self) -> str:
        return EXTERNAL if self.missing else RIGHT if self.grade(self.answer)[0] else INTERNAL

    @property
    def posed(self) -> str:
        evidence = "\n".join(f"- {text}" for name, text in self.pool.items() if name in self.evidence_ids)
        return f"Evidence:\n{evidence}\nQuestion: {self.question}"

    @property
    def trace(self) -> Chat:
        return Chat([{"role": "user", "content": self.posed}, {"role": "assistant", "content": self.answer}])

    def grade(self, answer: str) -> tuple[bool, float]:
        """Whether the answer is right, and its F1. That is 0 or 1 for FinQA, and is over the result rows for Spider."""
        if self.task == "spider":
            return sql.compare(self.database, answer, self.gold_answer)
        nearest = [self.question, *(self.pool[name] for name in self.gold_ids), self.pool.get("table_0", "")]
        unit = numbers.unit_of(*nearest, *self.pool.values())
        right = numbers.agrees(answer, self.gold_answer, self.question, unit, self.table)
        return right, float(right)

    def request(self, note: str = "") -> Write:
        """The request that asks a model to answer the question from the retrieved evidence."""
        chat = asking("\n\n".join(filter(None, [quoted(self.posed), note, INSTRUCTIONS[self.task]])))
        start, stop = ("```sql", "```") if self.task == "spider" else ("Answer:", "\n")
        return Write(chat, ANSWER_TOKENS[self.task], start=start, stop=stop)

    def as_row(self) -> dict[str, Any]:
        return asdict(self) | {"label": self.label}


@cache
def _adapter() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(Case)


COLUMNS = frozenset({column.name for column in fields(Case)} | {"label"})
