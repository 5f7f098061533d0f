"""The faults of a vLLM server, which a real one cannot be made to show. tests/real_vllm/ has the real one."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import launch
import online
import plain
import tiny


class Handler(BaseHTTPRequestHandler):
    """It ignores new weights, so it serves only a run's first step."""

    def do_GET(self):
        self.answer({"data": [{"id": "base"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server = self.server
        server.keys.add(self.headers["Authorization"])
        if server.echoes:
            self.answer({"error": {"message": "x" * 230 + self.headers["Authorization"]}}, 401)
        elif self.path == "/v1/completions":
            tokens = [body["seed"] % tiny.VOCABULARY]
            logprobs = plain.logprobs(server.model, body["prompt"] + tokens)[-1:] + server.offset
            choice = {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs.tolist()}}
            self.answer({"choices": [choice | server.changes]})
        else:
            self.answer({"success": not server.busy})

    def answer(self, content, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model = tiny.model()
        self.keys = set()
        self.offset = 0.0  # of its log-probabilities
        self.changes = {}  # to each choice
        self.echoes = False  # the key, in an error
        self.busy = False


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def train(server, folder="run", login="", **more):
    flags = {"model": online.model("model"), "data": tiny.write("rows.jsonl", online.rows()), "reward": online.REWARD}
    flags |= {"max_steps": 1, "vllm": f"http://{login}127.0.0.1:{server.server_port}"}
    return launch.train("grpo", folder, **online.FLAGS | flags | more)


def test_another_services_key_is_not_sent(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    train(server)
    assert server.keys == {"Bearer none"}


@pytest.mark.parametrize(("offset", "factor"), [(0.5, 0.60653), (-2.0, 3.0)])
def test_the_servers_own_log_probabilities_are_corrected_for_up_to_a_cap(server, monkeypatch, offset, factor):
    monkeypatch.setattr("frictive.trainer.feeds.generation.WIDEST_SAMPLER_GAP", 9)
    [exact] = launch.curve(train(server, "exact"), "grad_norm")
    server.offset = offset
    assert launch.curve(train(server), "grad_norm") == [pytest.approx(factor * exact, rel=1e-3)]


def test_a_password_reaches_the_server_and_no_file_or_log(server, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(sys, "argv", ["frictive", "--vllm", "http://ana:hunter2@127.0.0.1"])
    run = train(server, login="ana:hunter2@", report_to="wandb")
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
        ({"changes": {"token_ids": [5, 6]}}, "one log-probability for each token"),
        ({"offset": 1.0}, "by 1.00 per token"),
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
