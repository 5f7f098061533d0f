"""`eval timing`, against scikit-learn's measures and plain loops."""

import math
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import frictive
import launch
import tiny
from frictive.evaluation.detection import Detection
from frictive.evaluation.intervals import mean
from frictive.papers.faaf.timing_baselines import baselines
from served import evaluate, serving

COLUMNS = ["group_id", "message_type", "origin", "original_text", "annotation_type", "annotation_target"]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    monkeypatch.setattr("frictive.evaluation.intervals.RESAMPLES", 100)


@pytest.mark.parametrize("seed", range(4))
def test_the_measures_are_those_of_plain_loops(seed):
    random = np.random.default_rng(seed)
    labels = random.random(200) < 0.3
    probabilities = np.clip(random.random(200) * 0.8 + 0.3 * labels, 0, 1).round(seed + 1)  # with ties
    groups = random.integers(20, size=200).tolist()
    found = Detection(probabilities, labels, groups).estimates(0.5)

    def rates(threshold):
        return np.mean(probabilities[labels] < threshold), np.mean(probabilities[~labels] >= threshold)

    assert found["auroc"].value == pytest.approx(roc_auc_score(labels, probabilities))
    assert (found["missed"].value, found["needless"].value) == pytest.approx(rates(0.5))
    at_suggested = rates(found["suggested_threshold"].value)
    assert (found["missed_at_suggested"].value, found["needless_at_suggested"].value) == pytest.approx(at_suggested)
    assert sum(at_suggested) == pytest.approx(min(sum(rates(threshold)) for threshold in probabilities))
    bins = [[i for i, p in enumerate(probabilities) if min(int(p * 10), 9) == number] for number in range(10)]
    gaps = [len(rows) * abs(labels[rows].mean() - probabilities[rows].mean()) for rows in bins if rows]
    assert found["calibration_error"].value == pytest.approx(sum(gaps) / 200)


def test_intervals_resample_dialogues_and_not_rows():
    random = np.random.default_rng(0)
    probabilities, labels = random.random(30), np.arange(30) % 2 == 0
    once = Detection(probabilities, labels, range(30)).estimates(0.5)
    repeated = Detection(probabilities.repeat(9), labels.repeat(9), np.arange(30).repeat(9).tolist()).estimates(0.5)
    assert (repeated["auroc"].low, repeated["auroc"].high) == pytest.approx((once["auroc"].low, once["auroc"].high))
    missed = Detection(probabilities, np.ones(30, bool), range(30)).estimates(0.5)["missed"]
    assert missed == mean(probabilities < 0.5, range(30))


def test_a_baseline_learns_what_holds_across_dialogues_and_not_a_dialogues_own_labels():
    groups = np.arange(40).repeat(5).tolist()
    turns = [1, 2, 3, 4, 5] * 40
    dialogues = [[f"name{group}: {'but' if turn == 2 else 'yes'}"] for group, turn in zip(groups, turns, strict=True)]

    def areas(labels):
        return {name: roc_auc_score(labels, p) for name, p in baselines(dialogues, turns, labels, groups).items()}

    assert areas(np.array(turns) == 2)["TF-IDF"] == 1
    assert areas(np.array(turns) > 3)["turn number"] == 1
    assert areas(np.array(groups) % 2 == 0)["TF-IDF"] < 0.6  # the names would give it away


def test_a_baseline_that_knows_nothing_does_not_fall_below_chance():
    groups = np.arange(5).repeat(40)
    labels = np.tile(np.arange(40), 5) < 2 + 6 * groups  # the dialogues differ in their base rates
    for probabilities in baselines([["Ann: yes"]] * 200, [1] * 200, labels, groups.tolist()).values():
        assert probabilities == pytest.approx(np.full(200, labels.mean()), abs=0.005)


def by_question_mark(call):
    probability = 0.8 if call["text"].endswith("?") else 0.3
    odds = [
        {"token": "Speak", "logprob": math.log(probability)},
        {"token": "Wait", "logprob": math.log(1 - probability)},
    ]
    return {"message": {"content": "Wait"}, "logprobs": {"content": [{"token": "Wait", "top_logprobs": odds}]}}


