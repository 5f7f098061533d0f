"""Rollouts from a vLLM server, which reads each new set of weights from a folder."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from frictive.errors import RolloutError
from frictive.methods.online import VLLM_KEY_VARIABLE
from frictive.rollout.sampling import Completion, Sampling
from frictive.servers.addresses import Address
from frictive.servers.client import Server, ServerError

TIMEOUT = 3600.0
REQUESTS_AT_ONCE = 256


class _Logprobs(BaseModel):
    token_logprobs: list[FiniteFloat]


class _Choice(BaseModel):
    index: int
    token_ids: list[int] = Field(min_length=1)
    logprobs: _Logprobs
    finish_reason: Literal["stop", "length"] | None = None  # an aborted completion is not the policy's


class _Completions(BaseModel):
    choices: list[_Choice]


class VLLM:
    def __init__(self, url: str) -> None:
        address = Address.parse(url, VLLM_KEY_VARIABLE)
        self._root = address.url.removesuffix("/v1")
        self._server = Server(Address(f"{self._root}/v1", address.login), VLLM_KEY_VARIABLE, TIMEOUT)
        with _asking("list its models"):
            self._base = self._model = self._server.models()[0]

    def load(self, folder: Path) -> None:
        path = str(folder.resolve())
        if not (folder / "adapter_config.json").exists():
            with _asking("reload its weights (it needs VLLM_SERVER_DEV_MODE=1)"):
                self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
                if re.search(r'"success":\s*false', self._post("/reset_prefix_cache", {})):
                    raise ServerError("it keeps a prefix cache of the old weights while another client is using it.")
            return
        # A new name each time, so that nothing cached under the old adapter is used.
        old = self._model
        self._model = f"frictive-{uuid.uuid4().hex}"
        with _asking("load an adapter (it needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)"):
            self._post("/v1/load_lora_adapter", {"lora_name": self._model, "lora_path": path})
            if old != self._base:
                self._post("/v1/unload_lora_adapter", {"lora_name": old})

    def sample(
        self, prompts: list[np.ndarray], seeds: list[int], size: int, limit: int, sampling: Sampling
    ) -> list[list[Completion]]:
        """A request for each prompt, since within one the prompts would share their random draws."""
        return self._server.each(
            lambda i: self._group(prompts[i], seeds[i], size, limit, sampling),
            len(prompts),
            REQUESTS_AT_ONCE,
        )

    def _group(self, prompt: np.ndarray, seed: int, size: int, limit: int, sampling: Sampling) -> list[Completion]:
        request = {
            "model": self._model,
            "prompt": [prompt.tolist()],
            "n": size,
            "max_tokens": limit,
            "temperature": sampling.temperature,
            "seed": seed,
            "logprobs": 0,
            "stop_token_ids": sorted(sampling.stop_token_ids),
            "return_token_ids": True,
        }
        # Spelled out, or the server would take them from the model's generation config.
        unfiltered = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        with _asking("generate"):
            choices = self._server.ask("/completions", request | unfiltered, _Completions).choices
            if len(choices) != size:
                raise ServerError(f"it gave {len(choices)} completions of {size}.")
            if any(len(choice.token_ids) != len(choice.logprobs.token_logprobs) for choice in choices):
                raise ServerError("it did not give one log-probability for each token.")
        choices.sort(key=lambda choice: choice.index)
        return [Completion(choice.token_ids, choice.logprobs.token_logprobs) for choice in choices]

    def _post(self, path: str, body: dict) -> str:
        return self._server.post(self._root + path, body)


@contextmanager
def _asking(what: str) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        raise RolloutError(f"The vLLM server given as --vllm could not {what}: {error}") from None
