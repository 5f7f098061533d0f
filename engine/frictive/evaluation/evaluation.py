"""What the `eval` commands have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import xxhash

from frictive.data.account import interpreted
from frictive.data.messages import Chat
from frictive.data.row import Row
from frictive.data.sources import read_rows
from frictive.errors import UserError
from frictive.evaluation.report import Report, claim
from frictive.options import Checked, Renaming
from frictive.teacher.access import Access
from frictive.teacher.requests import Write
from frictive.teacher.teacher import Teacher

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Evaluation(Checked, ABC):
    output_dir: Path | None = None
    """By default, a folder under runs/ that is named after the settings."""
    temperature: float = 0.0
    """For all that is generated. 0 is greedy."""
    seed: int = 0
    """For whatever is drawn or sampled."""
    max_new_tokens: int = 256
    """The longest reply of a model under test."""

    @property
    def inputs(self) -> list[str | None]:
        """The files that it reads, which its report must not replace."""
        return []

    @abstractmethod
    def report(self, access: Access) -> Report: ...

    def run(self, access: Access) -> None:
        settings = asdict(self) | {name: getattr(access, name) for name in ("endpoint", "precision", "thinking_tokens")}
        settings["request_fields"] = sorted(access.extra)  # their values may be private
        digest = xxhash.xxh3_64_hexdigest(json.dumps(settings | {"labels": None}, default=str).encode())[:8]
        folder = self.output_dir or Path("runs") / f"eval-{type(self).__name__.lower().removeprefix('eval')}-{digest}"
        claim(folder, *self.inputs)
        report = self.report(access)
        try:
            report.save(folder, settings)
        except OSError as error:
            raise UserError(f"--output-dir {folder}: {error.strerror}.") from None

    def writing(self, chat: Chat) -> Write:
        return Write(chat, self.max_new_tokens, self.temperature, self.seed if self.temperature else 0)


@dataclass(frozen=True, kw_only=True)
class OfAgents(Evaluation):
    model: str
    """The model under test."""
    against: str | None = None
    """Another to compare it with, such as the untrained model."""
    model_endpoint: str | None = None
    """A server for --model. Its key is read from FRICTIVE_MODEL_API_KEY."""
    against_endpoint: str | None = None
    """A server for --against. Its key is read from FRICTIVE_AGAINST_API_KEY."""

    def agents(self, access: Access) -> Iterator[tuple[str, Teacher]]:
        """Both are found at once, and each is let go in turn, so that one is in memory at a time."""
        waiting = {"model": access.agent(self.model, self.model_endpoint)}
        waiting |= {"against": access.agent(self.against, self.against_endpoint, "AGAINST")} if self.against else {}
        return ((side, waiting.pop(side)) for side in list(waiting))


@dataclass(frozen=True, kw_only=True)
class OnRows(Evaluation, Renaming):
    limit: int | None = None
    """Take only so many rows, drawn at random and the same each time."""

    if TYPE_CHECKING:  # each evaluation declares this flag, with its own default
        data: str

    @property
    def inputs(self) -> list[str | None]:
        return [self.data]

    def read(self, columns: Collection[str], interpret: Callable[[Row], T]) -> dict[int, T]:
        """By the row's number, from 0."""
        kept = list(interpreted(self.data, read_rows(self.data, columns, self.renames, "test"), interpret).items())
        return dict(kept[place] for place in sorted(np.random.default_rng(0).permutation(len(kept))[: self.limit]))
