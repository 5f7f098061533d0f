"""What a `--data` argument names, and its rows."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from frictive.data.row import Row


def read_rows(
    source: str, columns: Collection[str], renames: Mapping[str, str] = {}, split: str = "train"
) -> Iterator[Row]:
    with Path(source).open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield Row(f"{source}, line {number}", {k: v for k, v in json.loads(line).items() if v is not None})
