"""What release 0.3.0 stored opens whole. tests/stored/make.py made these files with that release's code."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import launch
from frictive.inference.access import Access
from frictive.inference.endpoint import Endpoint
from frictive.inference.requests import Answer, Choose, Write, asking

STORED = Path(__file__).parents[1] / "stored/0.3.0"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def stored(own_folders):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    Path("stopped").rename("runs")


@pytest.mark.parametrize("method", ["faaf", "grfr"])
def test_a_stopped_run_resumes_in_its_default_folder_to_that_releases_curve(method, capsys):
    [run] = Path("runs").glob(f"{method}-*")
    launch.main(EXPECTED["commands"][method])
    for metric, curve in EXPECTED["curves"][method].items():
        assert launch.curve(run, metric) == pytest.approx(curve, rel=1e-4, abs=1e-6)
    record = launch.record(run)
    assert (record["resumed_after_step"], record["reference_tokens_computed"], record["format"]) == (1, 0, 2)
    assert "a-private-value" not in (run / "run.json").read_text() and record["digests"]["the tokens"]
    assert "other tokens" not in capsys.readouterr().out
    launch.main(EXPECTED["commands"][method])
    assert "finished already" in capsys.readouterr().out


def test_a_private_setting_of_a_stopped_run_is_still_compared_and_is_not_shown(capsys):
    [run] = Path("runs").glob("grfr-*")
    message = launch.refusal(capsys, *EXPECTED["commands"]["grfr"][:-1], '{"user": "a-new-value"}', output_dir=run)
    assert "request was" in message and "-value" not in message


def test_a_stopped_run_whose_rows_now_give_other_tokens_resumes_and_says_so(capsys):
    template = Path("model/chat_template.jinja")
    template.write_text("Be brief." + template.read_text())
    launch.main(EXPECTED["commands"]["faaf"])
    output = capsys.readouterr().out
    assert "other tokens" in output and "Resuming after step 1" in output


def test_a_finished_lora_run_is_left_as_it_is_and_exports(capsys):
    launch.main(EXPECTED["commands"]["lora"])
    assert "finished already" in capsys.readouterr().out
    assert Path("lora/run.json").read_bytes() == (STORED / "lora/run.json").read_bytes()
    launch.main(["export", "lora", "--output", "merged"])
    logits = AutoModelForCausalLM.from_pretrained("merged")(torch.tensor([[1, 40, 50]])).logits
    assert logits[0, -1, :8].tolist() == pytest.approx(EXPECTED["lora_logits"], abs=1e-5)


def test_a_checkpoint_exports_its_master_weights():
    [checkpoint] = Path("runs").glob("faaf-*/checkpoints/step-1")
    launch.main(launch.words("export", checkpoint, output="small", precision="bf16"))
    state = load_file(checkpoint / "state.safetensors")
    for name, weight in load_file("small/model.safetensors").items():
        assert torch.equal(weight, state[f"{name}/master"].bfloat16())


def test_a_local_models_cached_answers_need_no_model(monkeypatch):
    monkeypatch.setattr("frictive.inference.local.Local.answer", lambda *_: pytest.fail("it was asked"))
    teacher = Access(cache_dir=Path("cache"), precision="fp32").teacher("model")
    answers = teacher.ask([Write(asking("Why?"), 6), Choose(asking("Well?"), ("A", "B"))])
    assert answers == [Answer(one["text"], tuple(one["shares"]), one["fault"]) for one in EXPECTED["local_answers"]]


def test_of_a_servers_cached_answers_only_the_bad_ones_are_asked_for_again(monkeypatch):
    monkeypatch.setattr(Endpoint, "_answer", lambda *_: Answer("Anew."))
    teacher = Access(endpoint=EXPECTED["url"], cache_dir=Path("cache")).teacher("m")
    answers = teacher.ask(Write(asking(text), 6) for text in ("fine", "empty", "half a pair", "reasoning"))
    assert [answer.text for answer in answers] == ["Hello.", "Anew.", "Anew.", "Anew."]
