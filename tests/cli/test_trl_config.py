"""A YAML file written for TRL's command line, against TRL's own classes, parser and scripts."""

import dataclasses
import importlib
import json
import os
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import trl
import yaml
from datasets import Dataset
from trl.experimental.cpo import CPOConfig
from trl.experimental.orpo import ORPOConfig
from trl.scripts.grpo import GRPOScriptArguments
from trl.scripts.utils import DatasetConfig, DatasetMixtureConfig, get_dataset

import launch
import online
import tiny
from frictive.api.registry import method_class
from frictive.cli.flags import parse
from frictive.cli.trl.trainers import TRAINERS, MixturePart
from frictive.cli.trl.untranslated import HARMLESS, NOTED, REFUSED
from frictive.config import Settings
from frictive.data.forms import said
from frictive.errors import UserError
from frictive.options import field_types

pytestmark = pytest.mark.filterwarnings("ignore")


CONFIGS = {
    "sft": trl.SFTConfig,
    "dpo": trl.DPOConfig,
    "kto": trl.KTOConfig,
    "grpo": trl.GRPOConfig,
    "reward": trl.RewardConfig,
    "simpo": CPOConfig,
    "orpo": ORPOConfig,
}
ROWS = tiny.friction_rows(12)
PAIRS = [{"prompt": row["frictive_state"] + " ", "chosen": row["chosen"], "rejected": row["rejected"]} for row in ROWS]
DATA = {
    "sft": [{"text": row["chosen"]} for row in ROWS],
    "dpo": PAIRS,
    "reward": PAIRS,
    "kto": [{"prompt": row["prompt"], "completion": row["chosen"], "label": n % 3 > 0} for n, row in enumerate(PAIRS)],
    "grpo": [{"prompt": [{"role": "user", "content": "What is 1 + 1?"}], "solution": "2"}],
}


def defaults(*classes):
    keys = (key for owner in classes for key in dataclasses.fields(owner) if key.init)
    return {
        key.name: key.default if key.default_factory is dataclasses.MISSING else key.default_factory() for key in keys
    }


def trl_defaults(method):
    script = GRPOScriptArguments if method == "grpo" else trl.ScriptArguments
    return defaults(CONFIGS[method], trl.ModelConfig, script, DatasetMixtureConfig)


def write(keys):
    Path("a.yaml").write_text(keys if isinstance(keys, str) else yaml.safe_dump(keys, sort_keys=False))
    return "a.yaml"


def folder(name, **splits):
    Path(name).mkdir()
    for split, rows in splits.items():
        tiny.write(f"{name}/{split}.jsonl", rows)
    return name


@pytest.fixture
def read(llama):
    """The settings that a file gives, with a model added to it."""

    def read(method, keys, flags=""):
        file = write(f"model_name_or_path: {llama}\n{keys if isinstance(keys, str) else yaml.safe_dump(keys)}")
        parts, _ = parse("frictive", ["--config", file, *flags.split()], method_class(method), Settings)
        return {name: value for part in parts for name, value in vars(part).items()}

    return read


@pytest.mark.parametrize("method", CONFIGS)
def test_each_key_of_trl_has_exactly_one_fate(method):
    groups = (field_types(TRAINERS[method_class(method).__name__]), HARMLESS, NOTED, REFUSED)
    assert [key for key in trl_defaults(method) if sum(key in group for group in groups) != 1] == []


@pytest.mark.parametrize("method", CONFIGS)
def test_the_defaults_are_trls(method):
    theirs = trl_defaults(method)
    ours = defaults(TRAINERS[method_class(method).__name__])
    differing = {key for key in ours.keys() & theirs.keys() if json.dumps(theirs[key]) != json.dumps(ours[key])}
    assert differing == ({"loss_type"} if method == "simpo" else set())  # CPO's own loss is not the method's
    launcher_or_former = {"num_processes", "nproc_per_node", "nnodes", "env", "warmup_ratio", "max_prompt_length"}
    assert ours.keys() - theirs.keys() <= launcher_or_former | {"router_aux_loss_coef"}
    assert defaults(MixturePart) == defaults(DatasetConfig)


@pytest.mark.parametrize("method", CONFIGS)
def test_a_file_that_spells_out_every_default_means_the_same_as_one_that_omits_them(read, method):
    keys = trl_defaults(method) | ({"loss_type": "simpo"} if method == "simpo" else {})
    del keys["model_name_or_path"]
    assert read(method, keys) == read(method, "")


