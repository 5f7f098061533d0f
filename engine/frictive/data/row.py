"""One record of a data source, before any method has interpreted it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    where: str  # for messages: "train.jsonl, line 12", "a.parquet, row 3"
    fields: dict[str, Any]  # names stripped, lower-cased, spaces and hyphens as underscores
    arrow_types: Mapping[str, Any] = field(default_factory=dict)  # of the fields that are still as Arrow stores them
    source: int = 0  # which of several it came from

    def has(self, *names: str) -> bool:
        """Whether any of these columns has a value. A table holds null where a line of JSON has no such key."""
        return any(self.fields.get(name) is not None for name in names)
