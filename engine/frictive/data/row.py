"""One record of a data source, before any method has interpreted it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    where: str  # for messages: "train.jsonl, line 12", "a.parquet, row 3"
    fields: dict[str, Any]  # names stripped, lower-cased, spaces and hyphens as underscores