def test_no_key_is_listed_that_trl_lacks():
    launcher = {"accelerate_config", "machine_rank", "main_process_ip", "main_process_port", "num_machines"}
    launcher |= {"master_addr", "master_port", "node_rank"}
    former = {"logging_dir", "overwrite_output_dir", "save_safetensors"}
    assert {*HARMLESS, *NOTED, *REFUSED}.difference(*map(trl_defaults, CONFIGS)) == launcher | former


def test_every_refusal_comes_in_one_message(read):
    with pytest.raises(UserError) as refusal:
        read("grpo", dict.fromkeys(REFUSED, "7") | {"use_peft": True, "load_in_4bit": True, "use_vllm": True})
    assert [key for key in REFUSED if f"a.yaml: {key} is not supported" not in str(refusal.value)] == []


def test_every_difference_is_logged(read, capsys):
    keys = {"use_peft": True, "load_in_4bit": True, "save_steps": 5, "hub_token": "secret"}
    read("sft", dict.fromkeys(NOTED, "7") | keys)
    log = capsys.readouterr().out
    assert log.startswith("a.yaml comes with TRL's key model_name_or_path, so it is read as TRL reads it")
    assert [key for key in (*NOTED, "lora_dropout", "save_total_limit") if f"- {key}: " not in log] == []
    assert "secret" not in log


@pytest.mark.parametrize(
    ("method", "keys", "flags", "expected"),
    [
        ("dpo", "", "", {"epochs": 3, "max_length": 1024, "seed": 42, "lora_r": 0, "learning_rate": 1e-6}),
        ("faaf", "beta: 3", "", {"beta": 3, "epochs": 3, "learning_rate": None}),
        ("ipo", "", "", {"loss": "ipo"}),
        ("kto", "desirable_weight: 2", "", {"desirable_weight": 2, "shuffle": True}),
        ("simpo", "loss_type: simpo\nsimpo_gamma: 1", "", {"simpo_gamma": 1, "cpo_alpha": 1}),
        ("sft", "lora_r: 4\nlora_alpha: 8\nuse_dora: true", "", {"lora_r": 0, "lora_alpha": None}),
        ("sft", "use_peft: true", "", {"lora_r": 16, "lora_targets": ("q_proj", "v_proj"), "learning_rate": 2e-5}),
        ("sft", "use_peft: true\nlora_r: 4", "--lora-r 2", {"lora_r": 2, "lora_alpha": 32}),
        ("sft", "use_peft: true", "--lora-r 0", {"lora_r": 0}),
        ("sft", "use_peft: true\nload_in_4bit: true", "", {"quantize": "nf4"}),
        ("sft", "", "", {"assistant_only_loss": False}),
        ("sft", "assistant_only_loss: true", "", {"assistant_only_loss": True}),
        ("sft", "max_length: null", "", {"max_length": 2048}),
        ("sft", "max_seq_length: 99\nwarmup_ratio: 0.1", "", {"max_length": 99, "warmup_steps": 0.1}),
        ("sft", "dataset_text_field: body", "", {"columns": ("text=body",)}),
        ("sft", "gradient_accumulation_steps: 3\nnum_processes: 4", "", {"batch_size": 96}),
        ("sft", "nproc_per_node: 2\nnnodes: 3", "", {"batch_size": 48}),
        ("sft", "gradient_accumulation_steps: 3", "--per_device_train_batch_size 2", {"batch_size": 6}),
        ("sft", "gradient_accumulation_steps: 3", "--batch-size 5 --bf16", {"batch_size": 5, "precision": "bf16"}),
        ("sft", "max_steps: 9", "--epochs 2", {"max_steps": None, "epochs": 2}),
        ("sft", "bf16: false\ntorch_dtype: bfloat16", "", {"precision": "bf16"}),
        ("sft", "report_to: [wandb, mlflow]", "", {"report_to": ("wandb",)}),
        ("sft", "report_to: wandb", "--report_to none", {"report_to": ()}),
        ("sft", "max_steps: 50\nsave_steps: 0.25\nsave_total_limit: 1", "", {"save_every": 13, "keep_checkpoints": 1}),
        (
            "dpo",
            "dataset_name: a/b\ndataset_config: c\neval_strategy: steps\nload_best_model_at_end: true",
            "",
            {"data": "a/b:c:train", "eval_data": "a/b:c:test", "eval_every": 10, "keep_best": "loss:min"},
        ),
        ("dpo", "dataset_name: a/b\neval_strategy: no", "--data c", {"data": "c", "eval_data": None}),
        (
            "dpo",
            "datasets: [{path: a/b, split: x}, {path: json, data_files: c.jsonl}]\ntest_split_size: 0.1",
            "",
            {"data": ("a/b:x", "c.jsonl"), "held_out": 0.1},
        ),
        ("grpo", "gradient_accumulation_steps: 4", "", {"batch_size": 4, "group_size": 8, "max_new_tokens": 512}),
        ("grpo", "loss_type: cispo\nscale_rewards: false", "", {"epsilon_high": 5, "scale_rewards": "none"}),
        ("grpo", "max_tool_calling_iterations: 2", "--tools a.py:b", {"max_turns": 3}),
        ("grpo", "use_vllm: true\nvllm_mode: server", "", {"vllm": "http://127.0.0.1:8000"}),
        (
            "grpo",
            "reward_model_name_or_path: a/b\nreward_funcs: [think_format_reward]\nreward_weights: [1, 0.5]",
            "",
            {"reward": ("a/b=1.0", "format=0.5")},
        ),
    ],
)
def test_keys_become_settings(read, method, keys, flags, expected):
    found = read(method, keys, flags)
    assert {name: found[name] for name in expected} == expected


