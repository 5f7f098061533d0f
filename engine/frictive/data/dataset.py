"""Turns rows into tokenised examples, and counts the rows that were kept, shortened or skipped."""

import copy
import os
import signal
import tempfile
import threading
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from multiprocessing import get_context, parent_process
from typing import NamedTuple

import numpy as np
import xxhash

from frictive.console import counting
from frictive.data.account import Account
from frictive.data.chat.tokens import common_prefix
from frictive.data.chunks import chunks
from frictive.data.example import Example
from frictive.data.openings import longest_continuations
from frictive.data.packing import packed, unpacked
from frictive.data.reading.sources import row_content
from frictive.data.row import Row
from frictive.errors import UnusableRow

Encode = Callable[[Row], Example]
CHUNK = 128  # rows that a worker takes at once
BEFORE_WORKERS = 4  # chunks; a file that ends sooner is done before they could start
ENTRY = np.dtype([(name, np.uint64) for name in ("start", "size", "prompt", "source", "row")])


class _Stored(NamedTuple):
    example: bytes
    row: int
    source: int
    shortened: bool
    templated: bool
    longest: int
    nodes: int  # in a tree of its own
    prompt: int  # a hash of what its sequences share before the first scored token
    digest: bytes  # of its tokens, and of which are scored
    agent_brief: str | None
    is_silent: bool
    openings: array


class Dataset:
    """Examples by index. They are kept in a temporary file, so memory does not grow with the data."""

    def __init__(
        self, rows: Iterable[Row], encode: Encode, workers: int = 1, source_names: Sequence[str] = ("data",)
    ) -> None:
        self.account = Account()
        self.source_names = source_names
        self.read_by_source: Counter[int] = Counter()
        self.longest = self.largest = 0  # tokens in a sequence, and nodes in an example's tree
        self.columns: set[str] = set()  # that any row has
        self.agent_briefs: Counter[str] = Counter()  # the system prompts of a friction agent's rows
        self._content = xxhash.xxh3_128()
        self._tokens = xxhash.xxh3_128()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115, as it lives as long as the dataset
        self._entries = array("Q")  # a flat table, with a line of ENTRY for each example
        self._openings: list[array] = []
        with counting("rows") as advance:
            for outcomes in _in_chunks(enumerate(map(self._hashed, rows)), encode, workers):
                for where, outcome in outcomes:
                    self._add(where, outcome)
                advance(len(outcomes))
        self._file.flush()
        self.account.check()
        self._index = np.frombuffer(self._entries, ENTRY)
        if self.account.silent:
            self._index["prompt"] = longest_continuations(self._openings)
        self._openings.clear()

    @property
    def digest(self) -> str:
        """A hash of the rows' content. It does not depend on the file's name or format."""
        return self._content.hexdigest()

    @property
    def token_digest(self) -> str:
        """A hash of the examples' tokens, and of which tokens are scored."""
        return self._tokens.hexdigest()

    @property
    def prompts(self) -> np.ndarray:
        """For each example, a hash of its prompt. With silent rows, it is of the longest prompt in its dialogue."""
        return self._index["prompt"]

    @property
    def sources(self) -> np.ndarray:
        """For each example, the index of its source in `source_names`."""
        return self._index["source"]

    @property
    def row_numbers(self) -> np.ndarray:
        """For each example, the index of its row. Skipped rows are counted too."""
        return self._index["row"]

    def by_source(self) -> dict[str, np.ndarray]:
        """The examples of each source that has any. It is empty unless there are several sources."""
        examples = {name: np.flatnonzero(self.sources == source) for source, name in enumerate(self.source_names)}
        return {name: own for name, own in examples.items() if len(own) and len(examples) > 1}

    def subset(self, examples: np.ndarray) -> "Dataset":
        """A dataset of these examples. Its `account`, `columns`, `longest` and `largest` still cover all rows."""
        part = copy.copy(self)
        part._index = self._index[examples]
        part._tokens = xxhash.xxh3_128(self._tokens.digest() + part.row_numbers.tobytes())
        return part

    def __len__(self) -> int:
        return len(self._index)

    def __getitem__(self, index: int) -> Example:
        entry = self._index[index]
        return unpacked(os.pread(self._file.fileno(), entry["size"], entry["start"]))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def _add(self, where: str, outcome: _Stored | str) -> None:
        if isinstance(outcome, str):
            self.account.skip(where, outcome)
            return
        self.account.keep(outcome.shortened)
        self.account.templated += outcome.templated
        self.account.plain += not outcome.templated
        self.longest = max(self.longest, outcome.longest)
        self.largest = max(self.largest, outcome.nodes)
        self.account.silent += outcome.is_silent
        if outcome.openings:
            self._openings.append(outcome.openings)
        if outcome.agent_brief is not None:
            self.agent_briefs[outcome.agent_brief] += 1
        self._tokens.update(outcome.digest)
        self._entries.extend((self._file.tell(), len(outcome.example), outcome.prompt, outcome.source, outcome.row))
        self._file.write(outcome.example)

    def _hashed(self, row: Row) -> Row:
        self.columns.update(row.fields)
        self.read_by_source[row.source] += 1
        self._content.update(row_content(row))
        return row


