"""vLLM takes a process for its own. This gives the run back what vLLM changes in it."""

import os
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch

from frictive import distributed
from frictive.overrides import replaced
from frictive.rollout.vllm import private_names

DEFAULTS = {"VLLM_LOGGING_LEVEL": "ERROR"}  # at every reload it would warn of the buffers that no checkpoint holds
VARIABLES = {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}


@contextmanager
def isolated() -> Iterator[None]:
    """Around starting or stopping vLLM. In between, it reads its own copy of the variables that it started with."""
    variables = {**DEFAULTS, **os.environ, **VARIABLES}
    with patch.dict(os.environ, variables), torch_random_state_kept(), ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        undo.enter_context(replaced(torch, "set_num_threads", torch.set_num_threads))  # its CPU worker disables this
        undo.enter_context(private_names.config_classes_kept())
        yield


def torch_random_state_kept() -> AbstractContextManager[None]:
    device = distributed.device()
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
