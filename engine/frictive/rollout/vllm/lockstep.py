"""One sampler that several ranks run together, as tensor parallelism needs.

Each rank's copy of it must get the same requests at the same steps. But a rank submits a turn whenever one of its tools
returns, and does not step while it waits. So a thread on each rank drives the sampler, and the threads exchange what
their ranks have submitted.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

import torch
from torch.distributed import ProcessGroup, all_gather_object

from frictive import distributed
from frictive.rollout.sampling import Completion, Key, Request, Sampler

T = TypeVar("T")
STEPS_PER_EXCHANGE = 8  # an exchange takes a fraction of a step, and a new turn waits for the next one
WAIT_SECONDS = 0.01


@contextmanager
def in_lockstep(sampler: Sampler, group: ProcessGroup) -> Iterator[Sampler]:
    """A sampler that this rank may use as if it were alone. The block ends once every rank of the group has left it."""
    shared = _SharedSampler(sampler, group)
    with ThreadPoolExecutor(1) as thread:
        shared.driver = thread.submit(shared.drive)
        try:
            yield shared
        finally:
            shared.has_left = True
    shared.driver.result()


@dataclass(frozen=True)
class _News:
    """What a rank tells the others."""

    has_left: bool
    requests: list[Request]


class _SharedSampler:
    driver: Future[None]

    def __init__(self, sampler: Sampler, group: ProcessGroup) -> None:
        self._sampler = sampler
        self._group = group
        self._submitted: SimpleQueue[Request] = SimpleQueue()
        self._finished: SimpleQueue[tuple[Key, Completion]] = SimpleQueue()
        self._unfinished = 0  # of all ranks
        self.has_left = False

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._submitted.put(request)

    def step(self) -> dict[Key, Completion]:
        if self.driver.done():
            self.driver.result()  # it ends early only by raising
        return dict(_drain(self._finished, WAIT_SECONDS))

    def release(self, episode: int) -> None:
        """vLLM evicts from its cache by itself."""

    def drive(self) -> None:
        if distributed.device().type == "cuda":
            torch.cuda.set_device(distributed.device())  # each thread has a current device of its own
        while self._exchange():
            for _ in range(STEPS_PER_EXCHANGE):
                if self._unfinished:
                    self._advance()

    def _exchange(self) -> bool:
        """Submits every rank's new requests, in the order of the ranks. Returns whether there may be more to do."""
        size = self._group.size()
        own = _News(self.has_left, _drain(self._submitted, 0 if self._unfinished else WAIT_SECONDS))
        by_rank: list[Any] = [None] * size
        all_gather_object(by_rank, own, self._group)
        requests = [
            replace(request, key=Key(request.key.episode * size + rank, request.key.turn))
            for rank, news in enumerate(by_rank)
            for request in news.requests
        ]
        self._sampler.submit(requests)
        self._unfinished += len(requests)
        return self._unfinished > 0 or not all(news.has_left for news in by_rank)

    def _advance(self) -> None:
        for key, completion in self._sampler.step().items():
            self._unfinished -= 1
            episode, rank = divmod(key.episode, self._group.size())
            if rank == self._group.rank():
                self._finished.put((Key(episode, key.turn), completion))


def _drain(queue: SimpleQueue[T], seconds: float) -> list[T]:
    """All that is in the queue, after waiting up to `seconds` for the first item."""
    try:
        first = queue.get(timeout=seconds)
    except Empty:
        return []
    return [first, *(queue.get() for _ in range(queue.qsize()))]
