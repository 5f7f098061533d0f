import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import launch
import tiny
from frictive.cli import main
from served import serving


def teacher(call):
    """The remark of seed n scores 9, 2, 5, 5. Dialogue 0 has no clash."""
    text = call["text"]
    if "Answer Yes or No" in text:
        return "No" if "topic 0." in text else "Yes."
    if scored := re.search(r"A remark:\n> Remark (\d)", text):
        return "9255"[int(scored[1])]
    if "Make one short remark" in text:
        return f'"Remark {call["seed"]}"'
    return f"Turn {len(text)}." if "What do you say next" in text else "Ana and Ben differ."


@pytest.fixture
def dialogues():
    Path("talks").mkdir()
    for number in range(8):
        Path(f"talks/{number}.txt").write_text(
            "".join(f"{who}: topic {number}.\n" for who in ["Ana", "Ben", "Cy", "Di"])
        )
    return "talks"


def test_transcripts_become_pairs_that_train_split_by_dialogue(dialogues, llama):
    with serving(teacher) as server:
        main(
            launch.words("build", "faaf", data=dialogues, endpoint=server.url, output="p.jsonl", stride=2, held_out=0.4)
        )
    kept, held = tiny.read("p.jsonl"), tiny.read("p.eval.jsonl")
    ours, theirs = ({row["dialogue_id"] for row in rows} for rows in (kept, held))
    assert ours and theirs and not ours & theirs and ours | theirs == set("01234567")
    assert len(kept + held) == 8 * 2  # two windows each; the two remarks that tie give no pair
    assert [row["dialogue_id"] for row in kept + held if not row["intervene"]] == ["0", "0"]
    names = ("chosen", "rejected", "chosen_score", "rejected_score", "frictive_state", "teacher")
    assert {tuple(map(row.get, names)) for row in kept if row["intervene"]} == {
        ("Remark 0", "Remark 1", 9, 2, "Ana and Ben differ.", "scripted")
    }
    run = launch.train(model=llama, data="p.jsonl", eval_data="p.eval.jsonl", max_steps=2, learning_rate=1e-3)
    assert launch.curve(run, "margin")[1] > launch.curve(run, "margin")[0] == pytest.approx(0, abs=1e-4)


def test_windows_without_a_clash_become_silent_rows_that_continue_each_other():
    turns = [f"Ana: turn {number} of topic 0." for number in range(5)]
    Path("calm.txt").write_text("\n".join(turns))
    Path("clash.txt").write_text("Ana: Ten.\nBen: Twenty.")
    with serving(teacher) as server:
        command = launch.words("build", "faaf", "--data", "calm.txt", "clash.txt", endpoint=server.url, held_out=0)
        main([*command, "--stride=1", "--window=4", "--output=all.jsonl"])
        main([*command, "--no-silent-rows", "--output=pairs.jsonl"])
    *silent, pair = tiny.read("all.jsonl")
    assert [row["prompt"][1]["content"].split("\n") for row in silent] == [turns[:2], turns[:3], turns[:4], turns[1:]]
    assert all(row["intervene"] is False and "chosen" not in row for row in silent)
    assert tiny.read("pairs.jsonl") == [pair]


@pytest.mark.parametrize(("ending", "concurrency"), [(signal.SIGKILL, 1), (signal.SIGTERM, 4)])
def test_a_killed_build_resumes_without_repeating_an_answered_call(dialogues, ending, concurrency):
    def script(call):
        if server.calls.index(call) == 30:
            child.send_signal(ending)
        return teacher(call)

    with serving(script) as server:
        command = launch.words(
            "build", "faaf", data=dialogues, endpoint=server.url, concurrency=concurrency, held_out=0
        )
        child = subprocess.Popen([Path(sys.executable).with_name("frictive"), *command, "--output=p.jsonl"])
        assert child.wait(60) in (-ending, 128 + ending) and not Path("p.jsonl").exists()
        main([*command, "--output=p.jsonl"])
        unanswered = ending == signal.SIGKILL  # the call during which it died
        asked = [(call["text"], call.get("seed")) for call in server.calls]
        assert len(asked) - unanswered == len(set(asked)) == 8 + 7 * (1 + 4 + 4)
    assert len(tiny.read("p.jsonl")) == 8


def test_simulated_weights_dialogues_become_pairs_and_an_earlier_file_is_kept():
    Path("p.jsonl").write_text("mine")
    with serving(teacher) as server:
        main(launch.words("build", "faaf", simulate=2, endpoint=server.url, output="p.jsonl", held_out=0))
    rows = tiny.read("p.jsonl")
    assert len(rows) == 4 and all(row["simulated"] and "balance" in row["prompt"][0]["content"] for row in rows)
    assert Path(".p.jsonl.1").read_text() == "mine"


def test_several_sources_of_transcripts_are_built_together(dialogues, capsys):
    Path("more.txt").write_text("Our talk\nLi, Ben: topic 9.\nAna: No.")
    with serving(teacher) as server:
        flags = {"endpoint": server.url, "output": "p.jsonl", "held_out": 0}
        main(launch.words("build", "faaf", "--data", "talks/1.txt", "talks/2.txt", data="more.txt", **flags))
    assert [row["dialogue_id"] for row in tiny.read("p.jsonl")] == ["talks/1", "talks/2", "more"]
    assert "more.txt, line 1: 'Our talk'" in capsys.readouterr().out
