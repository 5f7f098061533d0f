"""Reads the JSON files of FinQA (Chen et al., 2021), which asks numerical questions about financial reports."""

import re

from frictive.data.chat.messages import finite
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.papers.retas.cases import Case

COLUMNS = ("id", "pre_text", "post_text", "table", "qa")


def case(row: Row) -> Case:
    try:
        report = row.fields
        qa = row.fields["qa"]
        table = row.fields["table"]
        pool = {f"text_{i}": text for i, text in enumerate([*report["pre_text"], *report["post_text"]])}
        pool |= {f"table_{i}": _sentence(cells, table[0]) for i, cells in enumerate(table)}
        name = str(report["id"])
        question = qa["question"]
        gold_ids = list(qa["gold_inds"])
        gold = str(qa["exe_ans"])
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(
            f"{row.where}: not in FinQA's layout ({type(error).__name__}: {error}). A row has {', '.join(COLUMNS)}, "
            "and `qa` has question, gold_inds and exe_ans."
        ) from None
    if set(gold_ids) - pool.keys():
        raise UnusableRow("its gold evidence is not in its report")
    if gold not in ("yes", "no") and finite(gold) is None:
        raise UnusableRow("its gold answer is not a number, yes or no")
    if finite(gold) is not None and _is_in_points(float(gold), qa):
        gold += "%"
    return Case(name, "finqa", str(report.get("filename", name)), question, pool, gold_ids, gold, table)


def _is_in_points(gold: float, qa: dict) -> bool:
    """Whether the gold answer is in percentage points.

    Most are fractions, and the written answer or the program tells.
    """
    written = str(qa.get("answer", "")).strip()
    if written.endswith("%") and (points := finite(written[:-1])) is not None:
        return abs(abs(points) - abs(gold)) < min(abs(abs(points) - 100 * abs(gold)), abs(gold) / 10)
    return bool(re.search(r"divide.*multiply\(#\d, (const_)?100\)$", str(qa.get("program", ""))))


def _sentence(cells: list[str], header: list[str]) -> str:
    if cells is header:
        return " ; ".join(filter(None, cells))
    values = " ; ".join(f"{name} is {cell}" for name, cell in zip(header[1:], cells[1:], strict=False))
    label = f"{cells[0]} {header[0]}" if header[0] else cells[0]
    return f"{label}: {values}"
