"""vLLM as the races and the tests run it: on this machine alone, and the same for TRL as for Frictive."""

import os
import sys
from functools import partial
from typing import Any

import machine
from frictive import distributed
from frictive.models.loading import DTYPES

ON_CPU = machine.DEVICE.type == "cpu"
CPU_CACHE_BYTES = 2**30
VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CACHE_ROOT": f"{sys.prefix}/cache",  # it starts a process for each architecture that is not in there
}
if ON_CPU:
    VARIABLES["TORCHDYNAMO_DISABLE"] = "1"  # even in eager mode it would compile its sampler, for minutes


def for_trl(max_length: int) -> dict[str, Any]:
    """`GRPOConfig`'s arguments. What it has no argument for is set on the class that TRL calls."""
    from trl.generation import vllm_generation

    engine: dict[str, Any] = {"dtype": DTYPES[distributed.usual_precision()]}
    if ON_CPU:
        engine |= {"enforce_eager": True, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
    vllm_generation.LLM = partial(vllm_generation.LLM, **engine)
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    return {
        "use_vllm": True,
        "vllm_mode": "colocate",
        "vllm_max_model_length": max_length,
        "vllm_importance_sampling_mode": "token_truncate",  # as ours
    }
