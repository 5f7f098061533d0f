"""What the `eval` commands have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import xxhash

from frictive.data.account import interpreted
from frictive.data.chat.messages import Chat
from frictive.data.reading.sources import read_rows
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.evaluation import dialogues
from frictive.evaluation.overlap import Overlap, TrainingRows
from frictive.evaluation.report import Report, claim
from frictive.inference.access import Access
from frictive.inference.prompts import Prompted
from frictive.inference.requests import Write
from frictive.inference.teacher import Teacher
from frictive.options import (
    Checked,
    InMemory,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    Renaming,
    Sources,
    each_source,
    sources_label,
)
from frictive.servers.addresses import concealed

T = TypeVar("T")
ANY_ROWS = TrainingRows(dialogues.COLUMNS, dialogues.dialogue)
# The default folder is named by a hash of the settings. It ignores these always, and the next ones at their defaults.
UNNAMED = ("train_data", "prompt_file", "print_prompts")
NAMED_IF_CHANGED = ("decoding", "rubric", "threshold")


@dataclass(frozen=True, kw_only=True)
class Evaluation(Checked, ABC):
    output_dir: Path | None = None
    """The folder for the report. By default, one under runs/ that is named after the settings."""
    temperature: NonNegativeFloat = 0.0
    """The sampling temperature for all generated text. 0 is greedy."""
    seed: NonNegativeInt = 0
    """The random seed."""
    max_new_tokens: PositiveInt = 256
    """The most tokens in a reply from a model that is being evaluated."""

    @property
    def inputs(self) -> list[str | None]:
        """The files that it reads, which its report must not replace."""
        return []

    @abstractmethod
    def report(self, access: Access) -> Report: ...

    def run(self, access: Access) -> dict[str, Any]:
        reached = {name: getattr(access, name) for name in ("endpoint", "precision", "thinking_tokens")}
        settings = concealed(asdict(self) | reached)
        settings["request_fields"] = sorted(access.extra)  # their values may be private
        if isinstance(self, Prompted) and self.prompts.replaced:
            settings["replaced_prompts"] = self.prompts.replaced
        folder = self.output_dir or self._default_folder(settings)
        claim(folder, *self.inputs)
        report = self.report(access)
        try:
            report.save(folder, settings)
        except OSError as error:
            raise UserError(f"--output-dir {folder}: {error.strerror}.") from None
        return json.loads((folder / "report.json").read_text())

    def _default_folder(self, settings: dict[str, Any]) -> Path:
        usual = [name for name in NAMED_IF_CHANGED if settings.get(name) == getattr(type(self), name, None)]
        named = {name: value for name, value in settings.items() if name not in (*UNNAMED, *usual)}
        data = getattr(self, "data", ())
        if any(isinstance(source, InMemory) for source in each_source(data)):
            named["rows"] = [row.fields for row in read_rows(data, (), split="test")]  # they have no name
        digest = xxhash.xxh3_64_hexdigest(json.dumps(named | {"labels": None}, default=str).encode())[:8]
        return Path("runs") / f"eval-{type(self).__name__.lower().removeprefix('eval')}-{digest}"

    def writing(self, chat: Chat) -> Write:
        return Write(chat, self.max_new_tokens, self.temperature, self.seed if self.temperature else 0)


@dataclass(frozen=True, kw_only=True)
class OfAgents(Evaluation):
    model: str
    """The model to evaluate."""
    against: str | None = None
    """A second model to compare it with, such as the untrained one."""
    model_endpoint: str | None = None
    """The URL of a server that hosts --model. The API key is read from FRICTIVE_MODEL_API_KEY."""
    against_endpoint: str | None = None
    """The URL of a server that hosts --against. The API key is read from FRICTIVE_AGAINST_API_KEY."""

    def agents(self, access: Access, *, follow: bool = False) -> Iterator[tuple[str, Teacher]]:
        """Yields --model and then --against. Both names are checked first, and one model is in memory at a time."""
        agent = partial(access.agent, may_think=True, follows=follow)
        waiting = {"model": agent(self.model, self.model_endpoint)}
        if self.against:
            waiting["against"] = agent(self.against, self.against_endpoint, "AGAINST")
        return ((side, waiting.pop(side)) for side in list(waiting))


@dataclass(frozen=True, kw_only=True)
class OnRows(Evaluation, Renaming):
    limit: PositiveInt | None = None
    """Use only N rows. They are chosen at random, and are the same each time."""
    train_data: Sources | None = None
    """The model's training data, so that the report can count evaluation rows that it has seen. It is found
    automatically if the model is still in its run's folder."""

    if TYPE_CHECKING:  # each evaluation declares this flag, with its own default
        data: Sources

    @property
    def inputs(self) -> list[str | None]:
        return [*each_source(self.data), *each_source(self.train_data or ())]

    def overlap(self, chats: list[Chat], models: Mapping[str, str | None], rows: TrainingRows = ANY_ROWS) -> Overlap:
        """Counts the `chats` that each model was trained on. The first of the `models` is the one under test."""
        named = read_rows(self.train_data, {*rows.columns, *self.renames}, self.renames) if self.train_data else None
        return rows.overlap(chats, models, named)

    def read(self, columns: Collection[str], interpret: Callable[[Row], T]) -> dict[int, T]:
        """The interpreted rows that `--limit` keeps, by their number from 0."""
        rows = read_rows(self.data, columns, self.renames, "test")
        return dict(self.drawn(list(interpreted(sources_label(self.data), rows, interpret).items())))

    def drawn(self, items: list[T]) -> list[T]:
        """The random sample of items that `--limit` keeps, in their original order."""
        return [items[index] for index in sorted(np.random.default_rng(0).permutation(len(items))[: self.limit])]
