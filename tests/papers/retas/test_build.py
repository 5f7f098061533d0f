import json
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

import launch
import tiny
from frictive.cli import main
from frictive.data import samples
from frictive.data.reading.sources import read_rows
from frictive.papers.retas.cases import Case
from frictive.papers.retas.tasks.retrieval import retrieve
from served import serving

SCHEMA = {"Singer": ["Singer_ID", "Name", "Country"], "Song": ["Title", "Singer_ID", "Name"]}
QUERIES = [
    "SELECT count(*) FROM singer",
    'SELECT name FROM singer WHERE country = "France"',
    "SELECT T2.name FROM singer AS T1 JOIN song AS T2 ON T1.singer_id = T2.singer_id ORDER BY title",
    "SELECT T1.name FROM singer AS T1 EXCEPT SELECT T1.name FROM song AS T1",
    "SELECT country FROM singer WHERE EXISTS (SELECT 1 FROM song WHERE name = country)",
    "SELECT count(*) FROM (SELECT title FROM song GROUP BY title HAVING count(singer_id) > 0)",
]


def build(kind, *words, **flags):
    main(launch.words("build", kind, *words, output=f"{kind}.jsonl", **flags))
    return tiny.read(f"{kind}.jsonl")


def cases(**flags):
    build("attribution", **flags)
    return list(map(Case.of, read_rows("attribution.jsonl", ())))


@pytest.fixture
def spider():
    Path("spider/database/music").mkdir(parents=True)
    with closing(sqlite3.connect("spider/database/music/music.sqlite")) as connection:
        for table, names in SCHEMA.items():
            connection.executescript(f"CREATE TABLE {table} ({', '.join(names)}); INSERT INTO {table} VALUES (1, 1, 1)")
    columns = [[-1, "*"], *([i, name] for i, names in enumerate(SCHEMA.values()) for name in names)]
    layout = {"table_names_original": list(SCHEMA), "column_names_original": columns, "column_types": ["text"] * 7}
    Path("spider/tables.json").write_text(json.dumps([{"db_id": "music", "foreign_keys": [[5, 1]]} | layout]))
    Path("spider/dev.json").write_text(
        json.dumps([{"db_id": "music", "question": "Which countries?", "query": q} for q in QUERIES])
    )
    return "spider"


@pytest.mark.parametrize(("task", "wrong"), [("finqa", "-7777"), ("spider", "SELECT 'wrong'")])
def test_labels_follow_from_the_evidence_and_the_answer(task, wrong, spider):
    built = cases(
        task=task, data=spider if task == "spider" else samples.REPORTS, gold_evidence=True, gold_answers=True
    )
    assert {row["label"] for row in tiny.read("attribution.jsonl")} == {"True"}
    assert {replace(one, evidence_ids=list({*one.pool} - {gold})).label for one in built for gold in one.gold_ids} == {
        "FalseExt"
    }
    assert {replace(one, answer=wrong).label for one in built} == {"FalseInt"}


def test_spiders_gold_evidence_is_what_sqlite_itself_reads(spider):
    for case in cases(task="spider", data=spider, gold_answers=True):
        read = []
        with closing(sqlite3.connect(case.database)) as connection:
            connection.set_authorizer(lambda *access, read=read: read.append(access) or 0)
            connection.execute(case.gold_answer)
        names = [(table.lower(), column.lower()) for action, table, column, *_ in read if action == sqlite3.SQLITE_READ]
        assert set(case.gold_ids) == {t for t, _ in names} | {f"{t}.{c}" for t, c in names if c}, case.gold_answer


def test_retrieval_finds_by_words_and_a_second_search_brings_something_new(spider):
    [case] = cases(task="spider", data=spider, gold_answers=True, top_k=1, limit=1)
    assert case.evidence_ids == ["singer", "singer.country"]
    assert "song.title" in retrieve(case, "the titles").evidence_ids


def test_a_case_is_kept_only_if_both_roles_reach_its_label(capsys):
    built = cases(task="finqa", data=samples.REPORTS, gold_evidence=True, gold_answers=True, limit=4)

    def teacher(call):
        [number] = [i for i, case in enumerate(built) if case.question in call["text"]]
        ending = (
            "Attribution: FalseInt Action: Revise"
            if number == 1 and "critical" in call["text"]
            else "Attribution: True Action: Confirm"
        )
        return ending if number == 2 else f"<thesis>a</thesis><antithesis>b</antithesis><synthesis>{ending}</synthesis>"

    with serving(teacher) as server:
        rows = build("tas", data="attribution.jsonl", endpoint=server.url)
    assert [(row["id"], row["role"], row["teacher"]) for row in rows] == [
        (built[i].id, role, "scripted") for i in (0, 3) for role in ("actor", "observer")
    ]
    assert "Kept 2 of 4 cases (50.0%)" in capsys.readouterr().out


def test_one_sided_traces_are_dropped_and_the_teacher_sees_its_earlier_tasks():
    def teacher(call):
        if "Answer Yes or No" in call["text"]:
            return "No" if "law 1" in call["text"] else "Yes"
        return f"{'law' if ' in law' in call['text'] else 'art'} {call['seed']}"

    with serving(teacher) as server:
        rows = build("afb", "--domains", "law", "art", endpoint=server.url, count=4)
    assert [(row["id"], row["setting"]) for row in rows] == [
        ("law-1", "human-agent"),
        ("art-1", "human-agent"),
        ("art-2", "agent-agent"),
    ]
    assert any("from these tasks:\n> art 0" in call["text"] for call in server.calls)


def test_the_packaged_benchmark_has_200_traces_in_10_domains_and_no_two_alike():
    rows = [row.fields for row in read_rows(samples.AMBIGUOUS, ())]
    words = [set(" ".join(turn["content"] for turn in row["messages"]).lower().split()) for row in rows]
    assert (len(rows), len({row["domain"] for row in rows})) == (200, 10)
    assert max(len(a & b) / len(a | b) for i, a in enumerate(words) for b in words[:i]) < 0.35
