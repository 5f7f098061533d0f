"""Sampling from a vLLM server, which reads each new set of weights from a folder."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from frictive.errors import RolloutError
from frictive.methods.online import VLLM_KEY_VARIABLE
from frictive.rollout.sampling import Completion, Key, Request, Sampler, Sampling
from frictive.rollout.vllm.parameters import sampling_parameters
from frictive.servers.addresses import Address
from frictive.servers.client import Server, ServerError

TIMEOUT = 3600.0
REQUESTS_AT_ONCE = 512
STEP_SECONDS = 0.02  # the longest that a step waits, since the caller may have more turns to submit


class _Logprobs(BaseModel):
    token_logprobs: list[FiniteFloat]


class _Choice(BaseModel):
    token_ids: list[int] = Field(min_length=1)
    logprobs: _Logprobs
    finish_reason: Literal["stop", "length"] | None = None  # an aborted completion is not the policy's


class _Completions(BaseModel):
    choices: list[_Choice] = Field(min_length=1, max_length=1)


class VLLMServer:
    def __init__(self, url: str) -> None:
        address = Address.parse(url, VLLM_KEY_VARIABLE)
        self._root = address.url.removesuffix("/v1")
        self._server = Server(Address(f"{self._root}/v1", address.login), VLLM_KEY_VARIABLE, TIMEOUT)
        self._adapter: str | None = None
        with _asking("list its models"):
            self._base = self._server.models()[0]

    def load(self, folder: Path) -> str:
        """Has the server read a model or an adapter. Returns the name under which it then serves it."""
        path = str(folder.resolve())
        if not (folder / "adapter_config.json").exists():
            with _asking("reload its weights (it needs VLLM_SERVER_DEV_MODE=1)"):
                self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
                if re.search(r'"success":\s*false', self._post("/reset_prefix_cache", {})):
                    raise ServerError("it keeps a prefix cache of the old weights while another client is using it.")
            return self._base
        name = f"frictive-{uuid.uuid4().hex}"  # new each time, so that nothing cached under the old adapter is used
        needs = "--enable-lora, --api-server-count 1 and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
        with _asking(f"load an adapter (it needs {needs})"):
            self._post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
            if self._adapter:
                self._post("/v1/unload_lora_adapter", {"lora_name": self._adapter})
        self._adapter = name
        return name

    @contextmanager
    def sampler(self, model: str, sampling: Sampling) -> Iterator[Sampler]:
        pool = ThreadPoolExecutor(REQUESTS_AT_ONCE)
        try:
            yield _ServerSampler(pool, partial(self._complete, model, sampling))
        finally:
            pool.shutdown(cancel_futures=True)

    def _complete(self, model: str, sampling: Sampling, request: Request) -> Completion:
        body = {"model": model, "prompt": request.prompt.tolist(), "return_token_ids": True}
        with _asking("generate"):
            reply = self._server.ask("/completions", body | sampling_parameters(request, sampling), _Completions)
            [choice] = reply.choices
            if len(choice.token_ids) != len(choice.logprobs.token_logprobs):
                raise ServerError("it did not give one log-probability for each token.")
        return Completion(choice.token_ids, choice.logprobs.token_logprobs)

    def _post(self, path: str, body: dict) -> str:
        return self._server.post(self._root + path, body)


class _ServerSampler:
    """Sends one HTTP request for each turn. The server's prefix cache shares what the prompts have in common."""

    def __init__(self, pool: ThreadPoolExecutor, complete: Callable[[Request], Completion]) -> None:
        self._pool = pool
        self._complete = complete
        self._calls: dict[Future[Completion], Key] = {}

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._calls[self._pool.submit(self._complete, request)] = request.key

    def step(self) -> dict[Key, Completion]:
        finished, _ = wait(self._calls, STEP_SECONDS, FIRST_COMPLETED)
        return {self._calls.pop(call): call.result() for call in finished}

    def release(self, episode: int) -> None:
        """The server evicts from its cache by itself."""


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        raise RolloutError(f"The vLLM server given as --vllm could not {what}: {error}") from None
