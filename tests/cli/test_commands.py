import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import launch
import tiny
from frictive.api.registry import BUILDS, EVALUATIONS
from frictive.cli import main
from frictive.models import loading

OWN_METHOD = '''
from dataclasses import dataclass

from frictive.data import forms
from frictive.methods import Method
from frictive_kernels import Loss


@dataclass(frozen=True)
class Offset(Method):
    """Pulls the margin to a target."""

    target: float = 1.0
    columns = forms.COLUMNS

    def sequences(self, row, encoder):
        return encoder.replies(forms.pair(row))

    def objective(self, scores):
        return Loss((scores.pair().margin - self.target).square(), {})
'''


def inspected(capsys, method, **flags):
    capsys.readouterr()
    main(launch.words("inspect", method, json=True, **flags))
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.draws
def test_a_run_leaves_its_files_and_is_not_repeated_or_overwritten(llama, capsys):
    rows = tiny.friction_rows(5)
    rows[1]["rejected"], rows[3]["prompt"] = rows[1]["chosen"], "word " * 3000
    command = launch.words("train", "faaf", model=llama, data=tiny.write("rows.jsonl", rows), max_length=400)
    main(command)
    [run] = Path("runs").iterdir()
    [line] = tiny.read(run / "metrics.jsonl")
    assert (line["step"], line["loss"]) == (1, pytest.approx(1, abs=1e-4))
    assert line["tokens_flat"] > 2 * line["tokens_computed"] > 0
    assert {"seconds", "grad_norm", "margin_conditioned", "state_logratio", "accuracy_longer"} <= line.keys()
    account = launch.record(run)["rows"]
    assert (account["read"], account["shortened"], account["skipped"]) == (5, 1, {"the two replies are identical": 1})
    assert (run / "curves.png").read_bytes().startswith(b"\x89PNG")

    main([*command, "--max_tokens", "77"])
    assert f"finished already. Its results are in {run}" in capsys.readouterr().out
    assert "beta was 1.0, now 2.0" in launch.refusal(capsys, *command, beta=2, output_dir=run)
    tiny.write("rows.jsonl", rows[:4])
    assert "data was" in launch.refusal(capsys, *command, output_dir=run)
    assert tiny.read(run / "metrics.jsonl") == [line]


