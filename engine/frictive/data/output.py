"""Writing built rows."""

import filecmp
import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import xxhash

from frictive.console import console
from frictive.errors import UserError
from frictive.plurals import counted


def is_held_out(content: str, share: float) -> bool:
    """A hash of the dialogue decides whether it is used for evaluation, so other inputs do not affect it."""
    return xxhash.xxh3_64_intdigest(content.encode()) < share * 2**64


@contextmanager
def writing(path: Path) -> Iterator[Callable[[dict[str, Any], bool], None]]:
    """Gives `write(row, held_out)`. NAME.jsonl and NAME.eval.jsonl appear whole or not at all."""
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise UserError(f"--output {path} must be a file that ends in .jsonl.")
    targets = [path, path.with_suffix(".eval.jsonl")]
    counts = [0, 0]
    drafts = [path.with_name(f".{uuid.uuid4().hex}") for _ in targets]

    def write(row: dict[str, Any], held_out: bool) -> None:
        files[held_out].write(json.dumps(row, ensure_ascii=False, default=str) + "\n")
        counts[held_out] += 1

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafts[0].open("w", encoding="utf-8") as kept, drafts[1].open("w", encoding="utf-8") as held:
            files = [kept, held]
            yield write
        if not any(counts):
            raise UserError("No row came of it, so nothing was written.")
        for draft, target, rows in zip(drafts, targets, counts, strict=True):
            if target.exists() and not filecmp.cmp(draft, target, shallow=False):
                backups = (target.with_name(f".{target.name}.{number}") for number in count(1))
                backup = next(path for path in backups if not path.exists())
                console.print(f"The earlier {target} is now {target.rename(backup)}")
            if rows:
                console.print(f"{counted(rows, 'row')} in {draft.replace(target)}")
        if not counts[0]:
            console.print("Every row was held out. Build from more inputs, or pass --held-out 0.")
    except OSError as error:
        raise UserError(f"--output {path}: {error.strerror}.") from None
    finally:
        for draft in filter(Path.exists, drafts):
            draft.unlink()
