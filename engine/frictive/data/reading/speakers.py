"""Finds who speaks on each line of a plain-text transcript. A line that could be read in two ways is refused."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from frictive.data.reading.files import read_file
from frictive.errors import UserError

TITLE = "left out, as a title above the first speaker"
EMPTY = "left out, as nothing is said in them"
CUE = "left out, as the number or times of a subtitle"
CONTINUED = "joined to the turn above, as they name no speaker"

COLOUR_CODE = re.compile(r"\x1b\[[0-9;:?]*[A-Za-z]|\x1b\(B")
_MARKUP = re.compile(r"[\u200b\u200e\u200f\u202a-\u202e\u2066-\u2069\ufeff]|</?(?:b|strong|font)(?: [^<>]{0,80})?>")
_CLOCK = r"(?:\d[\d./-]{1,12}(?:,?\s|T))?\d\d?:\d\d(?::\d\d)?(?:[.,]\d{1,9})?(?:\s?[AaPp]\.?[Mm]\b\.?|Z)?"
_TIME = rf"[\[(]?{_CLOCK}(?:\s?(?:-->|[-–])\s?{_CLOCK})?[\])]?"
_CUE_TIMES = re.compile(rf"{_CLOCK} ?--> ?{_CLOCK}(?: [a-z]+:\S+)*")  # as in SRT and WebVTT
_START = re.compile(rf"(?P<bullet>(?:[-–—•*]|\d{{1,5}}[.)])\s+|>+\s*)?(?P<time>{_TIME}(?:[\s|–—-]+|(?<=[\])])))?")
# The colon of a time, of a URL, or inside brackets does not end a label.
_LABEL = r"(?:\([^()]{0,80}\)|\[[^\[\]]{0,80}\]|(?<=\d):(?=\d)|[^:：(\[]){1,120}?"
_INLINE = re.compile(rf"(?P<label>{_LABEL})(?::(?!//|(?<=\d:)\d)|：)\**\s*(?P<said>.*)")
_ANGLED = re.compile(r"<(?P<label>[^<>/]{1,60})>\s+(?P<said>.*)")
_HEADING = re.compile(rf"(?P<label>[^:：]{{1,120}}?)[\s,|–—-]+{_TIME}\**")
_AFTER_NAME = re.compile(rf"(?:[\s,|–—-]+{_TIME}|\s*\([^()]*\)|\s*\[[^\[\]]*\]|\s*（[^（）]*）)+$")
_OTHER_SEPARATOR = re.compile(r"(?P<label>[^:：]{1,60}?)(?:\t| [-–—|] |> |[﹕︰∶꞉])\s*\S")
_LEADING_WORDS = re.compile(r"(?P<label>[^:：]{1,80}?)(?:[\]】;]|$)")

_FRONT_MATTER = re.compile(
    r"(?:\b(?:title|date|time|participants|attendees|present|absent|location|subject|topic|meeting|agenda|duration"
    r"|transcript|minutes|recorded|recording|speakers|notes)\b ?)+"
)
_PARTICLE = re.compile(
    r"(?:d[aeiou]s?|de[lnr]|della|v[ao]n|te[nr]|l[aeo]s?|[ae]l|bint?|ibn|[ey]|zu|of|and|the|to|from)"
)
_SENTENCE_WORD = re.compile(  # English words that a sentence has and a name seldom does
    r"(?:i|we|you|he|she|it|they|is|are|was|were|be|has|have|had|do|does|did|can|will|would|should|that|this|these"
    r"|what|which|why|how|here|there|so|but|because|if|then|said|says|like|follows|example)(?:['’]\w+)?,?"
)
_SENTENCE_END = re.compile(r"\w[?!]|[。？！]")
_LONGEST_NAME = 12  # words
_LABEL_REACH = 200  # characters at the start of a line


@dataclass
class SpeakerTurn:
    where: str
    speaker: str
    said: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Line:
    where: str
    text: str
    is_indented: bool
    # inline is `Name: text`, and angled is `<Name> text`. A heading is a name and a time, above the text.
    # The rest start no turn: other is `Name - text`, and bare is `[Name] text` or a name alone.
    form: Literal["inline", "angled", "heading", "other", "bare", "plain"] = "plain"
    label: str = ""
    said: str = ""
    has_time: bool = False
    has_bullet: bool = False

    @property
    def key(self) -> str:
        return self.label.casefold()


def read_turns(path: Path) -> tuple[list[SpeakerTurn], list[tuple[str, str]]]:
    """The turns; and for each line that starts none, what became of it and where it is."""
    lines = [
        _parse(row.where, text)
        for row in read_file(path, (), "text")
        for text in COLOUR_CODE.sub("", row.fields["line"]).splitlines()
        if text.strip()
    ]
    cues = _cue_indices(lines)
    notes = [(CUE, lines[index].where) for index in sorted(cues)]
    lines = [line for index, line in enumerate(lines) if index not in cues]
    layout = _Layout(lines)
    if not layout.speakers:
        raise UserError(f"{path}: no line has the form `Name: what was said`.")
    turns: list[SpeakerTurn] = []
    for line in lines:
        if layout.starts_turn(line, is_above_turns=not turns):
            turns.append(SpeakerTurn(line.where, line.label, [line.said]))
        elif turns:
            turns[-1].said.append(line.text)
            notes.append((CONTINUED, line.where))
        else:
            notes.append((TITLE, f"{line.where}: {line.text[:60]!r}"))
    notes += [(EMPTY, turn.where) for turn in turns if not any(turn.said)]
    return turns, notes


def _cue_indices(lines: list[_Line]) -> set[int]:
    """The lines that hold a subtitle's times. If a number stands above each of them, those lines too."""
    times = [index for index, line in enumerate(lines) if _CUE_TIMES.fullmatch(line.text)]
    is_numbered = all(index > 0 and lines[index - 1].text.isdecimal() for index in times)
    return {*times, *(index - 1 for index in times if is_numbered)}


