"""The processes of a run, under `deepspeed`, `torchrun` or plain `python`."""

import os
import re
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil
import torch
from torch import Tensor, distributed

from frictive.errors import UserError

T = TypeVar("T")
TIMEOUT = timedelta(hours=1)  # for tensors
# Python objects go through a group of their own, on the CPU. Ranks wait there for slow work, such as a user's reward.
TIMEOUT_FOR_OBJECTS = timedelta(days=7)


def start() -> None:
    """The process group outlasts a run, since DeepSpeed keeps it for the next."""
    is_started = distributed.is_initialized()
    os.environ.setdefault("RANK", str(distributed.get_rank() if is_started else 0))
    os.environ.setdefault("WORLD_SIZE", str(distributed.get_world_size() if is_started else 1))
    os.environ.setdefault("LOCAL_RANK", "0")
    if torch.cuda.is_available():
        torch.cuda.set_device(device())
    elif "OMP_NUM_THREADS" not in os.environ and local_world_size() > 1:
        torch.set_num_threads(_threads_per_rank())
    if is_started:
        return
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if os.environ["WORLD_SIZE"] == "1":  # needs no port, so runs side by side cannot clash
        excepthook = sys.excepthook
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
        sys.excepthook = excepthook  # torch's starts each line of every later traceback with "[rank0]:"
    else:
        distributed.init_process_group(backend, timeout=TIMEOUT)
        _for_objects()


@cache
def _threads_per_rank() -> int:
    return max(1, torch.get_num_threads() // local_world_size())


@cache
def _for_objects() -> Any:
    return distributed.new_group(backend="gloo", timeout=TIMEOUT_FOR_OBJECTS)


def rank() -> int:
    return int(os.environ.get("RANK", "0"))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def local_world_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or "1")


def device() -> torch.device:
    return (
        torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


def usual_precision() -> Literal["bf16", "fp16", "fp32"]:
    if not torch.cuda.is_available():
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device()) >= (8, 0) else "fp16"


def free_bytes() -> int:
    """The least that any rank has."""
    return min(all_gather(own_free_bytes()))


def own_free_bytes() -> int:
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device())[0]
    return psutil.virtual_memory().available // local_world_size()


def peak_bytes() -> int:
    """The most that this rank has held: of tensors on a GPU, of everything on a CPU."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def all_reduce(tensor: Tensor) -> Tensor:
    distributed.all_reduce(tensor)
    return tensor


def all_gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values: list[Any] = [value] * world_size()
    if world_size() > 1:
        distributed.all_gather_object(values, value, _for_objects())
    return values


def send(value: Any, to_rank: int) -> None:
    distributed.send_object_list([value], to_rank, _for_objects())


def receive(from_rank: int) -> Any:
    values = [None]
    distributed.recv_object_list(values, from_rank, _for_objects())
    return values[0]


def on_rank_zero(work: Callable[[], T]) -> T:
    """The first rank does the work. Every rank gets its result, or the user's mistake that it found."""
    outcome: list[Any] = [_result_or_mistake(work) if rank() == 0 else None]
    if world_size() > 1:
        distributed.broadcast_object_list(outcome, group=_for_objects())
    return _unless_mistake(outcome[0])


def on_every_rank(work: Callable[[], T]) -> list[T]:
    """Every rank does the work, and gets all the results, or the first of the user's mistakes that they found."""
    return [_unless_mistake(outcome) for outcome in all_gather(_result_or_mistake(work))]


def _result_or_mistake(work: Callable[[], T]) -> T | UserError:
    try:
        return work()
    except UserError as mistake:
        return mistake
    except OSError as error:  # such as a full disk
        return UserError(f"{error.filename or 'A file of the run'}: {error.strerror}.")


def _unless_mistake(outcome: T | UserError) -> T:
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
