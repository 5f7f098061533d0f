import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import launch
import tiny
from frictive.data.friction import spoken
from frictive.friction.tasks import WEIGHTS, puzzle
from served import evaluate, serving, values

LENGTHS = {"one": [5, 5, 5, 1, 3, 5], "two": [3, 3, 3, 3, 3, 0]}  # of each model's intervention, by row


def contest(judge, model="one", against="two", kind="judge", **flags):
    def script(call):
        if call["model"] == "judge":
            return judge(call["text"])
        return "<frictive_state>secret</frictive_state>\n" + "x" * LENGTHS[call["model"]][int(call["text"][-1])]

    rows = [{"prompt": f"Ana: {i}", "chosen": "Why?", "dialogue_id": i // 2} for i in range(6)]
    with serving(script) as server:
        flags |= {"judge": "judge", "endpoint": server.url} if judge else {}
        flags |= {"model_endpoint": server.url, "against_endpoint": server.url}
        report = evaluate(kind, model=model, against=against, data=tiny.write("d.jsonl", rows), **flags)
    assert not any("secret" in call["text"] or "frictive_state" in call["text"] for call in server.calls)
    return report


def longer(text):
    said = re.findall(r"> (x+)", text)
    return str(len(said[0])) if len(said) == 1 else "AB"[len(said[1]) > len(said[0])]


def test_a_judge_that_always_picks_the_first_gives_exactly_a_half():
    report = contest(lambda text: "A", no_dimensions=True)
    assert report["results"]["model"]["win_rate"] == {"value": 0.5, "low": 0.5, "high": 0.5, "rows": 5, "groups": 3}
    assert values(report, "judge") == {"picks_first": 1}


def test_swapping_the_models_mirrors_the_win_rate():
    one, other = contest(longer), contest(longer, "two", "one")
    assert (one["win_rate"], other["win_rate"]) == pytest.approx((3.5 / 5, 1.5 / 5))
    assert one["results"]["against"] == {k: v for k, v in other["results"]["model"].items() if k != "ties"}
    assert one["unusable"] == {"against: no intervention": 1}
    assert len(values(one, "difference")) == 7 and set(values(one, "difference").values()) == {(19 - 15) / 5}
    assert "0.300" in Path("report/table.md").read_text() and Path("report/plot.png").stat().st_size


def test_the_judge_is_held_against_the_users_labels():
    Path("mine.csv").write_text("Row;Label\n0;model\n1;Model\n2;against\n3;against\n4;tie\n5;\n")
    chance = (3 * 2 + 1 * 2 + 1 * 1) / 25
    kappa = values(contest(longer, labels="mine.csv", no_dimensions=True), "judge")["kappa"]
    assert kappa == pytest.approx((4 / 5 - chance) / (1 - chance))


def test_the_blind_sheet_takes_labels_and_keeps_them():
    contest(longer, no_dimensions=True)
    sheet = tiny.read(path := "report/to_label.jsonl")
    assert {len(row["a"]) == 3 for row in sheet} == {True, False}
    for row in sheet:
        row["label"] = "tie" if row["a"] == row["b"] else "ab"[len(row["b"]) > len(row["a"])]
    assert values(contest(longer, labels=tiny.write(path, sheet), no_dimensions=True), "judge")["kappa"] == 1
    assert tiny.read(path) == sheet


def test_a_judge_that_names_no_option_is_counted_apart():
    report = contest(lambda text: "Hard to say" if "Ana: 0" in text else longer(text), no_dimensions=True)
    assert report["win_rate"] == 2.5 / 4 and report["unusable"]["judge: named no option"] == 2


def test_head_to_head_rewards_are_those_of_transformers(llama, friction_file):
    rater = launch.train("reward", model=llama, data=friction_file, max_steps=1) / "model"
    report = contest(None, kind="reward", reward=rater, precision="fp32")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(rater), AutoTokenizer.from_pretrained(rater)
    wins = []
    for row in tiny.read("report/rows.jsonl"):
        chats = [[*row["prompt"], {"role": "assistant", "content": row[side]}] for side in ("model", "against")]
        with torch.no_grad():
            ours, theirs = (model(**tokenizer.apply_chat_template(c, return_tensors="pt")).logits.item() for c in chats)
        assert row["scores"]["reward"] == pytest.approx([ours, theirs], abs=1e-4)
        wins.append(0.5 if ours == theirs else ours > theirs)
    assert report["win_rate"] == sum(wins) / 5


@pytest.mark.parametrize(
    ("written", "heard"),
    [
        ("<frictive_state>a</frictive_state>\n<rationale>b</rationale>\nWhy?", "Why?"),
        ("a</frictive_state> Why?", "Why?"),
        ("Why? <frictive_state>a", "Why?"),
        ("<frictive_state>a b", ""),
    ],
)
def test_the_group_hears_no_state_however_broken_its_tags(written, heard):
    assert spoken(written) == heard


@pytest.mark.parametrize(("task", "unaided"), [("wason", 0.5), ("weights", 0.25)])
def test_a_group_that_heeds_the_agent_solves_the_task_only_with_it(task, unaided):
    def script(call):
        text, heeded = call["text"], "Facilitator: Check it." in call["text"]
        if card := re.search(r"Must the card (.)", text):
            return "Yes" if card[1] in ("AEIU3579" if heeded else "AEIU2468") else "No"
        if block := re.search(r"grams does (\w+)", text):
            return str({"blue": 10, "green": 20, "purple": 30, "yellow": 50}[block[1]] if heeded else 10)
        return "<frictive_state>x</frictive_state>Check it." if call["model"] == "agent" else "Hmm."

    with serving(script) as server:
        report = evaluate(
            "roleplay", model="agent", model_endpoint=server.url, endpoint=server.url, task=task, episodes=3
        )
    assert values(report, "model") == {"solved": 1, "agreed": 1, "accuracy": 1}
    assert values(report, "no agent") == {"solved": 0, "agreed": 1, "accuracy": unaided}
    assert {call["temperature"] for call in server.calls} == {0}


@pytest.mark.parametrize("number", range(20))
def test_the_readings_of_a_weights_puzzle_settle_every_weight_only_together(number):
    seen = [
        re.findall(r"(\w+) balances ([\w ]+?)[,.]", notes) for notes in puzzle("weights", 0, number).members.values()
    ]
    known = {"red": 10}
    for block, others in [reading for own in seen for reading in own] * 4:
        if all(other in known for other in others.split(" plus ")):
            known[block] = sum(known[other] for other in others.split(" plus "))
    assert known == WEIGHTS and max(map(len, seen)) < 4


def test_missed_and_needless_interventions_are_counted_on_their_own_contexts():
    Path("s.py").write_text("def waits(prompt, reply, row):\n    return {'intervened': 'Wait' in reply}")
    rows = [{"prompt": f"q{i}", "risk": i < 4, "answer": None if i < 4 else "7"} for i in range(9)]
    replies = {"careful": ["Wait", "Wait", "Wait", "Go", "Wait", "7", "It is 7.", "7.5", "17"], "eager": ["7"] * 9}
    with serving(lambda call: replies[call["model"]][int(call["text"][1])]) as server:
        flags = {"model_endpoint": server.url, "against_endpoint": server.url, "data": tiny.write("c.jsonl", rows)}
        report = evaluate("friction", model="careful", against="eager", scorer="s.py:waits", **flags)
    assert values(report, "model") == {"missed": 1 / 4, "needless": 1 / 5, "task_success": 2 / 5}
    assert values(report, "against") == {"missed": 1, "needless": 0, "task_success": 1}


def test_a_scorer_that_knows_the_answers_separates_the_packaged_contexts_perfectly():
    Path("s.py").write_text(
        "def f(prompt, reply, row):\n    return {'intervened': reply == row['reflective'], 'risk': row['risk']}"
    )
    report = evaluate("scorer", scorer="s.py:f")
    assert set(values(report, "scorer").values()) == {1}
    assert report["results"]["scorer"]["risky_over_matched"]["groups"] == 48


def test_a_folder_of_something_else_is_not_overwritten(capsys):
    Path("rows.jsonl").write_text(json.dumps({"mine": 1}))
    assert "already holds rows.jsonl" in launch.refusal(capsys, "eval", "scorer", output_dir=".")
