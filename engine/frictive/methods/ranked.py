"""Rows with one prompt and several ranked replies, which train on every pair of a better and a worse one."""

from dataclasses import replace

from frictive.data import forms
from frictive.data.encoder import Encoder
from frictive.data.example import MIDDLE, Example
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.methods import read
from frictive.methods.method import Method
from frictive.plurals import counted

COLUMNS = frozenset({"completions", "ratings"})


class Ranked(Method):
    """A method whose `sequences` reads a row through `spread`, and whose objective reads `scores.comparisons`."""

    def encode(self, row: Row, encoder: Encoder) -> Example:
        example = super().encode(row, encoder)
        has_middle = any(name.startswith(MIDDLE) for name in example.sequences)
        return replace(example, ratings=spread(row)[1]) if has_middle else example


def spread(row: Row) -> tuple[Row, dict[str, float]]:
    """Gives each ranked reply its own column, and returns the row and each column's rating. A pair is unchanged.

    The best of the `completions` is `chosen` and the worst `rejected`. The rest are `middle_1`, `middle_2` and so on.
    """
    if forms.is_pair(row) or not row.has("completions"):
        return row, {"chosen": 1.0, "rejected": 0.0}
    replies = read.listed(row, "completions")
    ratings = read.numbers(row, "ratings") if row.has("ratings") else [-place for place in range(len(replies))]
    if len(ratings) != len(replies):
        raise UserError(f"{row.where}: 'ratings' has {counted(len(ratings), 'number')} for {len(replies)} completions.")
    if len(set(ratings)) < 2:
        raise UnusableRow("no reply is ranked above another")
    if None in replies:
        raise UnusableRow("a reply is empty")
    best, *middle, worst = sorted(range(len(replies)), key=lambda index: -ratings[index])
    indices = {"chosen": best, "rejected": worst} | {f"{MIDDLE}{n}": index for n, index in enumerate(middle, 1)}
    columns = {name: replies[index] for name, index in indices.items()}
    return replace(row, fields=row.fields | columns), {name: ratings[index] for name, index in indices.items()}
