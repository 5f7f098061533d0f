"""A cache of models' answers on disk. Each is stored under a hash of the model's identity and the request.

CACHE/answers-v1.sqlite has one table, `answers(key, answer)`. An answer is a JSON object with the keys `text`,
`shares` (its scores) and `fault`.
"""

import json
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import xxhash

from frictive.errors import UserError
from frictive.inference.requests import Answer, ModelRequest


def key(identity: str, request: ModelRequest) -> bytes:
    return xxhash.xxh3_128_digest(json.dumps([identity, asdict(request)], sort_keys=True, default=str).encode())


class AnswerCache:
    def __init__(self, folder: Path | None) -> None:
        """With no folder, the answers last as long as this object."""
        self._path = folder / "answers-v1.sqlite" if folder else Path(":memory:")
        self._lock = threading.Lock()
        with self._guarded():
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
                self._path.touch(0o600)  # answers quote the user's dialogues
            self._database = sqlite3.connect(self._path, timeout=600, check_same_thread=False)
            self._database.execute("CREATE TABLE IF NOT EXISTS answers (key BLOB PRIMARY KEY, answer TEXT)")

    def read(self, keys: list[bytes]) -> dict[bytes, Answer]:
        found = {}
        with self._guarded():
            for name in keys:
                for [text] in self._database.execute("SELECT answer FROM answers WHERE key = ?", [name]):
                    fields = json.loads(text)
                    found[name] = Answer(fields["text"], tuple(fields["shares"]), fields["fault"])
        return found

    def write(self, answers: dict[bytes, Answer]) -> None:
        rows = [
            (name, json.dumps({"text": answer.text, "shares": answer.scores, "fault": answer.fault}))
            for name, answer in answers.items()
        ]
        with self._guarded(), self._database:
            self._database.executemany("INSERT OR REPLACE INTO answers VALUES (?, ?)", rows)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (OSError, sqlite3.Error) as error:
            raise UserError(f"The cache {self._path} cannot be used: {error}. Pass another --cache-dir.") from None
