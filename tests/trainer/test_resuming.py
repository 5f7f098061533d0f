"""A folder's run is taken up only if all that decides its result is as it was."""

import json
import shutil
from datetime import date
from pathlib import Path

import pytest

import launch
import online
import tiny
from frictive.user_code.plugins import code_digests, function_at, module_at

REWARDS = """import weights

def first(completion_ids, trainer_state, **_):
    return [weights.SCALE * tokens[0] for tokens in completion_ids]

def second(completion_ids, trainer_state, **_):
    return [1 / (trainer_state.global_step - 1) for _ in completion_ids]
"""
METHOD = """from dataclasses import dataclass
from frictive.methods import SFT

@dataclass(frozen=True)
class Mine(SFT):
    def objective(self, scores):
        loss = super().objective(scores)
        return loss._replace(losses=loss.losses * 1)
"""


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def stop_after_a_step(command):
    with pytest.raises(SystemExit) as ending:
        launch.main([*command, "--time-limit=0.001"])
    assert ending.value.code == 0


@pytest.fixture
def sft(llama, friction_file):
    shutil.copytree(llama, "model")
    return launch.words("train", "sft", model="model", data=friction_file, max_steps=2, batch_size=2)


@pytest.fixture
def grpo(llama):
    Path("mine.py").write_text(REWARDS)
    Path("weights.py").write_text("SCALE = 1\n")
    rows = tiny.write("rows.jsonl", online.rows())
    return launch.words("train", "grpo", model=llama, data=rows, **online.FLAGS | {"max_steps": 2})


def test_an_edit_to_a_reward_or_to_what_it_imports_is_refused_by_name_until_it_is_undone(grpo, capsys):
    launch.main(command := [*grpo, "--reward", "mine.py:first"])
    for file, old, new in (("mine.py", "tokens[0]", "tokens[-1]"), ("weights.py", "1", "2")):
        edit(file, old, new)
        message = launch.refusal(capsys, *command)
        assert "the reward first (" in message and file in message and "--output-dir" in message
        edit(file, new, old)
    launch.main(command)
    assert "finished already" in capsys.readouterr().out and len(list(Path("runs").iterdir())) == 1


def test_only_the_function_whose_error_stopped_the_run_may_change_and_only_once(grpo, capsys):
    command = [*grpo, "--output-dir=run", "--reward", "mine.py:first", "mine.py:second"]
    assert "second raised ZeroDivisionError" in launch.refusal(capsys, *command)
    edit("mine.py", "- 1)", "+ 1)")
    edit("mine.py", "tokens[0]", "tokens[-1]")
    assert "change to the reward first (first())." in launch.refusal(capsys, *command)
    edit("mine.py", "tokens[-1]", "tokens[0]")
    launch.main(command)
    assert launch.record("run")["resumed_after_step"] == 1
    edit("mine.py", "+ 1)", "+ 2)")
    assert "the reward second" in launch.refusal(capsys, *command)


def test_a_reward_from_which_nothing_was_learnt_may_be_fixed(grpo, capsys):
    Path("mine.py").write_text("def first(completion_ids):\n    return [None for tokens in completion_ids]\n")
    command = [*grpo, "--reward", "mine.py:first"]
    assert "learnt nothing" in launch.refusal(capsys, *command)
    edit("mine.py", "None", "tokens[0]")
    launch.main(command)


def test_an_edit_to_a_scorer_is_refused(llama, friction_file, capsys):
    Path("scorer.py").write_text("def score(prompt, reply, row):\n    return {'intervened': 0.5, 'risk': 1}\n")
    flags = {"model": llama, "data": friction_file, "scorer": "scorer.py:score", "max_new_tokens": 2, "batch_size": 1}
    stop_after_a_step(command := launch.words("train", "grfr", **flags))
    edit("scorer.py", "0.5", "0.7")
    assert "the reward friction (score(), scorer.py)" in launch.refusal(capsys, *command)


