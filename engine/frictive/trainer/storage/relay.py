"""Lets every rank use a folder of the first rank's, also where the machines share no disk.

A rank that sees the folder uses it directly. Any other sends its calls to one of those ranks, its proxy.
"""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from frictive import distributed
from frictive.errors import UserError

T = TypeVar("T")
FAILURES = (OSError, UserError)  # such as a full disk. They must leave no rank waiting


@dataclass(frozen=True)
class Relay:
    direct: list[int]  # the ranks that see the folder
    remote: list[int]  # the others

    @staticmethod
    def to(folder: Path) -> "Relay":
        """A new file shows which ranks see this very folder, and not another of the same name on their own disk."""
        if distributed.world_size() == 1:
            return Relay([0], [])

        def mark() -> str:
            marker = folder / f".{uuid.uuid4().hex}"
            marker.touch()
            return marker.name

        marker = folder / distributed.on_rank_zero(mark)
        sees = distributed.all_gather(os.access(marker, os.F_OK))
        distributed.on_rank_zero(marker.unlink)
        ranks = range(distributed.world_size())
        return Relay([rank for rank in ranks if sees[rank]], [rank for rank in ranks if not sees[rank]])

    def own_share(self, items: list[T]) -> list[T]:
        """Divides items among the ranks that see the folder."""
        rank = distributed.rank()
        return items[self.direct.index(rank) :: len(self.direct)] if rank in self.direct else []

    @contextmanager
    def calling(self, function: Callable[..., T]) -> Iterator[Callable[..., T]]:
        """Gives a version of the function that runs on a rank that sees the folder.

        Every rank must enter. A proxy answers only after its own block has ended, so the block must hold no collective.
        """
        try:
            yield function if distributed.rank() in self.direct else self._call_proxy
        except FAILURES:
            self._finish(function)
            raise
        self._finish(function)

    @property
    def _proxy(self) -> int:
        return self.direct[self.remote.index(distributed.rank()) % len(self.direct)]

    def _call_proxy(self, *arguments: Any) -> Any:
        distributed.send(arguments, self._proxy)
        answer = distributed.receive(self._proxy)
        if isinstance(answer, FAILURES):
            raise answer
        return answer

    def _finish(self, function: Callable) -> None:
        if distributed.rank() in self.remote:
            distributed.send(None, self._proxy)
        for client in self.own_share(self.remote):
            while (arguments := distributed.receive(client)) is not None:
                try:
                    answer = function(*arguments)
                except FAILURES as error:
                    answer = error
                distributed.send(answer, client)