class _Layout:
    """How a file marks its turns, and who speaks in it."""

    def __init__(self, lines: list[_Line]) -> None:
        labelled = [line for line in lines if line.form in ("inline", "angled", "heading")]
        self._counts = Counter(line.key for line in labelled)
        self._is_lower_case = all(line.label == line.label.lower() for line in labelled)
        named = [line for line in labelled if self._is_name(line) and not self._is_front_matter(line)]
        self._form = self._usual_form(named)
        named = [line for line in named if line.form == self._form]
        self._has_bullets = bool(named) and named[0].has_bullet
        self._has_indents = bool(named) and named[0].is_indented
        self.speakers = {line.key for line in named if self._has_bullets or not line.has_bullet}

    def starts_turn(self, line: _Line, is_above_turns: bool) -> bool:
        if line.form == "plain" or self._is_front_matter(line):
            return False
        is_known = line.key in self.speakers
        if is_known and line.form in (self._form, "heading"):
            return True
        hangs_under_a_turn = line.is_indented and not self._has_indents
        if is_known or (self._may_be_a_speaker(line, is_above_turns) and not hangs_under_a_turn):
            raise UserError(
                f"{line.where}: it is not clear whether {line.label!r} is a speaker. If so, write the name with "
                "capitals, in the form of the other turns. If not, join this line to the one above, or remove it."
            )
        return False

    def _usual_form(self, named: list[_Line]) -> str:
        counts = Counter[str](line.form for line in named)
        recurring = sum(line.form == "inline" and self._counts[line.key] > 1 for line in named)
        if counts["heading"] > max(1, recurring) and named[0].form == "heading":  # however many colons the text has
            return "heading"
        return max(("inline", "angled", "heading"), key=lambda form: counts[form])

    def _is_front_matter(self, line: _Line) -> bool:
        is_a_person = line.key == "subject" and self._counts[line.key] > 1  # as in an experiment
        return bool(_FRONT_MATTER.fullmatch(line.key)) and not is_a_person

    def _is_name(self, line: _Line) -> bool:
        if _looks_like_a_name(line.label):
            return True
        if _is_prose(line.label):
            return False
        if line.form == "heading":  # "at 10:30" ends many a sentence
            return self._counts[line.key] > 1 and not re.search(r"\b(?:at|by|until|around|about)$", line.key)
        if _SENTENCE_WORD.fullmatch(line.key):  # "will:" may be a person, and "because:" is not
            return self._counts[line.key] > 1
        is_short = len(line.label.split()) <= (4 if self._is_lower_case else 1) and not _is_long_ideographic(line.label)
        return is_short or line.has_time or self._counts[line.key] > 1

    def _may_be_a_speaker(self, line: _Line, is_above_turns: bool) -> bool:
        """For a label that is not one of the file's speakers."""
        if line.form == "inline" and self._form == "heading":
            return line.has_time
        if line.form == "inline" and not line.has_bullet:
            return not _is_prose(line.label) or line.has_time or self._counts[line.key] > 1
        if line.form == "bare":  # such as "[Laughs] Yes."
            return False
        return _looks_like_a_name(line.label) and not (is_above_turns and line.form != "inline")