def test_a_method_may_be_edited_after_its_own_error_and_not_otherwise(sft, capsys):
    Path("mine.py").write_text(METHOD.replace("* 1", "* undefined"))
    command = ["train", "mine.py", *sft[2:]]
    with pytest.raises(NameError):
        launch.main(command)
    edit("mine.py", "undefined", "1")
    stop_after_a_step(command)
    edit("mine.py", "* 1", "* 2")
    assert "the method (mine.py)" in launch.refusal(capsys, *command)


def test_another_template_tokenizer_or_stop_token_is_refused(sft, capsys):
    stop_after_a_step(sft)
    edits = {
        "chat_template.jinja": ("{% for", "Be brief.{% for", "the tokens (--data)"),
        "tokenizer.json": ('"normalizer": null', '"normalizer": {"type": "Lowercase"}', "the tokens (--data)"),
        "generation_config.json": ('"eos_token_id": 2', '"eos_token_id": [2, 7]', ""),
    }
    for file, (old, new, more) in edits.items():
        edit(f"model/{file}", old, new)
        message = launch.refusal(capsys, *sft)
        assert f"the model ({file})" in message and more in message
        edit(f"model/{file}", new, old)


def test_a_template_that_prints_the_date_keeps_the_runs_first_day(sft, monkeypatch):
    def set_day(day):
        monkeypatch.setattr("frictive.data.chat.template.date", type("date", (), {"today": lambda: date(2030, 1, day)}))

    edit("model/chat_template.jinja", "{% for", "{{ strftime_now('%A %d') }}{% for")
    set_day(1)
    launch.main([*sft, "--output-dir=unbroken"])
    stop_after_a_step([*sft, "--output-dir=run"])
    set_day(2)
    launch.main([*sft, "--output-dir=run"])
    launch.main([*sft, "--output-dir=later"])
    assert launch.curve("run") == launch.curve("unbroken") != launch.curve("later")


def test_a_finished_run_without_its_model_is_an_error(sft, capsys):
    launch.main(command := [*sft, "--output-dir=run"])
    weights = Path("run/model/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1])
    assert f"{weights} is missing or damaged" in launch.refusal(capsys, *command)
    shutil.rmtree("run/model")
    assert "run/model is missing" in launch.refusal(capsys, *command)
    Path("run/run.json").write_text(json.dumps(launch.record("run") | {"format": 99}))
    assert "newer Frictive" in launch.refusal(capsys, *command)


def test_the_code_of_a_file_is_all_that_it_imports_locally_wherever_they_lie():
    files = {
        "a/main.py": "import json, numpy, frictive.errors, importlib\nfrom pack.inner import thing\n"
        "def later():\n    import lazy\n    importlib.import_module('named')\n    import loose.leaf\n",
        "a/pack/__init__.py": "",
        "a/pack/inner.py": "from . import sibling\nthing = 1\n",
        "a/pack/sibling.py": "",
        "a/lazy.py": "import deeper\nraise SystemExit\n",
        "a/deeper.py": "import lazy\n",
        "a/named.py": "",
        "a/loose/leaf.py": "",
    }
    for name, text in (files | {"a/unused.py": "", "a/pack/unused.py": ""}).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    digests = code_digests(module_at("a/main.py"))
    assert digests.keys() == {name.removeprefix("a/") for name in files}
    Path("a").rename("b")
    assert code_digests(module_at("b/main.py")) == digests


def test_a_file_gets_the_module_that_is_beside_it_now():
    def value(folder, number):
        Path(folder).mkdir(exist_ok=True)
        Path(folder, "reward.py").write_text("import beside\ndef read():\n    return beside.VALUE\n")
        Path(folder, "beside.py").write_text(f"VALUE = {number}\n")
        return function_at(f"{folder}/reward.py:read")[0]()

    assert [value("a", 1), value("b", 2), value("b", 3), value("a", 1)] == [1, 2, 3, 1]
