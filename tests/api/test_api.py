import ast
import asyncio
import gc
import inspect
import json
import os
import pickle
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, get_args

import pytest
import torch
import transformers
from annotated_types import Le
from datasets import Dataset

import frictive
import launch
import sft_faaf_grpo
import tiny
from frictive import UserError
from frictive.api import keywords
from frictive.cli.methods import every_method
from frictive.config import Settings
from frictive.methods import DPO, SFT, Method
from frictive.models import loading
from frictive.options import field_types
from frictive.rollout.rewards import parsing
from frictive.trainer.job import prepare
from served import serving

ROWS = tiny.friction_rows(6)
SHORT = {"max_steps": 3, "batch_size": 2, "learning_rate": 1e-3}


def losses(run):
    return [line["loss"] for line in run.metrics if "loss" in line]


def test_the_keywords_are_the_settings_and_each_is_described():
    settings = [pair for owner in (Settings, *every_method()) for pair in field_types(owner).items()]
    declared = keywords.TrainKeywords.__annotations__
    assert declared.keys() == dict(settings).keys()
    for name, hint in settings:
        if name not in ("data", "eval_data", "reward", "columns"):  # they take objects too
            assert leaves(hint) <= leaves(declared[name]), name
    body = ast.parse(inspect.getsource(keywords.TrainKeywords)).body[0].body
    assert [type(node) for node in body[1:]] == [ast.AnnAssign, ast.Expr] * len(declared)


def leaves(hint):
    return set().union(*map(leaves, get_args(hint))) if get_args(hint) else {hint} - {...}


def test_rows_in_memory_give_the_command_lines_run(llama):
    file = tiny.write("rows.jsonl", ROWS)
    launch.main(launch.words("train", "dpo", model=llama, data=file, beta=1, **SHORT))
    (folder,) = Path("runs").iterdir()
    run = frictive.train(DPO(beta=1), model=Path(llama), data=ROWS, output_dir="list", **SHORT)
    assert losses(run) == launch.curve(folder)
    assert run.metrics == tiny.read("list/metrics.jsonl")
    for data in (Dataset.from_list(ROWS), [ROWS[:2], Path(tiny.write("rest.jsonl", ROWS[2:]))]):
        assert frictive.train("dpo", model=llama, data=data, beta=1, **SHORT).output_dir == folder
    with pytest.raises(UserError, match="data was"):
        frictive.train("dpo", model=llama, data=[*ROWS[:5], ROWS[0]], beta=1, output_dir="list", **SHORT)


def test_a_callback_stops_a_run_that_only_the_same_lambda_resumes(llama):
    def train(scale, folder, callbacks=()):
        reward = [(lambda completion_ids: [scale * ids[0] for ids in completion_ids], 0.5), lambda prompts: [1] * 4]
        online = {"group_size": 2, "max_new_tokens": 3, "reward": reward, "callbacks": callbacks}
        return frictive.train("grpo", model=llama, data=ROWS, output_dir=folder, **online, **SHORT)

    seen = []
    whole = train(1, "whole", [seen.append])
    assert seen == whole.metrics
    assert seen[0]["reward"] == 0.5 * seen[0]["reward_lambda"] + seen[0]["reward_lambda_2"]
    stopped = train(1, "parts", [lambda line: line["step"] == 1])
    assert (stopped.finished, len(stopped.metrics)) == (False, 1)
    transformers.AutoModelForCausalLM.from_pretrained(stopped.model_dir)
    with pytest.raises(UserError, match=r"the reward lambda \(scale\)"):
        train(2, "parts")
    with pytest.raises(ZeroDivisionError):
        train(1, "parts", [lambda line: 1 / 0])
    resumed = train(1, "parts")
    assert launch.record("parts")["resumed_after_step"] == 2
    assert resumed.finished and losses(resumed) == losses(whole)


def test_a_method_that_was_typed_in_is_identified_by_its_content(llama):
    def train(factor):
        @dataclass(frozen=True)
        class Scaled(SFT):
            def objective(self, scores):
                return super().objective(scores).with_metrics({"factor": factor * scores.length("chosen")})

        return frictive.train(Scaled, model=llama, data=ROWS, max_steps=1, output_dir="run")

    assert train(1.0).metrics == train(1.0).metrics
    with pytest.raises(UserError, match=r"the method \(Scaled\)"):
        train(2.0)


def test_a_function_in_a_methods_field_is_identified_by_its_content(llama):
    @dataclass(frozen=True)
    class Shaped(SFT):
        shape: object = None

    def identity(shape):
        return prepare(Shaped(shape=shape), Settings(model=llama, data=tiny.write("rows.jsonl", ROWS)), ()).identity

    first, again, other = (lambda x: x + 1), (lambda x: x + 1), (lambda x: x + 2)
    assert identity(first) == identity(again) != identity(other)


