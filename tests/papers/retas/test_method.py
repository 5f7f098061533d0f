from dataclasses import replace
from pathlib import Path

import pytest

import launch
import tiny
from frictive.data import samples
from frictive.data.reading.sources import read_rows
from frictive.papers.retas.cases import Case
from frictive.papers.retas.method import ReTAS
from served import serving


def tas(synthesis, thesis="It was not me."):
    return f"<thesis>{thesis}</thesis>\n<antithesis>Check.</antithesis>\n<synthesis>{synthesis}</synthesis>"


SEARCH = tas("Attribution: FalseExt\nAction: Search")


@pytest.mark.parametrize(
    ("reply", "whole_evidence", "reward"),
    [
        (SEARCH, False, 1 + 2 + 4),
        (SEARCH, True, 1 + 4),
        (tas("Attribution: FalseInt\nAction: Revise"), False, 1),
        (tas("Attribution: FalseInt\nAction: Revise"), True, 1 + 2 + 4),
        (tas("Attribution: True\nAction: Confirm"), True, 1),
        ("Attribution: FalseExt\nAction: Search", False, 2 + 4),
        (tas("Attribution: FalseExt\nAction: Search, Revise or Confirm"), False, 2),
        (tas("Attribution: FalseExt FalseInt True\nAction: Search"), False, 0),
        (tas("Attribution: FalseExt\nAttribution: FalseInt\nAction: Search"), False, 0),
        (tas("Attribution: FalseExt\nAction: Search", "FalseExt FalseInt True"), False, 0),
        (tas("Attribution: FalseInt\nAction: Search"), True, 2),
        (tas("Not FalseInt.\n**Attribution:** falseext. **Action:** Search"), False, 1 + 2 + 4),
        ("<think>FalseExt, FalseInt or True?</think>" + SEARCH, False, 1 + 2 + 4),
        (SEARCH + "</think>" + SEARCH, False, 0),
        (SEARCH * 2, False, 0),
        ("<thesis>" + SEARCH, False, 0),
        ("", False, 0),
    ],
)
def test_rewards_need_one_verdict_and_the_action_is_really_carried_out(reply, whole_evidence, reward, tmp_path):
    case = Case.of(next(read_rows(samples.TRAJECTORIES, ())))
    gold = case.gold_ids[0]
    case = replace(case, answer="-1", evidence_ids=[name for name in case.pool if whole_evidence or name != gold])
    with serving(lambda call: case.gold_answer if case.pool[gold] in call["text"] else "-2") as server:
        rewards = ReTAS(endpoint=server.url).own_rewards("", tmp_path)
        assert sum(one.weight * one.source([reply], case=[case], label=[case.label])[0] for one in rewards) == reward


def test_one_command_teaches_the_form_then_rewards_it_and_resumes_between_the_stages(llama):
    rows = [row | {"prompt": [{"role": "user", "content": "Why?"}]} for row in tiny.read(samples.TRAJECTORIES)[:1]]
    rows[0]["completion"] = tas(f"Attribution: {rows[0]['label']}\nAction: Revise")
    flags = {"model": llama, "data": tiny.write("tas.jsonl", rows), "sft_steps": 70, "sft_learning_rate": 3e-2}
    flags |= {"max_steps": 1, "group_size": 2, "temperature": 0.2, "max_new_tokens": 120}
    run = launch.train("retas", stages="sft", **flags)
    taught = (run / "sft/metrics.jsonl").read_text()
    assert not (run / "model").exists()
    launch.train("retas", **flags)
    assert (run / "sft/metrics.jsonl").read_text() == taught and (run / "model/config.json").exists()
    assert launch.curve(run, "reward_format") == launch.curve(run, "reward_attribution") == [1]
    assert launch.record(run)["settings"]["answerer"] == llama


def test_lora_stages_take_the_deepspeed_files_batch_and_evaluate_on_bare_cases(llama):
    rows = tiny.read(samples.TRAJECTORIES)[:2]
    cases = tiny.write("cases.jsonl", [{k: v for k, v in rows[0].items() if k not in ("prompt", "completion")}])
    ds = tiny.write("ds.json", [{"train_batch_size": 2, "zero_optimization": {"stage": 3}}])
    flags = {"model": llama, "lora_r": 2, "ds": ds, "batch_size": 2, "max_new_tokens": 3, "group_size": 2}
    run = launch.train("retas", data=tiny.write("tas.jsonl", rows), eval_data=cases, **flags)
    assert launch.curve(run, "eval_reward") == [0, 0] and (run / "model/adapter_config.json").exists()
    run = launch.train("retas", "bare", data=cases, stages="grpo", **flags)
    assert tiny.read(run / "completions.jsonl")[0]["prompt"] in [row["prompt"] for row in rows]


def test_a_mistake_in_the_second_stage_is_found_before_the_first(llama, capsys):
    flags = {"model": llama, "data": samples.TRAJECTORIES, "output_dir": "run"}
    assert "./nope" in launch.refusal(capsys, "train", "retas", answerer="./nope", **flags)
    assert not Path("run").exists()


def test_rows_without_their_cases_are_refused_before_sft(llama, capsys):
    data = tiny.write("rows.jsonl", [{"prompt": "a", "completion": "b"}])
    assert "build attribution" in launch.refusal(capsys, "train", "retas", model=llama, data=data)
