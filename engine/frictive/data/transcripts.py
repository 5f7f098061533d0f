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
GROUPING = (*DIALOGUE_ID, "dialogue", "conversation", "session", "group")
COLUMNS = frozenset({*SPEAKER, *TEXT, *GROUPING, *TURNS, "message_type"})
FRONT_MATTER = {
    "title",
    "date",
    "time",
    "participants",
    "attendees",
    "present",
    "location",
    "subject",
    "topic",
    "meeting",
}
_TIME = r"[\[(]?(?:\d[\d./-]+,? )?\d\d?:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?[AaPp][Mm])?[\])]?"
_NAME = r"\**([^\W_][\w.'’-]*(?: [\w.'’-]+){0,3}?)\**"  # of up to four words
_ASIDE = r"(?:\s*(?:\([^()]*\)|\[[^\[\]]*\]))?"
_SAID = re.compile(rf"(?:{_TIME}[\s-]+)?{_NAME}(?:\s+{_TIME})?{_ASIDE}\s*:(?!//|(?<=\d:)\d)\**\s*(.*)")
_HEADING = re.compile(rf"{_TIME}\s+{_NAME}|{_NAME}\s+{_TIME}")  # a name and a time, above what was said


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
            read = partial(read_file, path, kind={"": "tsv", ".json": "object"}.get(path.suffix.lower(), ""))
            yield from _from_rows(name, as_rows(read, COLUMNS, renames))


def _from_lines(name: str, path: Path) -> Transcript:
    """A line with no speaker goes on from the one before. Above the first speaker, it is a title."""
    lines = [record["line"].strip() for _, record in read_file(path, (), "text")]
    headings, inline = ([pattern.fullmatch(line) for line in lines] for pattern in (_HEADING, _SAID))
    has_headings = sum(map(bool, headings)) > sum(map(bool, inline))
    turns: list[list[str]] = []
    for line, found in zip(lines, headings if has_headings else inline, strict=True):
        if found and (turns or (found[1] or "").lower() not in FRONT_MATTER):
            turns.append([part for part in found.groups() if part])
        elif turns:
            turns[-1].append(line)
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
        if turns := next((name for name in TURNS if isinstance(row.fields.get(name), list)), None):
            name = f"{file}:{optional(row, *DIALOGUE_ID, 'id') or number}"
            name += f"#{number}" * (name in transcripts)
            transcripts[name] = Transcript(name)
            for turn in row.fields[turns]:
                _add(transcripts[name], _as_row(row.where, turn))
        else:
            own = optional(row, *GROUPING) or own  # a spreadsheet often names a dialogue on its first row only
            name = file if own in ("", Path(file).name) else f"{file}:{own}"
            _add(transcripts.setdefault(name, Transcript(name)), row)
    return list(transcripts.values())


def _as_row(where: str, turn: object) -> Row:
    fields = {column_name(name): value for name, value in turn.items()} if isinstance(turn, dict) else {}
    if not (fields.keys() & SPEAKER and fields.keys() & TEXT):
        raise UserError(f"{where}: a turn in a list must have the keys 'speaker' and 'text', unlike {turn!r:.60}.")
    return Row(where, fields)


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
