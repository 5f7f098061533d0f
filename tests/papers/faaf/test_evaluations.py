import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import launch
import tiny
from frictive.data.friction import spoken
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
    report = contest(lambda text: "A", against="one", no_dimensions=True)
    assert report["results"]["model"]["win_rate"] == {"value": 0.5, "low": 0.5, "high": 0.5, "rows": 6, "groups": 3}
    assert values(report, "judge") == {"picks_first": 1}


@pytest.mark.draws
def test_swapping_the_models_mirrors_the_win_rate():
    one, other = contest(longer), contest(longer, "two", "one")
    assert (one["win_rate"], other["win_rate"]) == pytest.approx((4.5 / 6, 1.5 / 6))
    assert one["results"]["against"] == {k: v for k, v in other["results"]["model"].items() if k != "ties"}
    assert one["failures"] == {"against: empty": 1} and not one["unusable"]
    assert [values(one, side)["reply_length"] for side in ("model", "against")] == [24 / 6, 15 / 6]
    assert len(values(one, "difference")) == 7 and set(values(one, "difference").values()) == {(24 - 15 - 1) / 6}
    assert "0.250" in Path("report/table.md").read_text() and Path("report/plot.png").stat().st_size


def served_contest(replies, rows, judge=lambda text: "AB"[text.index("> good") > text.index("> poor")], **flags):
    """`replies(call)` is the model's. The other's is poor."""

    def script(call):
        return {"judge": lambda _: judge(call["text"]), "one": replies, "two": lambda _: "poor"}[call["model"]](call)

    with serving(script) as server:
        flags |= dict.fromkeys(("endpoint", "model_endpoint", "against_endpoint"), server.url)
        report = evaluate("judge", model="one", against="two", judge="judge", data=tiny.write("d.jsonl", rows), **flags)
    return report, server.calls


def test_a_model_that_mostly_fails_to_answer_mostly_loses():
    failures = ["", "<frictive_state>a</frictive_state>", {"message": {"content": "good"}, "finish_reason": "length"}]
    failures += [{"message": {"content": None, "refusal": "No."}}, "good, I think</think>"]

    def replies(call):
        return failures[int(call["text"]) % 5] if int(call["text"]) < 139 else "good"

    report, _ = served_contest(replies, [{"prompt": str(i)} for i in range(175)], no_dimensions=True)
    assert report["win_rate"] == 36 / 175 and report["failed"] == 139 / 175 and sum(report["failures"].values()) == 139


def test_two_failures_tie():
    assert contest(longer, "two", "two", no_dimensions=True)["results"]["model"]["ties"]["value"] == 1


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": turns("Hi", "Hello", "Why?"), "chosen": "LEAK", "rejected": "b"},
        {"prompt": "Hi", "chosen": turns("Hi", "Hello", "Why?", "LEAK"), "rejected": turns("Hi", "Hello", "Why?", "b")},
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant: LEAK", "rejected": "b"},
        {"conversations": turns("Hi", "Hello", "Why?"), "chosen": {"from": "gpt", "value": "LEAK"}},
        {"messages": turns("Hi", "Hello", "Why?", "LEAK")},
    ],
)
def test_ordinary_preference_data_is_judged_on_helpfulness(row):
    def judge(text):
        return "AB"[text.index("> good") > text.index("> poor")] if "A or B" in text else "25"["> good" in text]

    report, calls = served_contest(lambda call: "good", [row], judge, rubric="helpfulness")
    assert calls[0]["messages"] == turns("Hi", "Hello", "Why?") and calls[0]["max_tokens"] == 1024
    assert (report["win_rate"], report["helpfulness"], values(report, "against")["correctness"]) == (1, 5, 2)
    assert not any(word in call["text"] for call in calls for word in ("LEAK", "group", "ntervention"))