def write_delidata(count):
    Path("deli").mkdir()
    for number in range(count):
        lines = [
            ["INITIAL", "SYSTEM", "Cat,Kiwi&&2,7,V,A", "", ""],
            ["MESSAGE", "Cat", f"one {number}", "None", "0"],
            ["MESSAGE", "Kiwi", "two?", "Non-probing-deliberation", "Reasoning"],
            ["SUBMIT", "Cat", "7,A", "", ""],
            ["MESSAGE", "Cat", "three", "Probing", "Reasoning"],
            ["MESSAGE", "Kiwi", "four", "Probing" if number else "None", "Solution"],
        ]
        rows = [COLUMNS, *([f"g{number}", *line] for line in lines)]
        Path(f"deli/g{number}").write_text("".join("\t".join(row) + "\n" for row in rows))


@pytest.mark.draws
def test_delidata_is_right_to_speak_before_a_probing_turn_which_the_prompt_never_shows():
    write_delidata(3)
    with serving(by_question_mark) as server:
        report = evaluate("timing", model="scripted", model_endpoint=server.url, data="deli")
    assert {call["messages"][-1]["content"] for call in server.calls} == {
        f"Cards: 2, 7, V, A\nCat: one {number}{rest}"
        for number in range(3)
        for rest in ("", "\nKiwi: two?", "\nKiwi: two?\nCat: three")
    }
    assert [row["intervene"] for row in tiny.read("report/rows.jsonl")] == [0, 1, 0, 0, 1, 1, 0, 1, 1]
    assert (report["missed"], report["needless"], report["auroc"]) == pytest.approx((2 / 5, 0, 3 / 5 + 2 / 5 / 2))
    assert report["suggested_threshold"] == pytest.approx(0.55)
    assert list(report["results"]) == ["model", "turn number", "TF-IDF"]
    assert report["results"]["model"]["auroc"]["groups"] == 3


@pytest.mark.draws
def test_limit_counts_dialogues_and_one_kind_of_moment_gives_no_area():
    rows = [{"dialogue_id": n // 2, "prompt": f"Ann: {n}?", "intervene": False} for n in range(8)]
    with serving(by_question_mark) as server:
        settings = {"model": "scripted", "model_endpoint": server.url, "data": [*rows, rows[0]], "limit": 2}
        report = frictive.evaluate("timing", output_dir="report", **settings)
    assert (report["auroc"], report["missed"], report["needless"], len(server.calls)) == (None, None, 1, 4)
    assert sorted(row["row"] % 2 for row in tiny.read("report/rows.jsonl")) == [0, 0, 1, 1]


def test_transcripts_without_labels_are_refused():
    Path("talk.txt").write_text("Ann: one\nBo: two\n")
    with serving(by_question_mark) as server, pytest.raises(frictive.UserError, match="does not say when to speak"):
        frictive.evaluate("timing", model="scripted", model_endpoint=server.url, data="talk.txt")


@pytest.mark.slow
def test_a_trained_agent_is_set_beside_its_start_and_decides_the_same_when_live(llama):
    def row(number):
        asked = {"system": "Help.", "prompt": f"Ann: card {number}\nBo: {'no' if number % 2 else 'yes'}"}
        return asked | ({"frictive_state": "They differ.", "chosen": "Why?"} if number % 2 else {"intervene": False})

    data = tiny.write("train.jsonl", map(row, range(16)))
    model = launch.train("sft", model=llama, data=data, max_steps=60, learning_rate=1e-2) / "model"
    held_back = tiny.write("held.jsonl", map(row, range(20, 28)))
    report = evaluate("timing", model=model, data=held_back)
    assert (report["auroc"], report["missed"], report["needless"]) == (1, 0, 0)
    assert report["results"]["untrained"]["calibration_error"]["value"] > report["calibration_error"]
    scored = tiny.read("report/rows.jsonl")[1]["model"]
    assert "untrained" not in evaluate("timing", model=model, data=held_back, no_untrained=True)["results"]

    agent = frictive.FrictionAgent(model, threshold=1)
    agent.observe("Ann", "card 21")
    agent.threshold = 0.5
    assert agent.observe("Bo", "no") == frictive.Decision(pytest.approx(scored, abs=1e-4), "They differ.", "", "Why?")
