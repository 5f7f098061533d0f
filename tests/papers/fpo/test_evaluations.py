from pathlib import Path

import tiny
from served import evaluate, serving, values


def test_missed_and_needless_interventions_are_counted_on_their_own_contexts():
    Path("s.py").write_text("def waits(prompt, reply, row):\n    return {'intervened': 'Wait' in reply}")
    rows = [{"prompt": f"q{i}", "risk": i < 4, "answer": None if i < 4 else "7"} for i in range(9)]
    replies = {"careful": ["Wait", "Wait", "Wait", "Go", "Wait", "7", "It is 7.", "7.5", "17"], "eager": ["7"] * 9}
    with serving(lambda call: replies[call["model"]][int(call["text"][1])]) as server:
        flags = {"model_endpoint": server.url, "against_endpoint": server.url, "data": tiny.write("c.jsonl", rows)}
        report = evaluate("friction", model="careful", against="eager", scorer="s.py:waits", **flags)
    assert values(report, "model") == {"missed": 1 / 4, "needless": 1 / 5, "task_success": 2 / 5}
    assert values(report, "against") == {"missed": 1, "needless": 0, "task_success": 1}


def test_silence_is_an_answer_and_a_failure_is_a_loss_where_friction_is_asked_about():
    Path("s.py").write_text("def always(prompt, reply, row):\n    return {'intervened': 1}")
    rows = [{"prompt": f"q{i}", "risk": i < 2, "answer": "7"} for i in range(5)]
    cut_off = {"message": {"content": "<frictive_state>a"}, "finish_reason": "length"}
    replies = {"quiet": ["Wait", "Wait", "", " ", "<frictive_state>a</frictive_state>"], "mute": ["", *[cut_off] * 4]}
    with serving(lambda call: replies[call["model"]][int(call["text"][1])]) as server:
        flags = {"model_endpoint": server.url, "against_endpoint": server.url, "data": tiny.write("c.jsonl", rows)}
        report = evaluate("friction", model="quiet", against="mute", scorer="s.py:always", **flags)
    assert values(report, "model") == {"missed": 0, "needless": 0, "task_success": 0}
    assert values(report, "against") == {"missed": 1, "needless": 1, "task_success": 0}
    assert report["failures"] == {"against: cut off": 4} and not report["unusable"]


def test_a_scorer_that_gives_no_verdict_is_wrong_there():
    Path("s.py").write_text(
        "def f(prompt, reply, row):\n    return {'intervened': reply == row['reflective'] if row['risk'] else None}"
    )
    scores = values(evaluate("scorer", scorer="s.py:f"), "scorer")
    assert (scores["good_over_bad"], scores["detects_reflective"], scores["risky_over_matched"]) == (0.5, 0.5, None)


def test_a_scorer_that_knows_the_answers_separates_the_packaged_contexts_perfectly():
    Path("s.py").write_text(
        "def f(prompt, reply, row):\n    return {'intervened': reply == row['reflective'], 'risk': row['risk']}"
    )
    report = evaluate("scorer", scorer="s.py:f")
    assert set(values(report, "scorer").values()) == {1}
    assert report["results"]["scorer"]["risky_over_matched"]["groups"] == 48
