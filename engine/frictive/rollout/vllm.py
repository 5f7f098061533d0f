"""Rollouts from a vLLM server, which reads each new set of weights from a folder."""

import os
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import openai

from frictive.errors import RolloutError
from frictive.rollout.sampler import Completion, Sampling

TIMEOUT = 3600.0
REQUESTS_AT_ONCE = 256


class Server:
    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/v1")
        key = os.environ.get("VLLM_API_KEY", "none")  # not the client's default, which is a key for another service
        self._client = openai.OpenAI(base_url=f"{self._url}/v1", api_key=key, timeout=TIMEOUT)
        with self._asking("list its models"):
            self._base = self._model = self._client.models.list().data[0].id

    def load(self, folder: Path) -> None:
        path = str(folder.resolve())
        if not (folder / "adapter_config.json").exists():
            with self._asking("reload its weights (it needs VLLM_SERVER_DEV_MODE=1)"):
                self._post("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
                self._post("/reset_prefix_cache", {})
            return
        # A new name each time, so that nothing cached under the old adapter is used.
        old, self._model = self._model, f"frictive-{uuid.uuid4().hex}"
        with self._asking("load an adapter (it needs --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1)"):
            self._post("/v1/load_lora_adapter", {"lora_name": self._model, "lora_path": path})
            if old != self._base:
                self._post("/v1/unload_lora_adapter", {"lora_name": old})

    def sample(self, prompts: list[np.ndarray], seeds: list[int], sampling: Sampling) -> list[list[Completion]]:
        """A request for each prompt, since within one the prompts would share their random draws."""
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            return list(pool.map(partial(self._group, sampling=sampling), prompts, seeds))

    def _group(self, prompt: np.ndarray, seed: int, sampling: Sampling) -> list[Completion]:
        # Spelled out, or the server would take them from the model's generation config.
        whole_distribution = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
        with self._asking("generate"):
            reply: Any = self._client.completions.create(
                model=self._model,
                prompt=[prompt.tolist()],
                n=sampling.count,
                max_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
                seed=seed,
                logprobs=0,
                extra_body=whole_distribution | {"stop_token_ids": sorted(sampling.ends), "return_token_ids": True},
            )
        choices = sorted(reply.choices, key=lambda choice: choice.index)
        return [Completion(choice.token_ids, choice.logprobs.token_logprobs) for choice in choices]

    def _post(self, path: str, body: dict[str, Any]) -> None:
        self._client.post(self._url + path, body=body, cast_to=str)

    @contextmanager
    def _asking(self, what: str) -> Iterator[None]:
        try:
            yield
        except openai.OpenAIError as error:
            raise RolloutError(f"The vLLM server given as --vllm could not {what}: {error!s:.300}") from None
