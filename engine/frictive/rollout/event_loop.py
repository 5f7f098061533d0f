"""The background event loop on which the user's `async` functions run."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
FAILURES = (Exception, SystemExit, asyncio.CancelledError)  # the ways in which a user's function may fail


def in_background(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    return asyncio.run_coroutine_threadsafe(coroutine, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Starts the loop, once.

    It is kept for the whole run, because a function's network clients are bound to it. It has its own thread, because
    the caller's thread may already run a loop, as in a notebook.
    """
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # from a function's own task; whoever awaits that gets it too
                loop.run_forever()

    threading.Thread(target=serve, name="event loop", daemon=True).start()
    return loop
