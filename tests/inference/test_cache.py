"""An answer is reused only if asking again would be as good."""

import json
import shutil
import sqlite3
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

import launch
import templates
import tiny
from frictive.inference.access import Access
from frictive.inference.requests import Answer, Rate, Write, asking, yes_or_no
from frictive.options import default_cache
from served import evaluate, serving

ACCESS = Access(precision="fp32")
BAD = {
    "empty": "",
    "null": {"message": {"content": None}},
    "only reasoning": "<think>Yes</think>",
    "aborted": {"message": {"content": "Yes"}, "finish_reason": "abort"},
    "failed": {"message": {"content": "Yes"}, "finish_reason": "error"},
    "half a pair": "Yes \ud83d",
    "the key": "Yes, sk-secret-1",
}


@pytest.mark.parametrize("reply", BAD.values(), ids=BAD)
def test_a_bad_reply_has_no_text_and_is_never_stored(reply, monkeypatch):
    monkeypatch.setenv("FRICTIVE_API_KEY", "sk-secret-1")
    requests, replies = [Write(asking("Well?"), 9), yes_or_no("Well?")], [reply]
    with serving(lambda call: replies[-1]) as server:
        first = Access(endpoint=server.url).teacher("m").ask(requests)
        assert not sqlite3.connect(default_cache() / "answers-v1.sqlite").execute("SELECT * FROM answers").fetchall()
        replies.append("No")
        second = Access(endpoint=server.url).teacher("m").ask(requests)
    assert all(answer.fault and not answer.text for answer in first)
    assert [answer.text for answer in second] == ["No", "No"]


def test_a_served_model_under_test_is_asked_once_in_a_command_and_again_in_the_next():
    request = Write(asking("Well?"), 9)
    with serving(lambda call: str(len(server.calls))) as server:
        first, second = (Access().agent("m", server.url) for _ in range(2))
        assert [agent.ask([request]) for agent in (first, first, second)] == [[Answer(text)] for text in "112"]


@pytest.mark.parametrize(("kind", "flags"), [("attribution", {"model": "m"}), ("scorer", {"scorer": "m"})])
def test_a_model_under_test_on_the_endpoint_is_asked_again(kind, flags):
    with serving(lambda call: "Yes") as server:
        evaluate(kind, endpoint=server.url, limit=1, **flags)
        once = len(server.calls)
        evaluate(kind, endpoint=server.url, limit=1, **flags)
    assert len(server.calls) == 2 * once > 0


def test_a_local_model_is_asked_again_once_its_generation_config_changes(llama):
    shutil.copytree(llama, "model")
    request, path = Write(asking("Why?"), 6), Path("model/generation_config.json")
    [before] = ACCESS.teacher("model").ask([request])
    path.write_text(json.dumps({"eos_token_id": list(range(tiny.VOCABULARY))}))
    [after] = ACCESS.teacher("model").ask([request])
    assert before.fault == "cut off" and len(after.text) < len(before.text)


def test_a_local_model_is_asked_again_once_a_token_that_its_template_names_changes():
    tiny.save("model", tiny.model(), "{{ pad_token }}" + tiny.CHATML)
    before = ACCESS.teacher("model").ask([yes_or_no("Well?")])
    path = Path("model/tokenizer_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": "<|im_start|>"}))
    assert ACCESS.teacher("model").ask([yes_or_no("Well?")]) != before


def test_an_agent_gets_the_prompt_of_its_training_and_a_teacher_does_not_think():
    tiny.save("model", tiny.model(), "{{ 'Do not think.' if enable_thinking is false else '' }}" + tiny.CHATML)
    tiny.save("default", tiny.model())
    asked = [ACCESS.teacher("model"), ACCESS.agent("model", may_think=True), ACCESS.teacher("default")]
    teacher, agent, default = (model.ask([yes_or_no("Well?")]) for model in asked)
    assert agent == default != teacher


def test_a_reward_model_rates_a_conversation_as_the_template_writes_it(friction_file):
    tokenizer = templates.tokenizer("deepseek_r1_distill")
    tiny.model(vocab_size=len(tokenizer)).save_pretrained("model")
    tokenizer.save_pretrained("model")
    rater = launch.train("reward", model="model", data=friction_file, max_steps=1, batch_size=1) / "model"
    prompt = asking("Why?").messages
    rows = tiny.write("rows.jsonl", [{"prompt": prompt}])
    flags = {"max_steps": 1, "group_size": 2, "max_new_tokens": 3}
    line, _ = tiny.read(
        launch.train("grpo", "grpo", model="model", data=rows, reward=rater, **flags) / "completions.jsonl"
    )
    whole = tokenizer.apply_chat_template(
        [*prompt, {"role": "assistant", "content": line["completion"]}], return_tensors="pt"
    )
    expected = AutoModelForSequenceClassification.from_pretrained(rater)(whole["input_ids"]).logits.item()
    [answer] = ACCESS.rater(str(rater)).ask([Rate(asking("Why?"), line["completion"])])
    assert [line["rewards"]["model"], *answer.scores] == pytest.approx([expected] * 2, abs=1e-5)