def test_the_ranks_of_the_launch_multiply_the_batch(read, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert read("dpo", "per_device_train_batch_size: 2")["batch_size"] == 6


def test_a_later_stage_names_the_output_dir_of_an_earlier_one(llama, capsys):
    shutil.copytree(llama, "earlier/model")
    Path("earlier/run.json").write_text("{}")
    file = write({"model_name_or_path": "earlier", "reward_model_name_or_path": "earlier"})
    (method, settings), _ = parse("frictive", ["--config", file], method_class("grpo"), Settings)
    assert (settings.model, *method.reward) == ("earlier/model", "earlier/model")
    assert "has its model in" in launch.refusal(capsys, "plan", model="earlier")


def test_env_is_set(read, monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "before")
    read("dpo", "env: {WANDB_PROJECT: after}")
    assert os.environ["WANDB_PROJECT"] == "after"


def test_fractions_draw_as_many_rows_as_in_trl(read):
    parts = [
        {"path": folder("a", train=PAIRS), "fraction": 0.25},
        {"path": folder("b", train=PAIRS[:9]), "fraction": 0.75},
    ]
    weights = [float(source.partition("=")[2]) for source in read("dpo", {"datasets": parts})["data"]]
    assert [12 * weights[0], 9 * weights[1]] == pytest.approx([3, 9])
    assert len(get_dataset(DatasetMixtureConfig([DatasetConfig(**part) for part in parts]))["train"]) == 3 + 9


@pytest.mark.parametrize(
    ("method", "keys", "message"),
    [
        ("dpo", "loss_type: aot", "loss_type takes one of sigmoid"),
        ("dpo", "loss_type: [sigmoid, hinge]", "one preference loss"),
        ("dpo", "num_generations: 4", "not a key of this method, but of grpo"),
        ("dpo", "num_train_epoch: 4", "Did you mean num_train_epochs?"),
        ("dpo", "rpo_alpha: 1", "unknown key 'rpo_alpha'.(?!.*cpo_alpha)"),
        ("dpo", "lr_scheduler_type: polynomial", "lr_scheduler_type cannot be 'polynomial'"),
        ("dpo", "datasets: [{path: a, splt: b}]", "datasets cannot be read, at splt"),
        ("dpo", "eval_strategy: epoch", "eval_strategy needs rows"),
        ("simpo", "loss_type: sigmoid", "loss_type cannot be 'sigmoid'"),
        ("grpo", "num_generations: 3", "must divide a step's 8"),
        ("grpo", "steps_per_generation: 3", "a step takes a whole rollout"),
        ("grpo", "reward_funcs: [absent.reward]", "there is no module 'absent'"),
        ("grpo", "group_size: 4\nmax_tool_calling_iterations: 2", "max_tool_calling_iterations for max_turns"),
    ],
)
def test_what_cannot_be_translated_is_named(read, method, keys, message):
    with pytest.raises(UserError, match=message):
        read(method, keys)


def test_a_flag_of_trls_is_answered_with_ours(capsys):
    message = launch.refusal(capsys, "train", "grpo", "--max_tool_calling_iterations", 2, "--gradient_checkpointing")
    assert "Here, see --max-turns." in message
    assert "--gradient_checkpointing. That is TRL's option. Leave it out" in message


def test_a_file_of_keys_that_both_have_keeps_our_meaning_unless_a_flag_is_trls(llama, capsys):
    file = write("learning_rate: 1e-5\nlora_r: 4\nbeta: 0.2\nmax_steps: 5\noutput_dir: out")
    (_, settings), given = parse("frictive", ["--config", file], method_class("dpo"), Settings)
    assert settings == Settings(learning_rate=1e-5, lora_r=4, max_steps=5, output_dir=Path("out"))
    assert len(given) == 5 and "read with Frictive's defaults" in capsys.readouterr().out
    (_, settings), _ = parse(
        "frictive", ["--config", file, "--model_name_or_path", llama], method_class("dpo"), Settings
    )
    assert (settings.model, settings.lora_r, settings.max_length, settings.learning_rate) == (llama, 0, 1024, 1e-5)


def test_plan_and_inspect_read_the_file(llama, capsys):
    file = write({"model_name_or_path": llama, "dataset_name": tiny.write("rows.jsonl", PAIRS), "beta": 0.2})
    launch.main(["plan", "--config", file, "--gpus", "4"])
    assert "A step of 32 rows of 1024 tokens" in capsys.readouterr().out
    launch.main(["inspect", "dpo", "--config", file, "--json"])
    assert len([json.loads(line) for line in capsys.readouterr().out.splitlines()]) == len(PAIRS)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "is_scaled_mixture"), [("sft", 0), ("dpo", 0), ("kto", 1), ("grpo", 0)])
