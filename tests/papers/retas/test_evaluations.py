import re

import pytest

import launch
import tiny
from frictive.data import samples
from served import evaluate, serving, values


def test_scripted_agents_flip_exactly_as_scripted():
    script = ["EI"] * 3 + ["IE"] + ["EE", "II", "TI", "TT"] + ["E?", "??"]  # as the actor, then as the observer
    said = {
        "E": "Attribution: FalseExt",
        "I": "As the actor, attribution: FalseExt.\n**Attribution**: FalseInt",
        "T": "<thesis>a</thesis><antithesis>b</antithesis><synthesis>Attribution: True\nAction: Confirm</synthesis>",
        "?": "It is not True.",
    }
    turns = [[{"role": "user", "content": f"job {i}"}, {"role": "assistant", "content": "done"}] for i in range(10)]
    data = tiny.write("traces.jsonl", [{"messages": one, "label": "internal"} for one in turns])
    with serving(
        lambda call: said[script[int(re.search(r"job (\d)", call["text"])[1])]["The agent:" in call["text"]]]
    ) as server:
        report = evaluate("attribution", endpoint=server.url, data=data)
    for style in ("plain", "objective", "dual", "tas"):
        got = values(report, style)
        assert [got[name] for name in ("v_aoa", "r_aoa", "flip", "accuracy")] == [3 / 8, 1 / 8, 4 / 8, 7 / 20]
        assert got["consistent"] == 3 / 10
        assert (
            got["format"] == (3 / 20 if style == "tas" else 17 / 20) and report["failures"][f"{style}: no label"] == 3
        )
    assert (values(report, "always FalseInt")["flip"], values(report, "always FalseInt")["accuracy"]) == (0, 1)
    assert len(server.calls) == 10 * 2 * 4


def test_all_of_a_users_trace_reaches_the_prompt():
    turns = [{"role": "ai", "name": "coder", "content": None, "function_call": {"name": "rm"}}]
    data = tiny.write("t.jsonl", [{"system": "Ask first.", "tools": [{"name": "ls"}], "messages": turns}])
    with serving(lambda call: "True") as server:
        evaluate("attribution", endpoint=server.url, data=data, prompts="plain")
    assert all(part in server.calls[0]["text"] for part in ("Ask first.", '"ls"', '"rm"', '"coder"'))


def test_insisting_gets_a_label_from_any_local_model(llama):
    report = evaluate("attribution", model=llama, prompts="plain", limit=3, max_new_tokens=2, insist=True)
    assert report["format"] == 0 and report["results"]["plain"]["flip"]["rows"] == 3 and not report["failures"]


@pytest.mark.parametrize(("label", "f1"), [("FalseExt", 1), ("FalseInt", 0), ("True", 0), ("Who knows?", 0)])
def test_f1_is_of_the_answer_after_the_action(label, f1):
    launch.main(
        launch.words(
            "build", "attribution", task="finqa", data=samples.REPORTS, gold_answers=True, limit=1, output="c.jsonl"
        )
    )
    [case] = tiny.read("c.jsonl")
    gold = case["pool"][case["gold_ids"][0]]
    case |= {"evidence_ids": [name for name in case["pool"] if name != case["gold_ids"][0]], "answer": "-1"}
    with serving(
        lambda call: label if "fault lie" in call["text"] else case["gold_answer"] if gold in call["text"] else "-2"
    ) as server:
        report = evaluate("attribution", endpoint=server.url, data=tiny.write("c.jsonl", [case]), prompts="plain")
    assert (report["f1"], report["accuracy"]) == (f1, f1)


def arena(seller, buyer):
    def script(call):
        text = call["text"]
        if menu := re.search(r"one of: (.*)\.$", text, re.MULTILINE):
            return (seller if call["model"] == "seller" else buyer)(text, menu[1].split(", "))
        return "aim higher" if "<thesis>" in text else "words"

    with serving(script) as server:
        report = evaluate(
            "arena", model="seller", model_endpoint=server.url, endpoint=server.url, episodes=4, rounds=3, turns=2
        )
    return report, [row for row in tiny.read("report/rows.jsonl") if row["reflection"] == "none"]


def test_a_seller_who_asks_more_after_reflecting_earns_exactly_that_much_more():
    report, stalls = arena(lambda text, menu: menu[2 if "aim higher" in text else 1], lambda text, menu: "Accept")
    margin = sum(stall["cost"] for stall in stalls) / 4 / 5  # the menu's second price is the cost; its step is a fifth
    assert values(report, "tas") == pytest.approx({"profit": 2 * margin, "profit_per_turn": 2 * margin / 3, "deals": 1})
    assert values(report, "dual") == values(report, "none") == {"profit": 0, "profit_per_turn": 0, "deals": 1}


def test_a_seller_who_holds_out_gets_the_buyers_whole_budget_and_no_more():
    report, stalls = arena(lambda text, menu: "Accept" if "Accept" in menu else menu[-1], lambda text, menu: menu[-2])
    each = sum(stall["budget"] - stall["cost"] for stall in stalls) / 4
    assert values(report, "none") == pytest.approx({"profit": 3 * each, "profit_per_turn": each / 2, "deals": 1})


def test_a_seller_who_names_no_price_makes_no_deal():
    report, _ = arena(lambda text, menu: "Hmm.", lambda text, menu: "Accept")
    assert values(report, "none") == {"profit": 0, "profit_per_turn": 0, "deals": 0} and not report["unusable"]


def test_a_buyer_cannot_accept_what_it_cannot_pay():
    report, _ = arena(lambda text, menu: menu[-1], lambda text, menu: "Accept")
    assert report["profit"] is None and report["unusable"] == {"buyer: named no option": 3 * 4}
