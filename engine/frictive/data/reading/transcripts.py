"""Who said what: DeliData's own files, tables and JSON of speakers and texts, and lines of `Name: text`."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from frictive.data import friction
from frictive.data.chat.messages import column, optional, text
from frictive.data.reading.files import EXTENSION, read_file
from frictive.data.reading.folders import data_files
from frictive.data.reading.sources import restored, under_our_names
from frictive.data.reading.speakers import COLOUR_CODE, EMPTY, read_turns
from frictive.data.reading.tables import column_names
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.options import InMemory, Sources, each_source
from frictive.plurals import counted

SPEAKER = ("speaker", "origin", "participant", "name", "author", "from", "role")
TEXT = ("text", "original_text", "utterance", "message", "content", "value")
DIALOGUE_ID = ("dialogue_id", "group_id", "conversation_id", "session_id")
TURNS = ("turns", "messages", "dialogue", "utterances", "conversations")
GROUPING = (*DIALOGUE_ID, "dialogue", "conversation", "session", "group")
COLUMNS = frozenset({*SPEAKER, *TEXT, *GROUPING, *TURNS, "message_type"})


@dataclass
class Transcript:
    name: str
    task: str = ""  # "wason" or "weights", where that is known
    heading: str = ""  # what everyone sees throughout, such as the cards
    lines: list[str] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(
        default_factory=list
    )  # for lines that are no turn: what became of each, and where
    probing: dict[int, bool] = field(default_factory=dict)  # by line: whether DeliData's annotators call it probing

    def add(self, speaker: str, said: str) -> None:
        """On one line, so that no turn can pass for another's."""
        if said.strip():
            self.lines.append(" ".join(f"{speaker}: {said}".split()))

    def window(self, end: int, length: int) -> str:
        return "\n".join(filter(None, [self.heading, *self.lines[max(0, end - length) : end]]))


def read_transcripts(sources: Sources | Path, renames: Mapping[str, str] = {}) -> Iterator[Transcript]:
    """A file is one dialogue, unless a column says otherwise. One with no extension is a table, as DeliData's are."""
    roots = [sources] if isinstance(sources, Path) else [Path(source) for source in each_source(sources)]
    files: list[tuple[str, Path]] = []
    for root in roots:
        if not root.exists():
            raise UserError(f"{root}: no such file or folder.")
        if not (paths := data_files(root)):
            raise UserError(f"{root}: there are no transcripts in this folder.")
        for path in paths:
            shown = path if len(roots) > 1 else path.relative_to(root if path != root else root.parent)
            files.append((str(shown.with_suffix("")), path))
    namesakes = Counter(name for name, _ in files)
    for stem, path in files:
        name = stem + path.suffix if namesakes[stem] > 1 else stem
        if path.suffix.lower() == ".txt":
            yield _from_lines(name, path)
            continue
        read = partial(read_file, path, kind=_kind(path))
        transcripts = _from_rows(name, map(restored, under_our_names([read], COLUMNS, renames)))
        if not transcripts:
            raise UserError(f"{path}: there are no rows in it.")
        yield from transcripts


def holds_transcripts(sources: Sources, renames: Mapping[str, str] = {}) -> bool:
    """For a command that also takes rows, each with a dialogue. The first row of the first source tells."""
    source = each_source(sources)[0]
    if isinstance(source, InMemory) or not Path(source).exists():
        return False
    paths = data_files(Path(source))
    tables = [path for path in paths if EXTENSION.search(path.name) or path.is_dir()]
    if not tables:
        return bool(paths) and all(path.suffix.lower() in ("", ".txt") for path in paths)
    if tables[0].is_dir():  # a saved data set
        return False
    row = next(read_file(tables[0], {*COLUMNS, *friction.COLUMNS, *renames.values()}, _kind(tables[0])), None)
    names = {*column_names(row.where, list(row.fields)), *renames} if row else set()
    has_turns = not names.isdisjoint(TURNS) or not (names.isdisjoint(SPEAKER) or names.isdisjoint(TEXT))
    return has_turns and names.isdisjoint((*friction.DIALOGUE, "chosen", friction.INTERVENE))


def _kind(path: Path) -> str:
    return {"": "tsv", ".json": "object"}.get(path.suffix.lower(), "")


def summary(transcripts: Sequence[Transcript]) -> str:
    """Who speaks, and what became of every line that is not a turn."""
    speakers = Counter(line.partition(": ")[0] for transcript in transcripts for line in transcript.lines)
    lines = [f"{counted(speakers.total(), 'turn')}, by {'; '.join(name for name, _ in speakers.most_common()):.300}"]
    locations: dict[str, list[str]] = {}
    for transcript in transcripts:
        for what, where in transcript.notes:
            locations.setdefault(what, []).append(where)
        if len(transcript.lines) == 1:
            locations.setdefault("left out, as a dialogue needs two turns", []).append(transcript.name)
    lines += [f"{len(where)} line(s) {what} (first at {where[0]})" for what, where in locations.items()]
    return "\n  ".join(lines)


def _from_lines(name: str, path: Path) -> Transcript:
    turns, notes = read_turns(path)
    transcript = Transcript(name, notes=notes)
    for turn in turns:
        transcript.add(turn.speaker, " ".join(turn.said))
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
    fields = dict(zip(column_names(where, list(turn)), turn.values(), strict=True)) if isinstance(turn, dict) else {}
    if not (fields.keys() & SPEAKER and fields.keys() & TEXT):
        raise UserError(f"{where}: a turn in a list must have the keys 'speaker' and 'text', unlike {turn!r:.60}.")
    return Row(where, fields)


def _add(transcript: Transcript, row: Row) -> None:
    speaker = COLOUR_CODE.sub("", text(row, *SPEAKER)).strip()
    said = COLOUR_CODE.sub("", text(row, *TEXT).strip() or optional(row, *TEXT))
    if "message_type" in row.fields and column(row, *TEXT) == "original_text":  # DeliData
        if (kind := optional(row, "message_type").upper()) == "INITIAL":
            transcript.task = "wason"
            transcript.heading = f"Cards: {', '.join(said.rpartition('&&')[2].split(','))}"
            return
        if kind != "MESSAGE":  # a submission is private
            transcript.notes.append((f"left out, as their message_type is {kind or 'empty'}", row.where))
            return
        if "''" in said and re.fullmatch(r"'(?:[^']|'')*'", said):
            said = said[1:-1].replace("''", "'")
        if said.strip() and "annotation_type" in row.fields:
            transcript.probing[len(transcript.lines)] = optional(row, "annotation_type").lower().startswith("probing")
    if said and not speaker:
        raise UserError(f"{row.where}: this turn has no speaker.")
    if not said.strip():
        transcript.notes.append((EMPTY, row.where))
    transcript.add(speaker, said)
