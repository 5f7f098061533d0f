from pathlib import Path

import pytest

import launch
from frictive.cli.flags import parse
from frictive.config import Settings
from frictive.errors import UserError
from frictive.methods import DPO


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
    assert "4.5" in launch.refusal(capsys, "plan", config="a.yaml")


def test_fpo_takes_one_method(capsys):
    assert "--method is given twice" in launch.refusal(capsys, "train", "fpo", "--method=far", method="fpp")