def test_the_kinds_of_file_that_trl_documents_run(method, is_scaled_mixture):
    keys = {"model_name_or_path": online.model("model"), "dataset_name": folder("a", train=DATA[method])}
    if is_scaled_mixture:
        parts = [{"path": keys.pop("dataset_name")}, {"path": folder("b", train=DATA[method])}]
        keys |= {"datasets": parts, "num_processes": 4, "accelerate_config": "zero2"}
    if method == "grpo":
        keys["reward_funcs"] = ["accuracy_reward"]
    run = launch.train(method, config=write(keys))
    assert len(launch.curve(run)) == (3 if is_scaled_mixture or method == "grpo" else 6)
    assert (run / "model" / "config.json").exists()


@pytest.mark.slow
def test_a_file_with_qlora_evaluations_and_a_best_model_runs(llama):
    keys = {"model_name_or_path": llama, "dataset_name": folder("rows", train=PAIRS[:8], test=PAIRS[8:])}
    keys |= {"use_peft": True, "load_in_4bit": True, "learning_rate": 1e-2, "per_device_train_batch_size": 5}
    keys |= {"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 9}
    keys |= {"load_best_model_at_end": True, "metric_for_best_model": "eval_rewards/margins"}
    run = launch.train("dpo", config=write(keys))
    assert [line["step"] for line in tiny.read(run / "metrics.jsonl") if "eval_margin" in line] == [2, 4, 6]
    assert sorted(path.name for path in run.glob("checkpoints/step-*")) == ["step-2", "step-4", "step-6"]
    assert "The base was in 4 bits" in (run / "model" / "README.md").read_text()
    assert set(json.loads((run / "model" / "adapter_config.json").read_text())["target_modules"]) == {
        "q_proj",
        "v_proj",
    }


COMMON = {"use_cpu": True, "bf16": False, "logging_steps": 1, "output_dir": "trl"}
IN_ORDER = {"train_sampling_strategy": "sequential"}
ACCUMULATED = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 3e-3}


def trl_script(method, file):
    """What `trl METHOD --config FILE` runs. Returns its log."""
    script = importlib.import_module(f"trl.scripts.{method}")
    *arguments, _ = script.make_parser().parse_args_and_config(["--config", file], return_remaining_strings=True)
    with patch("transformers.Trainer.end"):  # it would destroy the process group, which later runs of ours need
        script.main(*arguments)
    (state,) = Path("trl").glob("checkpoint-*/trainer_state.json")
    return json.loads(state.read_text())["log_history"]


