"""What the commands that build data have in common."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from frictive.console import console
from frictive.data.account import interpreted
from frictive.data.friction import skip_if_silent
from frictive.data.output import is_held_out, writing
from frictive.data.reading.sources import read_rows
from frictive.data.row import Row
from frictive.inference.access import Access
from frictive.options import Fraction, NonNegativeInt, PositiveInt, Renaming, Sources, sources_label

T = TypeVar("T")
Built = tuple[dict[str, Any], str]  # a row, and the content that decides whether it is held out


@dataclass(frozen=True, kw_only=True)
class Build(Renaming, ABC):
    output: Path
    """The file to write, as NAME.jsonl. Held-out rows go to NAME.eval.jsonl."""
    model: str | None = None
    """The teacher model that writes the data: a Hub id, a folder, or its name on --endpoint."""
    limit: PositiveInt | None = None
    """Use only the first N inputs."""
    held_out: Fraction = 0.1
    """The fraction of the dialogues, questions or pairs to set aside for evaluation."""
    seed: NonNegativeInt = 0
    """The random seed."""

    @abstractmethod
    def rows(self, access: Access, tally: Counter[str]) -> Iterator[Built]:
        """Yields the rows to write, and counts in `tally` what happened to the inputs."""

    def read(self, sources: Sources, columns: Collection[str], interpret: Callable[[Row], T]) -> list[T]:
        def unless_silent(row: Row) -> T:
            skip_if_silent(row)
            return interpret(row)

        rows = islice(read_rows(sources, columns, self.renames), self.limit)
        return list(interpreted(sources_label(sources), rows, unless_silent).values())

    def run(self, access: Access) -> Path:
        tally: Counter[str] = Counter()
        with writing(self.output) as write:
            for row, content in self.rows(access, tally):
                write(row, is_held_out(content, self.held_out))
            for what, count in tally.items():
                console.print(f"{count:>7}  {what}")
        if self.held_out and not self.output.with_suffix(".eval.jsonl").exists():
            console.print("No row was held out. To evaluate, build from more inputs or raise --held-out.")
        return self.output
