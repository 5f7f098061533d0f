"""Counts of the rows that were read, kept, shortened and skipped."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeVar

from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.plurals import counted

T = TypeVar("T")


@dataclass
class Account:
    read: int = 0
    kept: int = 0
    shortened: int = 0
    templated: int = 0  # kept rows that went through the chat template
    plain: int = 0  # and those that were tokenised as they are
    silent: int = 0  # kept rows in which a friction agent is to say nothing
    skipped: Counter[str] = field(default_factory=Counter)
    first_skipped: dict[str, str] = field(default_factory=dict)  # where, for each reason

    def keep(self, shortened: bool = False) -> None:
        self.read += 1
        self.kept += 1
        self.shortened += shortened

    def skip(self, where: str, reason: str) -> None:
        self.read += 1
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, where)

    def check(self) -> None:
        if not self.kept:
            raise UserError(f"No row can be used: {self}")

    def __str__(self) -> str:
        lines = [f"{counted(self.read, 'row')} read, {self.kept} kept, {self.shortened} of those shortened"]
        if self.silent:
            verb = "is" if self.silent == 1 else "are"
            lines.append(f"{counted(self.silent, 'row')} {verb} silent, so the model also learns when to speak")
        if self.templated:
            lines.append(f"chat template applied to {counted(self.templated, 'row')}")
        if self.plain:
            lines.append(
                f"chat template not applied to {counted(self.plain, 'row')}, because plain text is used as it is. "
                "To apply it, and to use any system or tools column, give the rows as messages."
            )
        lines += [f"{n} skipped: {why} (first at {self.first_skipped[why]})" for why, n in self.skipped.items()]
        return "\n  ".join(lines)


def interpreted(name: str, rows: Iterable[Row], interpret: Callable[[Row], T]) -> dict[int, T]:
    """The result of `interpret` for each usable row, by the row's index. It also prints the counts."""
    account = Account()
    kept = {}
    for index, row in enumerate(rows):
        try:
            kept[index] = interpret(row)
            account.keep()
        except UnusableRow as reason:
            account.skip(row.where, str(reason))
    account.check()
    print(f"{name}: {account}", file=sys.stderr)
    return kept
