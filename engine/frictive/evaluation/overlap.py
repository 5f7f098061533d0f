"""How many of an evaluation's dialogues a model was trained on."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import chdir, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash

from frictive.data.chat.messages import Chat
from frictive.data.held_out import held_out
from frictive.data.mixture import unweighted
from frictive.data.reading.sources import read_stored_rows, restored, row_content
from frictive.data.row import Row
from frictive.errors import UnusableRow, UserError
from frictive.evaluation.runs import runs_behind
from frictive.options import sources_label


@dataclass(frozen=True)
class Overlap:
    counts: dict[str, int | None]  # by system; None where its training rows are not known
    notes: list[str]


@dataclass(frozen=True)
class TrainingRows:
    columns: Collection[str]
    dialogue: Callable[[Row], Chat]

    def overlap(self, chats: list[Chat], models: Mapping[str, str | None], named: Iterable[Row] | None) -> Overlap:
        """`named` holds the rows of --train-data. They count for the first model, with those that its runs record."""
        wanted = [list(_openings(chat))[-1] for chat in chats]
        counts: dict[str, int | None] = {}
        notes: list[str] = []
        for index, (system, model) in enumerate(models.items()):
            sets = list(self._recorded(model, notes))
            if index == 0 and named is not None:
                sets.append(self._read(named)[0])
            counts[system] = sum(any(key in known for known in sets) for key in wanted) if sets else None
            if sets:
                notes.append(f"Overlap: {counts[system]} of {len(wanted)} rows are in the training data of {model}.")
            elif index == 0 and model:
                notes.append(f"Overlap with the training data of {model} is not known. To count it, pass --train-data.")
        return Overlap(counts, list(dict.fromkeys(notes)))

    def _recorded(self, model: str | None, notes: list[str]) -> Iterator[set[int]]:
        for run in runs_behind(model):
            if not (data := run.settings["data"]):  # its environment made the prompts
                continue
            renames = dict(pair.split("=", 1) for pair in run.settings["columns"])
            try:
                with chdir(run.working_directory):
                    read = partial(read_stored_rows, unweighted(data), {*self.columns, *renames}, renames, "train")
                    known, digest = self._read(read(), _set_aside(read(), run.settings))
            except UserError as mistake:
                notes.append(f"The overlap leaves out training data that cannot be read: {mistake}")
                continue
            if digest == run.data_digest:
                yield known
            else:
                notes.append(f"The overlap leaves out {sources_label(data)}, which has changed since training.")

    def _read(self, rows: Iterable[Row], set_aside: Collection[int] = ()) -> tuple[set[int], str]:
        """The hashes of the rows' dialogues, and the digest of the rows as a run would record it."""
        known = set[int]()
        digest = xxhash.xxh3_128()
        for number, row in enumerate(rows):
            digest.update(row_content(row))
            if number in set_aside:
                continue
            with suppress(UnusableRow, UserError):  # such as a plain document, which has no dialogue
                known.update(_openings(self.dialogue(restored(row))))
        if not known:
            raise UserError("no row of the training data has a dialogue.")
        return known, digest.hexdigest()


def _set_aside(rows: Iterable[Row], settings: Mapping[str, Any]) -> set[int]:
    """The numbers of the rows that a run with these settings set aside."""
    if not settings.get("held_out"):
        return set()
    return set(held_out(rows, settings["held_out"], settings["seed"]).nonzero()[0].tolist())


def _openings(chat: Chat) -> Iterator[int]:
    """Hashes the dialogue before each reply, and then all of it. System prompts, case and spacing are ignored."""
    digest = xxhash.xxh3_64()
    for turn in chat.messages:
        if turn["role"] == "assistant":
            yield digest.intdigest()
        if turn["role"] not in ("system", "developer"):
            digest.update(ascii([turn["role"], turn["content"].casefold().split()]).encode())
    yield digest.intdigest()
