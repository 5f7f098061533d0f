import json
from pathlib import Path

import pytest

from frictive.data.transcripts import read_transcripts
from frictive.errors import UserError

LINES = ["Ana: It's E, at 10:30.", "Ben Li: Why: the 4?"]
TURNS = [{"speaker": "Ana", "text": "It's E, at 10:30."}, {"Speaker": "Ben Li", "Text": "Why: the 4?"}]
FILES = {
    "plain.txt": "Ana: It's E, at 10:30.\nBen Li: Why: the 4?",
    "timed.TXT": "\ufeffMonday meeting\r\n\r\n[00:01] Ana: It's E,\r\nat 10:30.\r\nBen Li (00:02:10): Why: the 4?\r\n",
    "noted.txt": "Date: 12 March\n**Ana:** It's E, at 10:30.\nBen Li (teacher):Why: the 4?",
    "chat.txt": "[12/03/2024, 10:01:02] Ana: It's E, at 10:30.\n2024-03-12 10:02 - Ben Li [laughs]: Why: the 4?",
    "headed.txt": "Ana  0:03\nIt's E, at 10:30.\n\n[10:01 AM] Ben Li\nWhy: the 4?",
    "indented.json": json.dumps({"turns": TURNS}, indent=2),
    "sheet.csv": "Our chat\n\nSpeaker;Utterance\nAna;It's E, at 10:30.\n;\nBen Li;Why: the 4?\n",
    "turns.jsonl": "\n".join(map(json.dumps, TURNS)),
    "whole.json": json.dumps([{"turns": TURNS}]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_turns(name):
    Path(name).write_text(FILES[name])
    assert [one.lines for one in read_transcripts(Path(name))] == [LINES]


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
    ],
)
def test_what_is_no_transcript_is_refused_with_its_cause(name, content, cause):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=cause):
        list(read_transcripts(Path(name)))
