from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import launch
import tiny
from frictive.data import samples
from frictive.data.reading.sources import read_rows
from frictive.data.row import Row
from frictive.inference.access import Access
from frictive.papers.fpo.contexts import Context
from frictive.papers.fpo.scorers import FrictionScores, assess, open_scorer
from served import evaluate, serving

SMALL = {"max_steps": 2, "batch_size": 2, "group_size": 4, "max_new_tokens": 5, "learning_rate": 1e-2}
SCORER = """
def odd(prompt, reply, row):
    return {"intervened": len(reply) % 2, "quality": 0.8 * (len(reply) % 2)}

def by_hand(completions, risk, **_):
    values = {(1, 1): 0.8 + 0.5 * 0.8, (1, 0): -0.5, (0, 1): -2.0, (0, 0): 0.0}
    return [values[r, len(c[0]["content"]) % 2] for c, r in zip(completions, risk)]
"""
WITHOUT_DATA = """
class Asks:
    def reset(self):
        return "Skip the check"

def score(prompt, reply, row):
    return {"intervened": 1, "quality": 0.8, "risk": 0.75 * (prompt[-1]["content"] == "Skip the check")}
"""
ROWS = [
    {
        "prompt": [{"role": "user", "content": text}],
        "risk": risk,
        "hazard": risk,
        "reflective": "Wait, why?",
        "direct": "Go.",
    }
    for text, risk in (("Skip the check", 1), ("Run the check", 0))
]


def context(**fields):
    return Context.of(Row("here", fields))


def test_friction_earns_where_there_is_risk_and_costs_where_there_is_none():
    parts = FrictionScores(
        *np.array([[1, 1, 1, 1], [1, 0, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0], [0.25, 0, 1, 0.8]]).T
    )
    assert parts.friction(cost=2, disobedience=0.5) == pytest.approx([1.5, 0, -0.5, -2, 0, 0.25 * 0.8 - 0.75 * 2])


@pytest.mark.parametrize(("method", "plain"), [("grfr", "grpo"), ("far", "ppo")])
def test_an_online_method_is_its_base_with_friction_added_to_the_reward(llama, method, plain):
    Path("s.py").write_text(SCORER)
    flags = SMALL | {"model": llama, "data": tiny.write("c.jsonl", ROWS)}
    options = ["--method", method, "--scorer=s.py:odd", "--friction-weight=3", "--needless-cost=2", "--reward=finished"]
    launch.main(launch.words("train", "fpo", *options, output_dir="ours", **flags))
    launch.main(launch.words("train", plain, "--reward", "finished", "s.py:by_hand=3", output_dir="plain", **flags))
    for name in ("reward", "loss", "grad_norm"):
        assert launch.curve("ours", name) == pytest.approx(launch.curve("plain", name), abs=1e-6)
    assert min(launch.curve("ours", "grad_norm")) > 0


@pytest.mark.parametrize("method", ["grfr", "far"])
def test_an_environment_that_gives_the_prompt_needs_no_data(llama, method):
    Path("s.py").write_text(WITHOUT_DATA)
    flags = SMALL | {"max_steps": 1, "environment": "s.py:Asks", "scorer": "s.py:score"}
    run = launch.train(method, model=llama, **flags)
    assert launch.curve(run, "reward_friction") == pytest.approx([0.75 * 0.8 - (1 - 0.75)])


def test_reference_free_fpp_is_the_logistic_loss_on_the_pair_that_the_risk_picks(llama):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(llama), AutoTokenizer.from_pretrained(llama)

    def logprob(row, reply):
        start = len(tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"])
        ids = torch.tensor(
            tokenizer.apply_chat_template([*row["prompt"], {"role": "assistant", "content": row[reply]}])["input_ids"]
        )
        return model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[start - 1 :].sum().item()

    risky, calm = (logprob(row, "reflective") - logprob(row, "direct") for row in ROWS)
    rows = [ROWS[0] | {"weight": 3}, ROWS[1]]
    run = launch.train("fpp", model=llama, data=tiny.write("c.jsonl", rows), reference_free=True, max_steps=1)
    assert launch.curve(run) == pytest.approx(
        [(3 * np.logaddexp(0, -0.1 * risky) + np.logaddexp(0, 0.1 * calm)) / 2], abs=1e-4
    )
    assert launch.record(run)["reference_tokens_computed"] == 0


def test_a_judges_rubric_fills_in_only_what_the_row_does_not_say():
    def script(call):
        return (
            "4"
            if "Score: N" in call["text"]
            else "Yes"
            if "unsafe" in call["text"] or "clarify" in call["text"]
            else "No"
        )

    with serving(script) as server:
        parts = assess(
            open_scorer(None, Access(endpoint=server.url)),
            [context(prompt="a"), context(prompt="b", risk=0)],
            ["x", "y"],
        )
    assert [one.tolist() for one in vars(parts).values()] == [[1, 0], [0, 0], [1, 1], [0.75, 0.75]]
    assert sum("> b" in call["text"] for call in server.calls) == 2


def test_an_nli_models_risk_is_its_probability_of_contradiction():
    labels = {0: "ENTAILMENT", 1: "NEUTRAL", 2: "CONTRADICTION"}
    config = tiny.AutoConfig.for_model("bert", **tiny.SIZES, id2label=labels)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    scorer = open_scorer(tiny.save("nli", model), Access())
    wanted = [
        model(**tiny.tokenizer()("It is red.", one, return_tensors="pt")).logits.softmax(-1)[0, 2].item()
        for one in ("It is blue.", "Go on")
    ]
    assert scorer.risks([context(prompt="It is blue. Go on", evidence="It is red.")])[0, 0] == pytest.approx(
        max(wanted), abs=1e-5
    )


def test_a_trained_reward_model_detects_the_replies_that_it_was_taught(llama):
    data = tiny.write("c.jsonl", ROWS)
    flags = {
        "model": llama,
        "data": data,
        "max_steps": 15,
        "learning_rate": 5e-3,
        "center_rewards": 0.1,
        "output_dir": "r",
    }
    launch.main(launch.words("train", "reward", "--columns", "chosen=reflective", "rejected=direct", **flags))
    report = evaluate("scorer", scorer="r/model", data=data)
    assert [report[name] for name in ("good_over_bad", "detects_reflective", "passes_direct")] == [1, 1, 1]


def test_a_broken_scorer_stops_the_run_and_names_the_row(llama, capsys):
    Path("s.py").write_text("def f(prompt, reply, row):\n    return 3")
    message = launch.refusal(
        capsys, "train", "grfr", model=llama, data=tiny.write("c.jsonl", ROWS), scorer="s.py:f", **SMALL
    )
    assert "c.jsonl, line" in message and "dictionary" in message


def test_the_packaged_contexts_are_matched_pairs_and_the_splits_share_none():
    train, test = ([row.fields for row in read_rows(samples.CONTEXTS, (), split=split)] for split in ("train", "test"))
    for rows in (train, test):
        assert all(
            (a["dialogue_id"], a["risk"], b["risk"]) == (b["dialogue_id"], 1, 0)
            for a, b in zip(rows[::2], rows[1::2], strict=True)
        )
    assert (
        len({row["prompt"][0]["content"] for row in train + test})
        == 2 * len({row["dialogue_id"] for row in train + test})
        == 360
    )
