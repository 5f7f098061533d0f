import json
from pathlib import Path

import pytest

from frictive.data.reading.transcripts import read_transcripts, summary
from frictive.errors import UserError

LINES = ["Ana: It's E, at 10:30.", "Ben Li: Why: the 4?"]
TURNS = [{"speaker": "Ana", "text": "It's E, at 10:30."}, {"Speaker": "Ben Li", "Text": "Why: the 4?"}]
FILES = {
    "plain.txt": "Ana: It's E, at 10:30.\nBen Li: Why: the 4?",
    "timed.TXT": "\ufeffMonday meeting\r\n\r\n[00:01] Ana: It's E,\r\nat 10:30.\r\nBen Li (00:02:10): Why: the 4?\r\n",
    "noted.txt": "Date: 12 March\n**Ana:** It's E, at 10:30.\nBen Li (teacher):Why: the 4?",
    "chat.txt": "[12/03/2024, 10:01:02] Ana: It's E, at 10:30.\n2024-03-12 10:02 - Ben Li [laughs]: Why: the 4?",
    "headed.txt": "Ana  0:03\nIt's E, at 10:30.\n\n[10:01 AM] Ben Li\nWhy: the 4?",
    "coloured.txt": "\x1b[1;32mAna:\x1b[0m It's E, at 10:30.\n\x1b[34mBen Li\x1b[m: Why: the 4?",
    "wide.txt": "Ana：It's E, at 10:30.\nBen Li ： Why: the 4?",
    "bullets.txt": "- Ana: It's E, at 10:30.\n- Ben Li: Why: the 4?",
    "numbered.txt": "1. [Ana]: It's E, at 10:30.\n2. <b>Ben\u00a0Li:</b> Why: the 4?",
    "irc.txt": "10:01 <Ana> It's E, at 10:30.\n10:02 <Ben Li> Why: the 4?",
    "phone.txt": "\u200e[3/12/24, 9:01\u202fAM] ~ Ana: It's E, at 10:30.\n3/12/24, 10:02 a.m. - Ben Li: Why: the 4?",
    "srt.txt": "1\n00:00:01,000 --> 00:00:02,000\nAna: It's E,\n\n2\n00:00:02,000 --> 00:00:03,000\nat 10:30.\n\n"
    "3\n00:00:03,000 --> 00:00:04,500\nBen Li: Why: the 4?",
    "vtt.txt": "WEBVTT\n\n00:01.000 --> 00:02.000\nAna: It's E, at 10:30.\n\n"
    "00:03.000 --> 00:04.000 align:start\nBen Li: Why: the 4?",
    "soft-break.txt": "Ana: It's E, at 10:30.\vBen Li: Why: the 4?",
    "wrapped-under-headings.txt": "Ana 0:03\nIt's E,\nat 10:30.\nBen Li 0:09\nWhy: the 4?",
    "two-text-columns.csv": 'speaker,text,message\nAna,"It\'s E, at 10:30.",\nBen Li,,Why: the 4?\n',
    "indented.json": json.dumps({"turns": TURNS}, indent=2),
    "sheet.csv": "Our chat\n\nSpeaker;Utterance\nAna;It's E, at 10:30.\n;\nBen Li;Why: the 4?\n",
    "turns.jsonl": "\n".join(map(json.dumps, TURNS)),
    "whole.json": json.dumps([{"turns": TURNS}]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_turns(name):
    Path(name).write_text(FILES[name])
    assert [one.lines for one in read_transcripts(Path(name))] == [LINES]


def read(text):
    Path("a.txt").write_text(text)
    [transcript] = read_transcripts("a.txt")
    return transcript


@pytest.mark.parametrize(
    "name",
    [
        "Okafor, Chidi",
        "Maria de la Cruz Lopez",
        "Dr. Jean-Luc van der Berg III",
        "DEPUTY HEAD OF THE RESEARCH TEAM",
        "Ana & Ben",
        "Speaker #2",
        "Speaker two",
        "cy_92",
        "@cy",
        "cy@example.org",
        "+44 7700 900123",
        "Cy 🙂",
        "So Yeon",
        "王小明",
        "अनीता शर्मा",
        "???",
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_a_speaker_who_speaks_once_keeps_the_turn(name, place):
    lines = ["Ana: One.", "Ben: Two."]
    lines.insert(place, f"{name}: Mine.")
    assert read("\n".join(lines)).lines == lines


@pytest.mark.parametrize("name", ["the woman in the red coat", "Subject", "will", "アレクサンドラ"])
def test_a_label_that_recurs_is_a_speaker(name):
    lines = [f"{name}: One.", "Ben: Two.", f"{name}: Three."]
    assert read("\n".join(lines)).lines == lines


@pytest.mark.parametrize(
    "line",
    [
        "The problem is: we have no 7.",
        "and the thing that I keep coming back to is this: why?",
        "See https://example.org at 10:30 or later",
        "[Laughs] Yes.",
        "<laughs> Yes.",
        "- red: 10 grams",
        "  Two options: E or 7.",
        "Time: ten minutes.",
    ],
)
def test_a_line_without_a_speaker_goes_on_from_the_one_above(line):
    assert read(f"Ana: One.\n{line}\nBen: Two.").lines == [f"Ana: One. {line.strip()}", "Ben: Two."]


@pytest.mark.parametrize(
    "line",
    [
        "the woman in the red coat: Mine.",
        "Two options: E or 7.",
        "Ben - are you there?",
        "Cy\tMine.",
        "[Ben] Mine.",
        "<Cy> Mine.",
        "- Cy: Mine.",
        "Cy 0:12",
        "Ben",
        "我觉得问题在这里：没有七。",
    ],
)
def test_a_line_that_may_or_may_not_name_a_speaker_is_refused(line):
    with pytest.raises(UserError, match=r"a\.txt, line 2: it is not clear whether"):
        read(f"Ana: One.\n{line}\nBen: Two.")


def test_colons_under_headings_start_no_turn():
    assert read("Ana 0:03\nRed: 10\nBlue: 10\nGreen: 20\nBen 0:09\nNo.").lines == [
        "Ana: Red: 10 Blue: 10 Green: 20",
        "Ben: No.",
    ]


def test_every_line_that_is_no_turn_is_counted():
    assert summary([read("Monday\nDate: 12 March\nLi, Ben: One,\nand two.\nAna:\nLi, Ben: Three.")]).split("\n  ") == [
        "2 turns, by Li, Ben",
        "2 line(s) left out, as a title above the first speaker (first at a.txt, line 1: 'Monday')",
        "1 line(s) joined to the turn above, as they name no speaker (first at a.txt, line 4)",
        "1 line(s) left out, as nothing is said in them (first at a.txt, line 5)",
    ]


def test_files_of_one_name_are_different_dialogues():
    for name in ("x/a.txt", "y/a.txt", "y/a.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(FILES["plain.txt" if name.endswith("txt") else "sheet.csv"])
    assert [transcript.name for transcript in read_transcripts(("x", "y"))] == ["x/a", "y/a.csv", "y/a.txt"]


def test_delidata_gives_its_cards_and_its_messages_unquoted_and_keeps_submissions_private():
    rows = [
        ("group_id", "message_type", "origin", "original_text"),
        ("g1", "INITIAL", "SYSTEM", "Ana,SYSTEM&&2,7,V,A"),
        ("g1", "MESSAGE", "Ana", "'It''s E, at 10:30.'"),
        ("g1", "SUBMIT", "Ana", "7,A"),
        ("g1", "MESSAGE", "Ben Li", "Why: the 4?"),
    ]
    Path("g1").write_text("\n".join(map("\t".join, rows)))
    [one] = read_transcripts(Path("g1"))
    assert (one.name, one.task, one.heading, one.lines) == ("g1", "wason", "Cards: 2, 7, V, A", LINES)


def test_one_id_in_two_files_is_two_dialogues_and_a_blank_id_goes_on():
    Path("in").mkdir()
    for name in "ab":
        Path(f"in/{name}.csv").write_text("dialogue,who,text\n1,A,x\n,B,y\n2,A,z\n")
    found = read_transcripts(Path("in"), {"speaker": "who"})
    assert {one.name: len(one.lines) for one in found} == {"a:1": 2, "a:2": 1, "b:1": 2, "b:2": 1}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "just prose", "Name: what"),
        ("a.csv", "speaker,text\n,hi", "line 2.*no speaker"),
        ("a.jsonl", '{"text": "x"}', "speaker=NAME"),
        ("a.csv", "speaker,text", "no rows"),
        ("a.jsonl", '{"turns": [{"speaker": "A", "text": "x", "Text": "y"}]}', "'text' appears twice"),
    ],
)
def test_what_is_no_transcript_is_refused_with_its_cause(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=cause):
        list(read_transcripts(Path(name)))