@pytest.mark.parametrize("method", ["faaf", "dpo", "ipo", "kto", "simpo", "orpo", "sft", "reward", "grpo", "ppo"])
def test_without_data_a_recipe_demonstrates(llama, capsys, method):
    assert f'recipe("{method}")' in (launch.ROOT / "recipes" / f"{method}.py").read_text()
    run = launch.train(method, model=llama, max_steps=1)
    assert "demonstration" in capsys.readouterr().out
    assert math.isfinite(launch.curve(run, "reward" if method in ("grpo", "ppo") else "eval_loss")[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lerning_rate": 1}, "Did you mean --learning-rate?"),
        ({"batch_size": 0}, "--batch-size must be 1 or more"),
        ({"beta": 0}, "--beta must be above 0"),
        ({"time_limit": "soon"}, "--time-limit takes"),
        ({"data": "absent.jsonl"}, "absent.jsonl: no such file"),
        ({"data": "broken.jsonl"}, "broken.jsonl, line 2"),
        ({"data": "pairs.jsonl"}, "pairs.jsonl, line 1: no column 'frictive_state'"),
        ({"columns": "promt=task"}, "Did you mean prompt?"),
        ({"max_length": 10}, "No row can be used"),
        ({"model": "./absent"}, "no such model folder"),
        ({"config": "typo.yaml"}, "unknown key 'epoch'. Did you mean epochs?"),
        ({"ds": "broken.jsonl"}, "is not JSON"),
        ({"lora_r": 2, "lora_targets": "nothing"}, "no linear layer named nothing"),
        ({"output_dir": "busy"}, "Another run is using busy"),
    ],
)
def test_a_mistake_is_named_before_the_weights_load(llama, friction_file, capsys, monkeypatch, flags, message):
    monkeypatch.delattr(loading, "load")
    Path("broken.jsonl").write_text(json.dumps(tiny.friction_rows(1)[0]) + '\n{"prompt": \n')
    tiny.write("pairs.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    Path("typo.yaml").write_text("epoch: 2")
    with FileLock("busy/.lock"):
        assert message in launch.refusal(capsys, "train", "faaf", **{"model": llama, "data": friction_file} | flags)


def test_flags_win_over_the_config_file(llama, friction_file):
    Path("a.yaml").write_text("learning-rate: 1e-3\nbeta: 3\nmax_steps: 1\nshuffle: false")
    settings = launch.record(launch.train(model=llama, data=friction_file, config="a.yaml", beta=2))["settings"]
    assert (settings["learning_rate"], settings["beta"], settings["shuffle"]) == (1e-3, 2, False)


def test_a_repeated_list_flag_adds_up(llama, capsys):
    data = tiny.write("rows.jsonl", [{"q": "One?", "a": " Two."}])
    main(["inspect", "sft", "--columns", "prompt=q", "--model", llama, "--columns=completion=a", "--data", data])
    assert "One?⟦ Two.<|im_end|>⟧" in capsys.readouterr().out


def test_a_method_of_the_users_own(llama, friction_file):
    Path("mine.py").write_text(OWN_METHOD)
    run = launch.train("mine.py", model=llama, data=friction_file, target=3, max_steps=1)
    assert launch.curve(run) == [pytest.approx(9, abs=1e-3)]


@pytest.mark.parametrize(
    ("source", "message"),
    [("\nimport absent", "mine.py, line 2: ModuleNotFoundError: No module named 'absent'"), ("def (", "line 1")],
)
def test_a_users_file_that_fails_on_import_is_named_with_its_line(capsys, source, message):
    Path("mine.py").write_text(source)
    assert message in launch.refusal(capsys, "train", "mine.py")


def test_inspect_shows_the_four_branches(llama, friction_file, capsys):
    row, tokenizer = tiny.friction_rows(1)[0], tiny.tokenizer()

    def scored(**flags):
        sequences = inspected(capsys, "faaf", model=llama, data=friction_file, **flags)[0]["sequences"]
        kept = {name: [t for t, s in zip(*one.values(), strict=True) if s] for name, one in sequences.items()}
        return {name: tokenizer.decode(tokens) for name, tokens in kept.items()}

    plain = {side: f"{row[side]}<|im_end|>\n" for side in ("chosen", "rejected")}
    state = f"<frictive_state>{row['frictive_state']}</frictive_state>"
    assert scored() == plain | {f"{side}_conditioned": f"{state}\n{text}" for side, text in plain.items()}
    assert scored(no_score_state=True) == plain | {f"{side}_conditioned": f"\n{text}" for side, text in plain.items()}
    main(launch.words("inspect", "faaf", model=llama, data=friction_file))
    assert f"⟦{plain['chosen']}⟧" in capsys.readouterr().out


def test_inspect_counts_the_distinct_prefixes_of_the_largest_row(llama, friction_file, capsys):
    sizes = []
    for row in inspected(capsys, "faaf", model=llama, data=friction_file):
        sequences = [sequence["tokens"] for sequence in row["sequences"].values()]
        sizes.append(len({tuple(tokens[:end]) for tokens in sequences for end in range(1, len(tokens) + 1)}))
    main(launch.words("inspect", "faaf", model=llama, data=friction_file))
    assert f"The largest row has {max(sizes)} tokens" in capsys.readouterr().out


def test_the_log_and_inspect_say_whether_the_chat_template_was_applied(llama, capsys):
    rows = [{"prompt": "One?", "completion": " Two."}] + [{"instruction": "One?", "output": "Two."}] * 2
    flags = {"model": llama, "data": tiny.write("rows.jsonl", rows)}
    for command in ("inspect", "train"):
        main(launch.words(command, "sft", **flags))
        printed = capsys.readouterr().out
        assert "chat template applied to 2 rows" in printed
        assert "chat template not applied to 1 row," in printed


def test_a_spreadsheets_file_gives_the_clean_files_tokens(llama, capsys):
    rows = [
        {"prompt": "Code;\nname?", "chosen": "007", "rejected": "NA"},
        {"prompt": "1e3", "chosen": "é", "rejected": "null"},
    ]
    with Path("saved.CSV").open("w", encoding="utf-8-sig", newline="\r\n") as file:
        writer = csv.writer(file, delimiter=";", lineterminator="\n")
        writer.writerows([["My pairs"], [], ["Question", "CHOSEN", "Rejected"], *map(dict.values, rows), ["", "", ""]])
    clean = inspected(capsys, "dpo", model=llama, data=tiny.write("clean.jsonl", rows))
    assert len(clean) == 2
    assert inspected(capsys, "dpo", model=llama, data="saved.CSV", columns="prompt=question") == clean


def test_intervene_gives_back_what_the_model_was_taught(llama, capsys):
    rows = [
        {"prompt": "Ana: E and 4.", "frictive_state": "Ana wants the 4.", "chosen": "Why the 4?"},
        {
            "prompt": "Ben: Green is ten, it looks the same.",
            "frictive_state": "Ben guesses.",
            "chosen": "Did you weigh it?",
        },
    ]
    data = tiny.write("rows.jsonl", rows)
    run = launch.train("sft", model=llama, data=data, max_steps=60, learning_rate=2e-2)
    capsys.readouterr()
    main(launch.words("intervene", model=run / "model", data=data, json=True))
    replies = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(r["frictive_state"], r["intervention"]) for r in replies] == [
        (r["frictive_state"], r["chosen"]) for r in rows
    ]


def test_help_and_a_mistyped_flag_import_no_torch():
    commands = [["train", name, "--help"] for name in ("faaf", "ppo", "fpo", "retas")] + [["train", "dpo", "--betta=1"]]
    commands += [[name, "--help"] for name in ("plan", "export", "intervene")] + [["inspect", "sft", "--help"]]
    commands += [[name, kind, "--help"] for name, kinds in (("build", BUILDS), ("eval", EVALUATIONS)) for kind in kinds]
    script = (
        f"import contextlib, sys\nfrom frictive.cli import main\nfor words in {commands}:\n"
        "    with contextlib.suppress(SystemExit): main(words)\nassert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
