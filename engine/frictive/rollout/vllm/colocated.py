"""vLLM in the training process. It holds memory only while it samples, and is given the weights each time it wakes."""

import copy
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from peft import PeftModel
from torch import nn

from frictive import distributed
from frictive.errors import UnsupportedByVLLM
from frictive.rollout.sampling import Completion, Key, Request, Sampler, Sampling
from frictive.rollout.vllm import private_names, weights
from frictive.rollout.vllm.isolation import isolated, torch_random_state_kept
from frictive.rollout.vllm.lockstep import in_lockstep
from frictive.rollout.vllm.parameters import sampling_parameters
from frictive.tree.scoring import language_model

DISCARD_EVERYTHING = 2  # a level of sleep. Gathering the weights again is faster than a copy to the host and back.
# How vLLM fails on a model that it does not support. That is the same on every rank, unlike a lack of memory.
MODEL_ERRORS = (ValueError, NotImplementedError, AssertionError, LookupError, AttributeError, TypeError)


@dataclass(frozen=True)
class Limits:
    """What the memory plan allows vLLM on each rank."""

    tensor_parallel: int  # ranks that hold one copy of the model between them
    cache_bytes: int  # of keys and values
    sequence_tokens: int  # in the longest
    step_sequences: int
    step_tokens: int


class ColocatedVLLM:
    """A vLLM engine in this process. Every rank must call the same methods in the same order."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, gather: weights.Gather, limits: Limits) -> None:
        """Starts vLLM and loads the weights, so that an unsupported model is refused now and not during a rollout."""
        self._model = model
        self._gather = gather
        self._is_split = limits.tensor_parallel > 1
        self._adapter = weights.Adapter(model) if isinstance(model, PeftModel) else None
        with isolated():
            with _as_unsupported("run this model"):
                self._engine = _start(model, dtype, limits, self._adapter)
            try:
                with _as_unsupported("load this model's weights"):
                    self._load_weights()
            except UnsupportedByVLLM:
                self.close()
                raise
            self._engine.sleep(DISCARD_EVERYTHING)

    @contextmanager
    def sampler(self, sampling: Sampling) -> Iterator[Sampler]:
        from vllm.distributed import get_tp_group

        self._engine.wake_up(["weights"])
        lora_request = self._load_weights()
        self._engine.wake_up(["kv_cache"])
        sampler = _EngineSampler(self._engine, sampling, lora_request)
        if self._is_split:
            with in_lockstep(sampler, get_tp_group().cpu_group) as shared:
                yield shared
        else:
            yield sampler
        self._engine.sleep(DISCARD_EVERYTHING)  # this also empties the prefix cache

    def close(self) -> None:
        engine = vars(self).pop("_engine")
        with isolated():
            if engine.is_sleeping():
                engine.wake_up()  # its allocator can free only memory that is mapped
            private_names.shut_down(engine)

    def _load_weights(self) -> Any:
        """Copies the policy's weights into vLLM. Returns the handle with which a request picks the adapter, if any."""
        from vllm.lora.request import LoRARequest

        base = weights.base_weights(self._model, self._gather)
        self._engine.collective_rpc("reload_weights", kwargs={"weights_iterator": base})  # it drops the last adapter
        if distributed.device().type == "cpu":
            private_names.repack_for_cpu(self._engine)
        if not self._adapter:
            return None
        request = LoRARequest("policy", lora_int_id=1, lora_path="in memory")
        tensors = self._adapter.tensors(self._gather)
        if left_out := private_names.add_adapter(self._engine, request, tensors, self._adapter.rank):
            raise UnsupportedByVLLM(f"it cannot apply an adapter to {left_out[0]}, which is among the --lora-targets")
        return request


