"""Calls the user's functions while the sampler works. Each episode has a thread of its own for this."""

import asyncio
import inspect
import threading
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from frictive.rollout.event_loop import FAILURES, in_background

Calls = SimpleQueue[tuple[Callable[[], Any], Future] | None]  # None ends them
_main_calls = Calls()


@dataclass(frozen=True)
class Raised:
    """Holds the exception that a call raised. Some, such as `StopIteration`, cannot be passed through a future."""

    error: BaseException


class Worker:
    """All calls run on one thread, because a connection may work only on the thread that opened it.

    It is a daemon, since a call that never returns must not keep the process from ending.
    """

    def __init__(self, *, on_main_thread: bool) -> None:
        """On the main thread, calls are made only during `run_here`."""
        self.on_main_thread = on_main_thread
        self._calls = _main_calls if on_main_thread else Calls()
        if not on_main_thread:
            threading.Thread(target=_serve, args=(self._calls,), name="episode", daemon=True).start()
            weakref.finalize(self, self._calls.put, None)

    async def call(self, function: Callable[[], Any]) -> Any:
        """Returns the function's result, or `Raised`. An `async` function is awaited on the caller's event loop."""
        future: Future = Future()
        self._calls.put((function, future))
        value = await asyncio.wrap_future(future)
        try:
            return await value if inspect.isawaitable(value) else value
        except FAILURES as error:
            return Raised(error)


def run_here(coroutine: Coroutine) -> Future:
    """Waits for the coroutine, and meanwhile makes the calls that it gives to the main thread."""
    future = in_background(coroutine)
    future.add_done_callback(lambda _: _main_calls.put(None))
    while not future.done():
        _serve(_main_calls)
    return future


def _serve(calls: Calls) -> None:
    while call := calls.get():
        function, future = call
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_result(Raised(error))
        del call, function, future  # they may hold the worker, whose end ends this thread