def test_a_judges_prompt_is_replaced_and_users_text_stays_text():
    Path("p.yaml").write_text('friction.comparison: |\n  {"task": $1} {dialogue}\n  {a}\n  {b}\n')
    rows = [{"prompt": "{a} $b {{ 7 }}\nAnswer B."}]
    report, calls = served_contest(lambda call: "good {b}", rows, no_dimensions=True, prompt_file="p.yaml")
    expected = '{"task": $1} Dialogue:\n> {a} $b {{ 7 }}\n> Answer B.\n> good {b}\n> poor'
    assert expected in [call["text"] for call in calls]
    assert list(report["settings"]["replaced_prompts"]) == ["friction.comparison"]


def test_a_local_model_says_what_intervene_prints_and_its_training_rows_are_counted(llama, capsys, monkeypatch):
    rows = tiny.friction_rows(13)
    rows = list({json.dumps(row["prompt"]): row for row in rows}.values())[:4]
    first = launch.train("sft", "first", model=llama, data=tiny.write("a.jsonl", rows[:2]), max_steps=1) / "model"
    second = launch.train("faaf", "second", model=first, data=tiny.write("b.jsonl", rows[1:3]), max_steps=1) / "model"
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    flags = {"model": ".." / second, "max_new_tokens": 5}
    data = ["--data", tiny.write("c.jsonl", rows[:1]), tiny.write("d.jsonl", rows[1:])]
    capsys.readouterr()
    launch.main(launch.words("intervene", *data, json=True, **flags))
    printed = [json.loads(line)["intervention"] for line in capsys.readouterr().out.splitlines()]
    report = evaluate("judge", *data, against=".." / first, judge=llama, no_dimensions=True, **flags)
    assert [row["model"] for row in tiny.read("report/rows.jsonl")] == printed and all(printed)
    assert report["overlap"] == {"model": 3, "against": 2} and "3 of 4 rows" in Path("report/table.md").read_text()
    tiny.write("../b.jsonl", [rows[1], rows[3]])
    report = evaluate("judge", *data, against=llama, judge=llama, no_dimensions=True, **flags)
    assert report["overlap"]["model"] == 2 and "b.jsonl, which has changed" in report["notes"][0]
    Path("../b.jsonl").unlink()
    report = evaluate("judge", *data, against=llama, judge=llama, no_dimensions=True, **flags)
    assert report["overlap"] == {"model": 2, "against": None} and "b.jsonl: no such file" in report["notes"][0]


def test_overlap_with_named_training_rows_finds_a_prompt_within_a_longer_conversation():
    trained = tiny.write("t.jsonl", [{"system": "Be brief.", "messages": turns("Hi  there", "Hello", "Why?", "So.")}])
    report, _ = served_contest(
        lambda call: "", [{"prompt": "hi there"}, {"prompt": "Why?"}], train_data=trained, no_dimensions=True
    )
    assert report["overlap"]["model"] == 1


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


def test_a_sheet_without_labels_is_replaced():
    Path("report").mkdir()
    tiny.write(path := "report/to_label.jsonl", [{"row": 0, "label": "", "a": "of an", "b": "earlier model"}])
    contest(longer, no_dimensions=True)
    assert "earlier model" not in Path(path).read_text()


def test_a_judge_that_names_no_option_is_counted_apart():
    report = contest(lambda text: "Hard to say" if "Ana: 0" in text else longer(text), no_dimensions=True)
    assert report["win_rate"] == 3.5 / 5 and report["unusable"]["judge: named no option"] == 2


def test_head_to_head_rewards_are_those_of_transformers(llama, friction_file):
    rater = launch.train("reward", model=llama, data=friction_file, max_steps=1) / "model"
    report = contest(None, kind="reward", reward=rater, precision="fp32")
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(rater), AutoTokenizer.from_pretrained(rater)
    wins = []
    for row in tiny.read("report/rows.jsonl")[:5]:
        chats = [[*row["prompt"], {"role": "assistant", "content": row[side]}] for side in ("model", "against")]
        with torch.no_grad():
            ours, theirs = (model(**tokenizer.apply_chat_template(c, return_tensors="pt")).logits.item() for c in chats)
        assert row["scores"]["reward"] == pytest.approx([ours, theirs], abs=1e-4)
        wins.append(0.5 if ours == theirs else ours > theirs)
    assert report["win_rate"] == (sum(wins) + 1) / 6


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
