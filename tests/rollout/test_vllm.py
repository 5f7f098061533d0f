"""vLLM needs a GPU, so this is a local server with its routes and fields, which samples with `transformers`."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import launch
import online
import plain
import tiny


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"object": "list", "data": [{"id": "base", "object": "model"}]})

    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        server.keys.add(self.headers["Authorization"])
        match self.path, body:
            case _ if server.echoes:
                return self.answer({"error": {"message": "x" * 230 + self.headers["Authorization"]}}, 401)
            case "/reset_prefix_cache", _ if server.busy:
                return self.answer({"success": False})
            case "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}}:
                server.models["base"], server.stale = AutoModelForCausalLM.from_pretrained(path), True
            case "/reset_prefix_cache", _:
                server.stale = False
            case "/v1/load_lora_adapter", {"lora_name": name, "lora_path": path} if name not in server.models:
                server.models[name] = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(server.base), path)
            case "/v1/unload_lora_adapter", {"lora_name": name}:
                del server.models[name]
            case "/v1/completions", {"return_token_ids": True, "logprobs": 0} if not server.stale:
                prompts = [prompt for prompt in body["prompt"] for _ in range(body["n"])]
                server.seeds += [body["seed"]] * len(body["prompt"])
                torch.manual_seed(body["seed"])
                return self.answer({"choices": [self.complete(body, *pair) for pair in enumerate(prompts)]})
            case _:
                return self.send_error(400)
        return self.answer({})

    def complete(self, body, index, prompt):
        model = self.server.models[body["model"]]
        options = {"max_new_tokens": body["max_tokens"], "eos_token_id": body["stop_token_ids"], "top_k": body["top_k"]}
        whole = model.generate(input_ids=torch.tensor([prompt]), do_sample=True, **options)[0].tolist()
        logprobs = (plain.logprobs(model, whole)[len(prompt) - 1 :] + self.server.offset).tolist()
        choice = {"index": index, "token_ids": whole[len(prompt) :], "logprobs": {"token_logprobs": logprobs}}
        return choice | self.server.changes

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


@pytest.fixture
def server():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.base, server.stale, server.offset, server.keys = online.model("model"), False, 0.0, set()
        server.seeds, server.changes, server.echoes, server.busy = [], {}, False, False
        server.models = {"base": AutoModelForCausalLM.from_pretrained(server.base)}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def train(server, folder="run", login="", **more):
    flags = {"model": server.base, "data": tiny.write("rows.jsonl", online.rows()), "reward": online.REWARD}
    return launch.train(
        "grpo", folder, **online.FLAGS | flags | more, vllm=f"http://{login}127.0.0.1:{server.server_port}"
    )


@pytest.mark.parametrize("lora_r", [0, 2])
def test_the_server_samples_from_the_weights_of_each_step(server, monkeypatch, lora_r):
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    run = train(server, lora_r=lora_r, learning_rate=1e-2)
    assert min(launch.curve(run, "grad_norm")) > 0
    assert launch.curve(run, "sampler_gap") == pytest.approx([0] * 4, abs=1e-5)
    assert len(server.models) == 1 + bool(lora_r)
    assert server.keys == {"Bearer none"}
    assert len(set(server.seeds)) == len(server.seeds) > 4  # one for each prompt of each step


@pytest.mark.parametrize(("offset", "factor"), [(0.5, 0.60653), (-2.0, 3.0)])
def test_the_servers_own_log_probabilities_are_corrected_for_up_to_a_cap(server, monkeypatch, offset, factor):
    monkeypatch.setattr("frictive.trainer.feeds.generation.WIDEST_SAMPLER_GAP", 9)
    [exact] = launch.curve(train(server, "exact", max_steps=1), "grad_norm")
    server.offset = offset
    assert launch.curve(train(server, max_steps=1), "grad_norm") == [pytest.approx(factor * exact, rel=1e-3)]


def test_a_server_with_another_base_model_is_refused(server, capsys):
    server.offset = 1.0
    with pytest.raises(SystemExit):
        train(server)
    assert "Restart it on this run's base model" in capsys.readouterr().err


def test_a_password_reaches_the_server_and_no_file_or_log(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(sys, "argv", ["frictive", "--vllm", "http://ana:hunter2@127.0.0.1"])
    run = train(server, login="ana:hunter2@", max_steps=1, report_to="wandb")
    assert server.keys == {f"Basic {base64.b64encode(b'ana:hunter2').decode()}"}
    assert launch.record(run)["settings"]["vllm"] == f"http://127.0.0.1:{server.server_port}"
    assert "hunter2" not in str(capsys.readouterr())
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"echoes": True}, "Bearer [key]"),
        ({"busy": True}, "prefix cache of the old weights"),
        ({"changes": {"logprobs": {"token_logprobs": [None]}}}, "no valid choices.0.logprobs"),
        ({"changes": {"finish_reason": "abort"}}, "no valid choices.0.finish_reason"),
    ],
)
def test_a_servers_fault_is_one_message_without_the_key(server, monkeypatch, capsys, fault, message):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2" * 9)
    vars(server).update(fault)
    with pytest.raises(SystemExit) as ending:
        train(server)
    error = capsys.readouterr().err
    assert ending.value.code == 2 and message in error and "hunter" not in error
