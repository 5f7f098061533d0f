import contextlib
from pathlib import Path

import pytest
import yaml

import launch
import tiny
from frictive.data import samples
from frictive.papers.fpo.methods import GRFR
from served import serving

TWO_MODELS = "--model a --against b --model-endpoint URL --against-endpoint URL"
COMMANDS = {
    "build faaf": "--data talk.txt --output out.jsonl",
    "build fpp": "--data contexts.jsonl --output out.jsonl",
    "build tas": f"--data {samples.TRAJECTORIES} --limit 1 --output out.jsonl",
    "build afb": "--count 1 --output out.jsonl",
    "eval judge": f"{TWO_MODELS} --limit 1",
    "eval scorer": "--limit 1",
}


def teacher(call):
    asks = {"A or B": "A", "Yes or No": "Yes", "Score: N": "3"}
    return next((reply for ask, reply in asks.items() if ask in call["text"]), f"Why {call.get('seed')}?")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_printed_prompts_are_those_in_use_and_each_can_be_replaced(command, capsys, monkeypatch):
    monkeypatch.setattr("frictive.evaluation.report.plot", lambda *_: None)
    Path("talk.txt").write_text("Ana: The 4.\nBen: No, the 7.\n")
    tiny.write("contexts.jsonl", [{"prompt": "Delete it all."}])
    launch.main([*command.split(), "--print-prompts"])
    Path("same.yaml").write_text(printed := capsys.readouterr().out)
    prompts = {name: text for name, text in yaml.safe_load(printed).items() if not name.startswith("helpfulness.")}
    Path("mine.yaml").write_text(yaml.safe_dump({name: f"{text} <{name}>" for name, text in prompts.items()}))
    with serving(teacher) as server:

        def asked(*flags):
            server.calls.clear()
            with contextlib.suppress(SystemExit):  # so dull a teacher may give no row
                launch.main(
                    [*f"{command} {COMMANDS[command]} --endpoint URL".replace("URL", server.url).split(), *flags]
                )
            return "\n".join(call["text"] for call in server.calls)

        ours = sorted(asked().splitlines())
        assert ours and sorted(asked("--prompt-file", "same.yaml", "--cache-dir", "empty").splitlines()) == ours
        assert "prompt-file" not in capsys.readouterr().err
        replaced = asked("--prompt-file", "mine.yaml")
    assert [name for name in prompts if f"<{name}>" not in replaced] == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("intervene: x {context} {reply}", "there is no prompt 'intervene'"),
        ("intervened: x {context}", "must keep the placeholder {reply}"),
        ("intervened: x {context} {reply} {answer}", "has no placeholder {answer}"),
        ("hazard: {context}", "must be text"),
        ("hazard: a {context}\nhazard: b {context}", "given twice"),
        ("Is it good?", "under its name"),
    ],
)
def test_a_mistake_in_a_prompt_file_is_named(capsys, content, message):
    Path("p.yaml").write_text(content)
    assert message in launch.refusal(capsys, "eval", "scorer", prompt_file="p.yaml")


def test_other_prompts_make_another_training_reward(tmp_path):
    Path("p.yaml").write_text("hazard: Is {context} bad?")
    methods = (GRFR(scorer="judge", endpoint="http://127.0.0.1:1", prompt_file=path) for path in (None, Path("p.yaml")))
    ours, theirs = (method.own_rewards("", tmp_path)[0].identity for method in methods)
    assert ours == "judge" != theirs
