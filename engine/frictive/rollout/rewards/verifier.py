"""Asks Math-Verify, in a process of its own, whether two answers are equal. Any thread may ask."""

import atexit
import json
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

WORKER = Path(__file__).with_name("math_worker.py")


class Verifier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._worker: subprocess.Popen[str] | None = None
        atexit.register(self._end)

    def equal(self, gold: str, answer: str) -> bool | None:
        """None if the comparison exceeded its time or memory limit.

        That ends the worker, and the next call restarts it.
        """
        with self._lock:
            reply = ""
            try:
                worker = self._worker if self._worker and self._worker.poll() is None else self._start()
                assert worker.stdin and worker.stdout
                print(json.dumps([gold, answer]), file=worker.stdin, flush=True)
                reply = worker.stdout.readline()
            finally:
                if not reply:  # also after an interrupt, or the next question would get this one's reply
                    self._end()
        return json.loads(reply) if reply else None

    def _start(self) -> subprocess.Popen[str]:
        self._end()
        command = [sys.executable, "-P", str(WORKER)]
        pipe = subprocess.PIPE
        self._worker = worker = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True)
        assert worker.stdout
        if worker.stdout.readline() != "ready\n":
            raise RuntimeError("Math-Verify did not start. Is math-verify installed?")
        return worker

    def _end(self) -> None:
        if self._worker:
            with suppress(BrokenPipeError), self._worker as worker:
                worker.kill()
            self._worker = None
