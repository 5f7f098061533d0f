"""Whose process this is. The command line owns its process; a call from Python borrows one, and gives it back."""

import gc
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil

from frictive import allocator

_started_at: ContextVar[float | None] = ContextVar("started_at", default=None)
_is_owned = ContextVar("is_owned", default=False)


def started_at() -> float:
    """When the call from Python began, or else the process. A time limit counts from then."""
    return _started_at.get() or psutil.Process().create_time()


def collect_rarely() -> None:
    """Importing the libraries makes a million objects that never die, and each full collection walks them all."""
    gc.set_threshold(*gc.get_threshold()[:2], 1000)


@contextmanager
def owned() -> Iterator[None]:
    """For a process that ends with the work, so that nothing needs to be put back."""
    token = _is_owned.set(True)
    try:
        yield
    finally:
        _is_owned.reset(token)


@contextmanager
def borrowed() -> Iterator[None]:
    """Puts back what the work changes for the whole process, and frees its memory."""
    if _is_owned.get():
        yield
        return
    token = _started_at.set(time.time())
    try:
        with _collecting_rarely(), _keeping_environment(), _keeping_torch(), _keeping_progress_bars():
            yield
    finally:
        _started_at.reset(token)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    thresholds = gc.get_threshold()
    collect_rarely()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def _keeping_environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _keeping_torch() -> Iterator[None]:
    """Its threads, the random states and the allocators. The caller's grad mode and autocast do not reach the work."""
    python_state = random.getstate()
    import torch

    threads = torch.get_num_threads()
    try:
        with (
            torch.random.fork_rng(range(torch.cuda.device_count())),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cuda" if torch.cuda.is_available() else "cpu", enabled=False),
        ):
            yield
    finally:
        random.setstate(python_state)
        torch.set_num_threads(threads)
        gc.collect()  # a model and its engine refer to each other
        torch.cuda.empty_cache()
        allocator.release_freed_memory()


@contextmanager
def _keeping_progress_bars() -> Iterator[None]:
    from huggingface_hub import utils as hub
    from transformers.utils import logging

    transformers_shows = logging.is_progress_bar_enabled()
    hub_hides = hub.are_progress_bars_disabled()
    try:
        yield
    finally:
        if transformers_shows and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()
        if hub_hides != hub.are_progress_bars_disabled():  # transformers switches the Hub's with its own
            (hub.disable_progress_bars if hub_hides else hub.enable_progress_bars)()