def _parse(where: str, text: str) -> _Line:
    line = _Line(where, text.strip(), is_indented=text[0].isspace())
    rest = _MARKUP.sub("", text[:_LABEL_REACH]).lstrip() + text[_LABEL_REACH:]
    start = _START.match(rest)
    assert start  # all of it is optional
    line = replace(line, has_time=bool(start["time"]), has_bullet=bool(start["bullet"]))
    rest = rest[start.end() :].strip()
    if (found := _ANGLED.fullmatch(rest)) and _name_in(found["label"]):
        return replace(line, form="angled", label=_name_in(found["label"]), said=found["said"])
    if (found := _INLINE.fullmatch(rest)) and _name_in(found["label"]):
        has_time = line.has_time or bool(re.search(_CLOCK, found["label"]))
        return replace(line, form="inline", label=_name_in(found["label"]), said=found["said"], has_time=has_time)
    if len(rest) <= _LABEL_REACH and (found := _HEADING.fullmatch(rest)) and _name_in(found["label"]):
        return replace(line, form="heading", label=_name_in(found["label"]))
    if (found := _OTHER_SEPARATOR.match(rest)) and _name_in(found["label"]):
        return replace(line, form="other", label=_name_in(found["label"]))
    if (found := _LEADING_WORDS.match(rest)) and _name_in(found["label"]):
        is_heading = line.has_time and found.end() == len(rest) and not rest.endswith((".", ","))
        return replace(line, form="heading" if is_heading else "bare", label=_name_in(found["label"]))
    return line


def _name_in(label: str) -> str:
    """The label without emphasis, brackets, a time or an aside such as "(laughs)"; "" if it holds no word."""
    label = " ".join(label.split()).strip("* ")
    name = (_AFTER_NAME.sub("", label) or label).strip('*_`#~"“”[]【】<> ')
    return name if re.search(r"[^\W_]|^\?+$", name) or any(unicodedata.category(c) == "So" for c in name) else ""


def _looks_like_a_name(label: str) -> bool:
    """Whether every word has a capital, or is one that names hold without it, as in "Ana de la Cruz"."""
    words = [word for word in label.split() if not _PARTICLE.fullmatch(word)]
    if not 0 < len(words) <= _LONGEST_NAME or _is_long_ideographic(label) or _SENTENCE_END.search(label):
        return False
    if label.lower() == label.upper() or label.isupper():  # capitals say nothing here
        return len(words) <= 4 or (label.isupper() and not _is_prose(label))
    is_role = len(words) <= 4 and re.search(r"\b(?:speaker|participant)\b", label.lower()) and not _is_prose(label)
    return bool(is_role) or not any(word.islower() for word in words)


def _is_long_ideographic(label: str) -> bool:
    """In a script without spaces, a whole sentence would pass for one word."""
    return sum(unicodedata.east_asian_width(character) == "W" for character in label) > 5


def _is_prose(label: str) -> bool:
    words = label.lower().split()
    if len(words) > _LONGEST_NAME or _SENTENCE_END.search(label):
        return True
    return len(words) > 1 and any(map(_SENTENCE_WORD.fullmatch, words))