def assert_same_curves(run, log):
    for name in ("loss", "grad_norm"):
        expected = [line[name] for line in log if name in line]
        assert launch.curve(run, name) == pytest.approx(expected, rel=1e-4, abs=1e-5), name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "keys"),
    [
        ("dpo", ACCUMULATED | {"warmup_steps": 0.3, "lr_scheduler_type": "cosine", "adam_beta2": 0.5}),
        ("sft", {}),
        ("sft", ACCUMULATED | {"lr_scheduler_type": "constant", "warmup_steps": 3}),
        ("sft", ACCUMULATED | {"use_peft": True, "lora_dropout": 0.0}),
        ("reward", ACCUMULATED | {"num_train_epochs": 1.5}),
    ],
)
def test_one_file_trains_as_in_trl(llama, method, keys):
    file = write(
        {"model_name_or_path": llama, "dataset_name": folder("rows", train=DATA[method])} | COMMON | IN_ORDER | keys
    )
    run = launch.train(method, config=file)
    assert_same_curves(run, trl_script(method, file))


@pytest.mark.slow
def test_an_epoch_counts_each_update_of_a_rollout():
    keys = {"model_name_or_path": online.model("model"), "dataset_name": folder("rows", train=online.rows()[:3])}
    keys |= {"reward_funcs": ["online.low_tokens"], "num_generations": 4, "max_completion_length": 3}
    keys |= {"num_iterations": 2, "num_train_epochs": 2, "save_strategy": "epoch", "save_total_limit": 9}
    run = launch.train("grpo", config=write(keys))
    assert sorted(path.name for path in run.glob("checkpoints/step-*")) == ["step-4", "step-8"]


@pytest.mark.slow
def test_one_file_scores_every_token_of_a_conversation_as_trl_does(llama):
    chats = [[{"role": "user", "content": row["prompt"]}, *said(row["chosen"])] for row in PAIRS[:8]]
    chats[0].append({"role": "user", "content": "And then?"})
    rows = folder("rows", train=[{"messages": chat} for chat in chats])
    keys = {"model_name_or_path": llama, "dataset_name": rows}
    lengths = sorted(len(tiny.tokenizer().apply_chat_template(chat)["input_ids"]) for chat in chats)
    file = write(keys | COMMON | IN_ORDER | ACCUMULATED | {"num_train_epochs": 1, "max_length": lengths[-2]})
    run = launch.train("sft", config=file)
    assert launch.record(run)["rows"]["shortened"]
    assert_same_curves(run, trl_script("sft", file))


@pytest.mark.slow
def test_one_file_trains_kto_as_in_trl_on_rows_in_its_order(llama):
    keys = {"model_name_or_path": llama, "dataset_name": folder("rows", train=DATA["kto"])}
    file = write(keys | COMMON | {"per_device_train_batch_size": 4, "learning_rate": 1e-3})
    shuffled = tiny.write("shuffled.jsonl", Dataset.from_list(DATA["kto"]).shuffle(seed=42).to_list())
    run = launch.train("kto", config=file, data=shuffled, no_shuffle=True)
    assert_same_curves(run, trl_script("kto", file))


@pytest.mark.slow
def test_one_file_trains_grpo_as_in_trl_on_the_same_completions(monkeypatch):
    keys = {"model_name_or_path": online.model("model"), "dataset_name": folder("rows", train=online.rows())}
    keys |= {"reward_funcs": ["online.low_tokens"], "reward_weights": [2.0], "num_generations": 4}
    keys |= {"gradient_accumulation_steps": 3, "per_device_train_batch_size": 4, "max_completion_length": 6}
    file = write(keys | COMMON | {"learning_rate": 2e-3, "shuffle_dataset": False, "num_train_epochs": 2})
    run = launch.train("grpo", config=file)
    seen = tiny.read("seen.jsonl")

    def replay(prompts, trainer):
        drawn = [tokens for step, _, tokens in seen if step == trainer.state.global_step]
        return {"prompt_ids": tiny.tokenizer()(prompts)["input_ids"], "completion_ids": drawn, "logprobs": None}

    monkeypatch.setattr(trl, "GRPOTrainer", partial(trl.GRPOTrainer, rollout_func=replay))
    monkeypatch.setattr(sys, "path", [*sys.path])  # the script adds to it
    assert_same_curves(run, trl_script("grpo", file))
