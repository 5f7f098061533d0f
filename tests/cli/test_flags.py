import re
import tomllib
from pathlib import Path

import pytest

import launch
from frictive.api.registry import METHODS
from frictive.cli import export
from frictive.cli.flags import parse
from frictive.cli.help import HEADINGS
from frictive.config import Settings
from frictive.errors import UserError
from frictive.methods import DPO, GRPO
from frictive.options import field_types, flag


def settings(flags="", yaml=None):
    if yaml is not None:
        Path("a.yaml").write_text(yaml)
        flags += " --config a.yaml"
    (_, parsed), _ = parse("frictive", flags.split(), DPO, Settings)
    return parsed


@pytest.mark.parametrize(
    ("flags", "yaml", "data"),
    [
        ("--data a b", None, ("a", "b")),
        ("--data a --seed 1 --data=b c", None, ("a", "b", "c")),
        ("", "data: [a, b]", ("a", "b")),
        ("", "data:\n  - a\n  - org/name:train[:5]", ("a", "org/name:train[:5]")),
        ("--data a", None, "a"),
        ("", "data: [a]", "a"),
        ("--data c", "data: [a, b]", "c"),
    ],
)
def test_data_takes_several_sources_and_one_stays_a_string(flags, yaml, data):
    assert settings(flags, yaml).data == data


@pytest.mark.parametrize(
    ("yaml", "name", "value"),
    [
        ("seed: 010", "seed", 10),
        ("seed: 08", "seed", 8),
        ("seed: 0x10", "seed", 16),
        ("max_steps: 1e3", "max_steps", 1000),
        ("max_steps: 1_000", "max_steps", 1000),
        ("batch_size: 4.0", "batch_size", 4),
        ("epochs: 010", "epochs", 10.0),
        ("Learning Rate: 1e-5", "learning_rate", 1e-5),
        ("time_limit: 03:50:00", "seconds_allowed", 13800),
        ("output_dir: 1.10", "output_dir", Path("1.10")),
        ("output_dir: 2024_03_12", "output_dir", Path("2024_03_12")),
        ("output_dir: ~/runs", "output_dir", Path.home() / "runs"),
        ("data: no", "data", "no"),
        ('shuffle: "false"', "shuffle", False),
        ("shuffle: Off", "shuffle", False),
        ("no-shuffle: yes", "shuffle", False),
        ("eval_data:", "eval_data", None),
        ("columns: {prompt: 007}", "columns", ("prompt=007",)),
        ("<<: {seed: 1, epochs: 2}\nseed: 3", "seed", 3),
    ],
)
def test_yaml_means_what_a_person_reads(yaml, name, value):
    assert getattr(settings(yaml=yaml), name) == value


@pytest.mark.parametrize(
    ("flags", "yaml", "message"),
    [
        ("--beta 1 --beta 2", None, "--beta is given twice"),
        ("--lora-r 2 --lora_r=4", None, "twice, as --lora-r and as --lora_r"),
        ("--shuffle --no-shuffle", None, "twice, as --shuffle and as --no-shuffle"),
        ("--config b.yaml", "seed: 1", "--config is given twice"),
        ("--columns prompt=a --columns Prompt=b", None, "gives prompt twice"),
        ("", "seed: 1\nbeta: 1\nseed: 2", "seed is given twice, on lines 1 and 3"),
        ("", "data: a\ndata: b", "data is given twice"),
        ("", "lora_r: 2\nlora-r: 4", "twice, as lora_r and as lora-r"),
        ("", "shuffle: true\nno_shuffle: true", "shuffle is given twice"),
        ("", "columns: {prompt: a, prompt: b}", "prompt is given twice"),
        ("--data", None, "--data needs a file"),
        ("--eval-data=", None, "--eval-data needs a file"),
        ("", "data: []", "--data needs a file"),
        ("", "data: [a, null]", "data cannot be None"),
        ("", "model: [a, b]", "model cannot be"),
        ("", "output_dir: false", "output_dir cannot be"),
        ("", "model: {key: secret}", "model cannot be a mapping"),
        ("", "model: a: secret", "mapping values are not allowed here, on line 1.$"),
        ("", "shuffle: maybe", "must be true or false"),
        ("", "no_seed: 3", "unknown key 'no_seed'"),
    ],
)
def test_nothing_that_was_given_is_dropped(flags, yaml, message):
    with pytest.raises(UserError, match=message):
        settings(flags, yaml)