def test_a_call_expands_the_home_folder_and_ignores_the_callers_torch_modes(llama, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    settings = {"model": llama, "data": ROWS, "max_steps": 1, "batch_size": 2}
    with torch.inference_mode(), torch.autocast(tiny.DEVICE.type):
        run = frictive.train("sft", output_dir="~/run", time_limit=3600, **settings)
    assert run.output_dir == tmp_path / "home" / "run"
    assert losses(run) == losses(frictive.train("sft", **settings))


@pytest.mark.parametrize("stop", [None, "callback", "time"])
def test_the_process_is_left_as_it_was_and_the_model_is_freed(llama, monkeypatch, stop):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        randomness = torch.get_rng_state().tolist(), random.getstate()
        bars = transformers.logging.is_progress_bar_enabled()
        return dict(os.environ), handlers, gc.get_threshold(), torch.get_num_threads(), randomness, bars

    def load_policy(*arguments, load=loading.load_policy, **options):
        model = load(*arguments, **options)
        alive.extend(map(weakref.ref, [model, *model.parameters()]))
        return model

    alive = []
    monkeypatch.setattr(loading, "load_policy", load_policy)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    transformers.logging.enable_progress_bar()
    gc.set_threshold(*gc.get_threshold()[:2], 10)  # an earlier test's command has left it as a run would set it
    before = state()
    if stop == "time":
        with pytest.raises(frictive.Stopped, match="time limit"):
            frictive.train("sft", model=llama, data=ROWS, time_limit="0.001", **SHORT)
        gc.collect()
    else:
        frictive.train("dpo", model=llama, data=ROWS, callbacks=[lambda line: bool(stop)], **SHORT)
    assert state() == before
    assert alive and not any(reference() is not None for reference in alive)


def test_it_runs_in_an_event_loop_off_the_main_thread_and_times_the_call(llama, monkeypatch, capsys):
    async def reward(completion_ids):
        return [ids[0] for ids in completion_ids]

    async def cell():
        online = {"group_size": 2, "max_new_tokens": 2, "reward": reward}
        return frictive.train("grpo", model=llama, data=ROWS, time_limit="1h", **online, **SHORT)

    monkeypatch.setattr("psutil.Process.create_time", lambda _: time.time() - 7200)
    with ThreadPoolExecutor() as pool:
        assert pool.submit(asyncio.run, cell()).result().finished
    assert "step 3/3" in capsys.readouterr().out


@dataclass(frozen=True)
class Bounded(SFT):
    share: Annotated[float, Le(1)] = 0.5


class Undecorated(DPO):
    beta: float = 0.5


@dataclass(frozen=True)
class Untyped(DPO):
    beta = 0.5


@dataclass(frozen=True)
class Seeded(SFT):
    seed: int = 3


class Averaged(SFT):
    def objective(self, scores):
        return super().objective(scores).with_metrics({"mean": scores.logprob("chosen").mean().detach()})


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("dop", {}, "Did you mean dpo?"),
        (3, {}, "There is no method 3"),
        ("dpo", {"lerning_rate": 1}, "Did you mean learning_rate?"),
        ("sft", {"beta": 1}, "SFT has no setting 'beta'"),
        ("dpo", {"batch_size": "8"}, "batch_size takes a value of type int"),
        ("dpo", {"batch_size": True}, "batch_size takes a value of type int"),
        ("dpo", {"batch_size": 2.5}, "batch_size cannot be 2.5"),
        ("dpo", {"shuffle": "no"}, "shuffle takes a value of type bool"),
        ("dpo", {"precision": "int8"}, "'bf16', 'fp16' or 'fp32'"),
        ("dpo", {"batch_size": 0}, "must be 1 or more"),
        ("dpo", {"learning_rate": float("nan")}, "must be 0 or more"),
        ("ppo", {"gamma": 1.5}, "must be 1 or less"),
        (Bounded, {"share": 2}, "must be 1 or less"),
        (Method, {}, "must define objective, sequences, columns"),
        (Undecorated, {}, "Undecorated.beta would be ignored"),
        (Untyped(), {}, "Untyped.beta would be ignored"),
        (Seeded, {}, "Seeded.seed is already a setting"),
        (Averaged, {}, "'mean' must be a tensor with a value for each row"),
        ("dpo", {"model": torch.nn.Identity()}, "model cannot be"),
        ("dpo", {"data": None}, "Pass data"),
        ("dpo", {"data": ROWS[0]}, "not dict"),
        ("dpo", {"data": []}, "there are no rows"),
        ("dpo", {"data": [ROWS[0], "text"]}, "row 2: a row is a dictionary"),
        ("dpo", {"data": [{"prompt": object()}]}, "row 1: a row holds text"),
        ("dpo", {"callbacks": print}, "callbacks takes a list"),
        ("grpo", {"reward": [3]}, "reward takes functions"),
    ],
)
def test_a_mistake_is_a_user_error(llama, monkeypatch, method, settings, message):
    monkeypatch.setattr(gc, "collect", lambda: 0)  # nothing is loaded, and it is slow
    with pytest.raises(UserError) as refusal:
        frictive.train(method, **{"model": llama, "data": ROWS} | settings)
    assert message in str(refusal.value)


def test_the_example_trains_each_stage_from_the_last(llama):
    runs = sft_faaf_grpo.main(llama, steps=2, max_new_tokens=4)
    starts = [launch.record(run.output_dir)["settings"]["model"] for run in runs]
    assert starts == [llama, str(runs[0].model_dir), str(runs[1].model_dir)]
    assert all(line["grad_norm"] > 0 for run in runs for line in run.metrics)


def test_building_and_evaluating_are_functions():
    with pytest.raises(UserError, match="needs the setting 'output'"):
        frictive.build("fpp", data=ROWS)
    contexts = tiny.read(Path(frictive.data.samples.CONTEXTS, "false_premise_train.jsonl"))[:3]
    with serving(lambda call: "A") as server:
        url = server.url
        built = frictive.build("fpp", data=contexts, output="pairs.jsonl", endpoint=url, held_out=0)
        assert len(tiny.read(built)) == 3
        models = {"model": "a", "against": "b", "model_endpoint": url, "against_endpoint": url, "endpoint": url}
        reports = [frictive.evaluate("judge", data=rows, **models) for rows in (ROWS[:2], ROWS[2:5])]
    stored = [json.loads(path.read_text()) for path in Path("runs").glob("*/report.json")]
    assert len(stored) == 2 and all(report in stored for report in reports)


def test_a_lambdas_name_can_be_sent_between_ranks():
    (reward,) = parsing.parse(parsing.as_specifications(lambda completions: []))
    assert pickle.loads(pickle.dumps(reward.name)) == "lambda"
