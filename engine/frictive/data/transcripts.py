"""Who said what: DeliData's own files, tables and JSON of speakers and texts, and lines of `Name: text`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from frictive.data.files import read_file
from frictive.data.messages import column, optional, text
from frictive.data.row import Row
from frictive.data.sources import as_rows, walk
from frictive.data.tables import column_name
from frictive.errors import UserError

SPEAKER = ("speaker", "origin", "participant", "name", "author", "from", "role")
TEXT = ("text", "original_text", "utterance", "message", "content", "value")
DIALOGUE_ID = ("dialogue_id", "group_id", "conversation_id", "session_id")
TURNS = ("turns", "messages", "dialogue", "utterances", "conversations")
COLUMNS = frozenset({*SPEAKER, *TEXT, *DIALOGUE_ID, *TURNS, "message_type"})
_TIME = r"[\[(]?\d[\d:.,/-]*:\d\d[\d.,]*(?: ?[AaPp][Mm])?[\])]?"
_SAID = re.compile(rf"\s*(?:{_TIME}[\s-]+)?([^\W_][^:\[(]{{0,39}}?)(?:\s*{_TIME})?\s*:(?!//|\d\d)\s*(.*)", re.DOTALL)


@dataclass
class Transcript:
    name: str
    task: str = ""  # "wason" or "weights", where that is known
    heading: str = ""  # what everyone sees throughout, such as the cards
    lines: list[str] = field(default_factory=list)

    def add(self, speaker: str, said: str) -> None:
        """On one line, so that no turn can pass for another's."""
        if said.strip():
            self.lines.append(" ".join(f"{speaker}: {said}".split()))

    def window(self, end: int, length: int) -> str:
        return "\n".join(filter(None, [self.heading, *self.lines[max(0, end - length) : end]]))


def read_transcripts(source: Path, renames: Mapping[str, str] = {}) -> Iterator[Transcript]:
    """A file is one dialogue, unless a column says otherwise. One with no extension is a table, as DeliData's are."""
    if not source.exists():
        raise UserError(f"{source}: no such file or folder.")
    for path in walk(source):
        name = str((path.relative_to(source) if path != source else Path(path.name)).with_suffix(""))
        if path.suffix.lower() == ".txt":
            yield _from_lines(name, path)
        else:
            read = partial(read_file, path, kind="" if path.suffix else "tsv")
            yield from _from_rows(name, as_rows(read, COLUMNS, renames))


def _from_lines(name: str, path: Path) -> Transcript:
    """A line with no speaker goes on from the one before. Above the first speaker, it is a title."""
    turns: list[list[str]] = []
    for _, record in read_file(path, (), "text"):
        if said := _SAID.match(record["line"]):
            turns.append([said[1], said[2]])
        elif turns:
            turns[-1].append(record["line"])
    if not turns:
        raise UserError(f"{path}: no line has the form `Name: what was said`.")
    transcript = Transcript(name)
    for speaker, *parts in turns:
        transcript.add(speaker, " ".join(parts))
    return transcript


def _from_rows(file: str, rows: Iterable[Row]) -> list[Transcript]:
    transcripts: dict[str, Transcript] = {}
    own = ""
    for number, row in enumerate(rows, 1):
        turns = next((row.fields[name] for name in TURNS if isinstance(row.fields.get(name), list)), None)
        # A spreadsheet often names a dialogue on its first row only.
        own = optional(row, *DIALOGUE_ID) or (own if turns is None else optional(row, "id") or str(number))
        name = file if own in ("", Path(file).name) else f"{file}:{own}"
        transcript = transcripts.setdefault(name, Transcript(name))
        for turn in [row] if turns is None else (_as_row(row.where, one) for one in turns):
            _add(transcript, turn)
    return list(transcripts.values())


def _as_row(where: str, turn: object) -> Row:
    if not isinstance(turn, dict):
        raise UserError(f"{where}: a turn must be an object with a speaker and a text, not {turn!r:.60}.")
    return Row(where, {column_name(name): value for name, value in turn.items()})


def _add(transcript: Transcript, row: Row) -> None:
    speaker, said = text(row, *SPEAKER).strip(), text(row, *TEXT).strip()
    if "message_type" in row.fields and column(row, *TEXT) == "original_text":  # DeliData
        if (kind := optional(row, "message_type").upper()) == "INITIAL":
            transcript.task, transcript.heading = "wason", f"Cards: {', '.join(said.rpartition('&&')[2].split(','))}"
        if kind != "MESSAGE":  # a submission is private
            return
        if "''" in said and re.fullmatch(r"'(?:[^']|'')*'", said):
            said = said[1:-1].replace("''", "'")
    if said and not speaker:
        raise UserError(f"{row.where}: this turn has no speaker.")
    transcript.add(speaker, said)