def test_a_count_is_not_rounded(capsys):
    Path("a.yaml").write_text("batch_size: 4.5")
    assert launch.refusal(capsys, "plan", config="a.yaml") == "error: batch_size takes a whole number, not '4.5'.\n"


def test_fpo_takes_one_method(capsys):
    assert "--method is given twice" in launch.refusal(capsys, "train", "fpo", "--method=far", method="fpp")


def test_one_message_names_every_mistake():
    yaml = (
        "epoch: 2\nseed: 1\nseed: 2\nbatch_size: 4.5\nlora_r: -1\nlora_alpha: 8\nbeta: 0\ntime_limit: soon\nmodel: [a]"
    )
    with pytest.raises(UserError) as refusal:
        settings("--lerning-rate 1 --lr-schedule wavy --max-steps 0", yaml)
    heading, *lines = str(refusal.value).splitlines()
    expected = [
        "a.yaml: seed is given twice",
        "a.yaml: unknown key 'epoch'. Did you mean epochs?",
        "a.yaml: model cannot be a list",
        "batch_size takes a whole number, not '4.5'",
        "Unknown flag --lerning-rate. Did you mean --learning-rate?",
        "--lr-schedule takes one of cosine, linear, constant, not 'wavy'",
        "beta must be above 0",
        "--max-steps must be 1 or more",
        "--lora-r must be 0 or more",
        "--time-limit takes",
    ]
    assert heading == "There are 10 mistakes:"
    assert [part for part, line in zip(expected, lines, strict=True) if part not in line] == []


def test_a_switch_may_take_a_value():
    assert [settings(flags).shuffle for flags in ("--shuffle False", "--no-shuffle", "--shuffle")] == [0, 0, 1]


@pytest.mark.parametrize("words", ["run --output out", "--output out run", "--output=out run"])
def test_a_positional_argument_may_stand_anywhere(words):
    (options,), _ = parse("frictive export", words.split(), export.Options)
    assert (options.run, options.output) == (Path("run"), Path("out"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sft", "Did you mean frictive train sft?"),
        ("train DPO", "There is no method 'DPO'. Did you mean dpo?"),
        ("train --model m", "Name a method first"),
        ("train dpo rows.jsonl", "'rows.jsonl' follows no flag"),
        ("train dpo --no-seed 3", "Unknown flag --no-seed"),
        ("train dpo --config", "--config takes one file"),
        ("export", "RUN is required.\n  - --output is required."),
    ],
)
def test_a_wrong_command_says_what_to_type(capsys, words, message):
    assert message in launch.refusal(capsys, *words.split())


def test_an_unknown_method_lists_the_methods(capsys):
    message = launch.refusal(capsys, "train", "rloo")
    assert "There is no method 'rloo'.\n" in message
    assert [name for name in METHODS if f"\n  {name} " not in message] == []


def test_the_version_is_the_packages(capsys):
    launch.main(["--version"])
    project = tomllib.loads((launch.ROOT / "pyproject.toml").read_text())["project"]
    assert capsys.readouterr().out == f"frictive {project['version']}\n"


def test_every_shared_setting_has_a_heading():
    listed = " ".join(HEADINGS.values()).split()
    assert field_types(Settings).keys() - set(listed) == set(), "Add each to HEADINGS in cli/help.py."
    assert len(listed) == len(set(listed))


def test_help_explains_each_setting_once_under_its_heading(capsys):
    with pytest.raises(SystemExit):
        launch.main(["train", "grpo", "--help"])
    sections = dict(section.split(":\n", 1) for section in capsys.readouterr().out.split("\n\n")[2:])
    assert "--loss {grpo," in sections["The method"]
    assert re.search(r"  --lora-r N\n {6}The rank of [^-]+-rank[^-]+Default:\s+0\.\n  --lora-alpha", sections["LoRA"])
    explained = re.findall(r"^  (--[\w-]+).*\n {6}(?!Default:)\S", "\n".join(sections.values()), re.MULTILINE)
    assert sorted(explained) == sorted(map(flag, [*field_types(GRPO), *field_types(Settings), "config"]))
