"""Which rows `--held-out` sets aside. It depends on their text and the seed, and not on the model or the method."""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import dropwhile, takewhile
from os.path import commonprefix

import numpy as np
import xxhash

from frictive.data import forms, friction
from frictive.data.chat.dialects import Message
from frictive.data.chat.messages import optional
from frictive.data.reading.sources import restored, row_content
from frictive.data.reading.transcripts import DIALOGUE_ID
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError

PASSAGE = 3  # sentences. Two dialogues may well share fewer by chance.
SENTENCE_END = re.compile(r"\n|(?<=[.?!])\s")


def held_out(stored_rows: Iterable[Row], share: float, seed: int) -> np.ndarray:
    """Whether each row is held out. Each source gives about `share` of its rows, in whole dialogues, never all."""
    dialogues = _Dialogues()
    for row in stored_rows:
        dialogues.add(row)
    names = dialogues.names()
    groups: dict[int, Counter[int]] = defaultdict(Counter)  # each dialogue's rows in each source
    for name, source in zip(names, dialogues.sources, strict=True):
        groups[name][source] += 1
    shuffled = sorted(groups, key=lambda name: _hash(f"{seed} {name}"))
    chosen = _choose({name: groups[name] for name in shuffled}, Counter(dialogues.sources), share)
    return np.array([name in chosen for name in names])


def dialogue_names(rows: Iterable[Row]) -> list[int]:
    """For each row, a number that it shares with the other rows of its dialogue."""
    dialogues = _Dialogues()
    for row in rows:
        dialogues.add(row)
    return dialogues.names()


class _Dialogues:
    """Groups the rows that must stay on one side.

    Two rows belong together if they have the same first prompt, or the same dialogue id, or if one goes on from the
    passage with which the other's prompt ends, as the windows of a transcript do.
    """

    def __init__(self) -> None:
        self.sources = array("I")
        self._sentences: list[array] = []  # for each row, a hash of each
        self._openings = array("Q")
        self._parents = array("q")  # a union-find forest of the rows
        self._first_with: dict[int, int] = {}  # by the hash of an opening or an id

    def names(self) -> list[int]:
        """For each row, a number that names its group."""
        self._join_windows()
        return [self._openings[self._root(row)] for row in range(len(self._parents))]

    def add(self, row: Row) -> None:
        number = len(self._parents)
        turns = [turn for turn in _turns(restored(row)) if turn["role"] not in ("system", "developer")]
        asked = takewhile(_is_user, dropwhile(lambda turn: not _is_user(turn), turns))
        opening = _hash(" ".join(_sentences(asked)) or row_content(row).decode())
        self._parents.append(number)
        self.sources.append(row.source)
        self._openings.append(opening)
        self._sentences.append(array("Q", map(_hash, _sentences(turns))))
        scopes = dict.fromkeys(DIALOGUE_ID, "any") | {"id": str(row.source)}  # two files may both count from 0
        ids = [(scope, row.fields.get(name)) for name, scope in scopes.items()]
        for key in (opening, *(_hash(f"\n{scope} {value}") for scope, value in ids if value not in (None, ""))):
            self._join(number, self._first_with.setdefault(key, number))

    def _join_windows(self) -> None:
        dialogues = list(self._without_footers())
        endings: dict[bytes, list[int]] = defaultdict(list)
        for row, sentences in enumerate(dialogues):
            endings[sentences[-PASSAGE:].tobytes()].append(row)
        for row, sentences in enumerate(dialogues):
            for end in range(1, len(sentences)):
                ending_here = endings.get(sentences[max(0, end - PASSAGE) : end].tobytes(), [])
                for other in ending_here:
                    self._join(row, other)
                del ending_here[1:]  # they are one group now

    def _without_footers(self) -> Iterator[array]:
        """What ends every prompt of a source, such as a question about the transcript, hides where a window ends."""
        footers: dict[int, list[int]] = {}  # backwards
        for source, sentences in zip(self.sources, self._sentences, strict=True):
            backwards = sentences[:0:-1].tolist()
            footers[source] = list(commonprefix([footers.get(source, backwards), backwards]))
        for source, sentences in zip(self.sources, self._sentences, strict=True):
            yield sentences[: len(sentences) - len(footers[source])]

    def _root(self, row: int) -> int:
        parents = self._parents
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    def _join(self, row: int, other: int) -> None:
        """The root has the group's least opening, so that it names the group in whatever order the rows come."""
        first, second = sorted((self._root(row), self._root(other)), key=self._openings.__getitem__)
        self._parents[second] = first


def _choose(groups: dict[int, Counter[int]], sizes: Counter[int], share: float) -> set[int]:
    """Takes, in order, each group that brings the sources nearer to their shares."""
    chosen = set()
    held: Counter[int] = Counter()

    def take_if_rows_remain(name: int) -> None:
        if all(held[source] + count < sizes[source] for source, count in groups[name].items()):
            chosen.add(name)
            held.update(groups[name])

    for name, counts in groups.items():
        lacking = {source: share * sizes[source] - held[source] for source in counts}
        if sum(abs(lacking[source] - count) - abs(lacking[source]) for source, count in counts.items()) < 0:
            take_if_rows_remain(name)
    for name in sorted(groups, key=lambda name: groups[name].total()):  # a small source still gives its smallest
        if not all(held[source] for source in groups[name]):
            take_if_rows_remain(name)
    return chosen


def _turns(row: Row) -> list[Message]:
    """What comes before the row's last reply, or all of a document. Nothing, if it has no text that we know of."""
    readers = (
        lambda: forms.conversation_in_chosen(row)[:-1],
        lambda: forms.prompt(row),
        lambda: friction.dialogue(row),
        lambda: forms.pair(row).prompt,
        lambda: optional(row, "text", "chosen"),
    )
    for read in readers:
        with suppress(UnusableRow, UserError):
            if found := read():
                if isinstance(found, str):
                    return forms.transcript_turns(found) or [{"role": "user", "content": found}]
                return found if isinstance(found, list) else found.messages
    return []


def _is_user(turn: Message) -> bool:
    return turn["role"] == "user"


def _sentences(turns: Iterable[Message]) -> list[str]:
    """Without case or spacing."""
    pieces = (piece for turn in turns for piece in SENTENCE_END.split(turn["content"]))
    return [" ".join(words) for piece in pieces if (words := piece.casefold().split())]


def _hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