class _EngineSampler:
    def __init__(self, engine: Any, sampling: Sampling, lora_request: Any) -> None:
        self._engine = engine
        self._sampling = sampling
        self._lora_request = lora_request
        self._names = map(str, itertools.count())
        self._keys: dict[str, Key] = {}

    def submit(self, requests: Sequence[Request]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        for request in requests:
            name = next(self._names)
            self._keys[name] = request.key
            parameters = SamplingParams(
                **sampling_parameters(request, self._sampling),
                detokenize=False,
                flat_logprobs=True,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"type": "token", "prompt_token_ids": request.prompt.tolist()}
            self._engine.add_request(name, prompt, parameters, lora_request=self._lora_request)

    def step(self) -> dict[Key, Completion]:
        with torch_random_state_kept():  # it draws from torch's generator too, even where every request has a seed
            results = self._engine.step()
        finished = {}
        for result in results:
            [output] = result.outputs
            logprobs = [output.logprobs.logprobs[start] for start in output.logprobs.start_indices]
            finished[self._keys.pop(result.request_id)] = Completion(list(output.token_ids), logprobs)
        return finished

    def release(self, episode: int) -> None:
        """vLLM evicts from its cache by itself."""


def _start(model: nn.Module, dtype: torch.dtype, limits: Limits, adapter: weights.Adapter | None) -> Any:
    """Starts an engine for the policy's architecture, without reading a checkpoint."""
    from vllm import EngineArgs, LLMEngine, ModelRegistry

    on_gpu = distributed.device().type == "cuda"
    arguments = EngineArgs(
        model=str(_config_folder(model)),
        dtype=dtype,
        load_format="dummy",
        skip_tokenizer_init=True,
        language_model_only=True,
        generation_config="vllm",
        logprobs_mode="processed_logprobs",  # after the temperature, top-p and top-k
        distributed_executor_backend="external_launcher",  # it joins the run's process group
        tensor_parallel_size=limits.tensor_parallel,
        disable_custom_all_reduce=True,  # its kernel cannot share memory that is in expandable segments
        enable_sleep_mode=on_gpu,
        enforce_eager=not on_gpu,
        kv_cache_memory_bytes=limits.cache_bytes,
        gpu_memory_utilization=0.01,  # given the cache's size, it only checks that this much is free
        max_model_len=limits.sequence_tokens,
        max_num_seqs=limits.step_sequences,
        max_num_batched_tokens=min(limits.step_tokens, limits.step_sequences * limits.sequence_tokens),
        disable_log_stats=True,
        **(_lora_arguments(adapter) if adapter else {}),
    )
    # vLLM's Transformers backend would patch the policy's own class, and so break the training pass.
    name = type(language_model(model)).__name__
    if name not in ModelRegistry.get_supported_archs() or arguments.create_model_config().using_transformers_backend():
        raise UnsupportedByVLLM(f"it has no native implementation of {name}")
    return LLMEngine.from_engine_args(arguments)


@contextmanager
def _as_unsupported(doing: str) -> Iterator[None]:
    try:
        yield
    except MODEL_ERRORS as error:
        said = " ".join(str(error).split())
        raise UnsupportedByVLLM(f"it cannot {doing} ({type(error).__name__}: {said:.300})") from None


def _config_folder(model: nn.Module) -> Path:
    """A folder for the model's config. It is the same in every run, as vLLM caches compiled code by this path."""
    from vllm import envs

    inner = language_model(model)
    config = copy.deepcopy(inner.config)
    config.architectures = [type(inner).__name__]
    vars(config).pop("quantization_config", None)  # it is given plain weights
    folder = Path(envs.VLLM_CACHE_ROOT, "frictive", hashlib.sha256(config.to_json_string().encode()).hexdigest())
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as draft:  # another rank may be reading the file
        config.save_pretrained(draft)
        Path(draft, "config.json").replace(folder / "config.json")
    return folder


def _lora_arguments(adapter: weights.Adapter) -> dict[str, Any]:
    from vllm.config.lora import MaxLoRARanks

    large_enough = (rank for rank in get_args(MaxLoRARanks) if rank >= adapter.rank)
    return {
        "enable_lora": True,
        "max_lora_rank": next(large_enough, adapter.rank),  # vLLM refuses the latter, and says why
        "lora_target_modules": adapter.targets,
        "enable_mixed_moe_lora_format": True,  # so that every family takes adapters on fused experts
    }
