import os
import signal
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from urllib.request import urlopen

import pytest

import local_vllm
import online
from real_vllm.runs import SHAPE

collect_ignore_glob = [] if find_spec("vllm") else ["test_*.py"]  # `make test-vllm` runs them
SERVER_SECONDS = 300


@pytest.fixture(scope="session", autouse=True)
def quiet_and_local():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in local_vllm.VARIABLES.items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return online.model(tmp_path_factory.mktemp("model"), **SHAPE, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    """On a CPU, vLLM's server keeps the old weights in a tied head."""
    return online.model(tmp_path_factory.mktemp("untied"), **SHAPE, seed=1)


@pytest.fixture(scope="module")
def server(untied, tmp_path_factory):
    """The URL of vLLM's own server, which takes both weights and adapters."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    log = tmp_path_factory.mktemp("server") / "log"
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", untied]
    command += ["--host", "127.0.0.1", "--port", str(port), "--logprobs-mode", "processed_logprobs"]
    command += ["--enable-lora", "--dtype", "float32", "--enforce-eager", "--distributed-executor-backend", "uni"]
    command += ["--kv-cache-memory-bytes", str(2**26)]
    modes = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=os.environ | modes, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + SERVER_SECONDS
        while not is_up(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield url
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_up(url):
    try:
        with urlopen(f"{url}/health", timeout=5):
            return True
    except OSError:
        return False