Outcomes = list[tuple[str, _Stored | str]]
_inherited: list[Encode] = []  # a forked worker gets the encoder this way, as it cannot be pickled


def _in_chunks(rows: Iterator[tuple[int, Row]], encode: Encode, workers: int) -> Iterator[Outcomes]:
    unread = chunks(rows, CHUNK)
    yield from map(partial(_encode, encode=encode), islice(unread, BEFORE_WORKERS if workers > 1 else None))
    with ProcessPoolExecutor(workers, get_context("fork"), _start_worker, (encode,)) as pool:
        waiting: deque[Future[Outcomes]] = deque()
        for chunk in unread:
            waiting.append(pool.submit(_encode, chunk))
            if len(waiting) > 3 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _start_worker(encode: Encode) -> None:
    """Sets a worker up so that it exits when its parent does, even if the parent is killed."""

    def follow_parent() -> None:
        if parent := parent_process():
            parent.join()
        os._exit(1)

    _inherited.append(encode)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers a Ctrl-C
    threading.Thread(target=follow_parent, daemon=True).start()


def _encode(chunk: list[tuple[int, Row]], encode: Encode | None = None) -> Outcomes:
    outcomes: Outcomes = []
    for index, row in chunk:
        try:
            outcomes.append((row.where, _store(replace((encode or _inherited[0])(row), row=index), row.source)))
        except UnusableRow as reason:
            outcomes.append((row.where, str(reason)))
    return outcomes


def _store(example: Example, source: int) -> _Stored:
    sequences = sorted(example.sequences.values(), key=lambda sequence: sequence.tokens.tobytes())
    shared = [common_prefix(a.tokens, b.tokens) for a, b in pairwise(sequences)]
    lengths = [len(sequence.tokens) for sequence in sequences]
    plain = min(sequences, key=lambda sequence: sequence.preamble_length > 0)  # ORPO's preamble is the prompt itself
    prompt = plain.tokens[: min([int(plain.scored.argmax()), *shared])]
    return _Stored(
        packed(example),
        example.row,
        source,
        any(sequence.shortened for sequence in sequences),
        any(sequence.templated for sequence in sequences),
        max(lengths),
        sum(lengths) - sum(shared),
        xxhash.xxh3_64_intdigest(prompt.tobytes()),
        _digest(example),
        example.agent_brief,
        example.is_silent,
        array("Q", example.openings),
    )


def _digest(example: Example) -> bytes:
    digest = xxhash.xxh3_128()
    for sequence in example.sequences.values():
        digest.update(f"{len(sequence.tokens)} {sequence.preamble_length} {sequence.continues:d};".encode())
        digest.update(sequence.tokens.astype("<i4").tobytes() + sequence.scored.astype(bool).tobytes())
    return digest.digest()
