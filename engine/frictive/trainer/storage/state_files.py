"""The files of a checkpoint that hold the optimiser's state, in safetensors.

Each entry is a span of a flattened tensor, and the file's metadata gives the index at which it starts. An entry that
the metadata does not name starts at 0, so the whole tensors of checkpoint format 1 are read in the same way.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from frictive.errors import UserError
from frictive.parallel.spans import Shard, Span

FILE_ELEMENTS = 2**27  # 512 MiB in fp32. A rank holds one file at a time.


def serialize(shards: Iterable[Shard]) -> Iterator[bytes]:
    """The content of each file. A shard that does not fit in one goes on in the next."""
    tensors: dict[str, Tensor] = {}
    starts: dict[str, str] = {}
    room = FILE_ELEMENTS
    for shard in shards:
        done = 0
        while done < len(shard.values):
            piece = shard.values[done : done + room]
            tensors[shard.name] = piece.to("cpu", copy=True)
            starts[shard.name] = str(shard.start + done)
            done += len(piece)
            room -= len(piece)
            if not room:
                yield save(tensors, starts)
                tensors.clear()
                starts.clear()
                room = FILE_ELEMENTS
    if tensors:
        yield save(tensors, starts)


@dataclass(frozen=True)
class StoredState:
    files: list[Path]

    def __contains__(self, name: str) -> bool:
        return name in self._index

    def read(self, name: str, span: Span) -> Tensor:
        """Reads no more than the span from disk, however the tensor was divided when it was saved."""
        pieces = []
        for stored, path in sorted(self._index.get(name, [])):
            if wanted := span.overlap(stored):
                with safe_open(path, "pt") as file:
                    pieces.append(wanted.relative_to(stored).of(file.get_tensor(name)))
        if sum(map(len, pieces)) != len(span):
            raise UserError(f"The checkpoint {self.files[0].parent} does not fit this model: it lacks part of {name}.")
        return torch.cat(pieces)

    @cached_property
    def _index(self) -> dict[str, list[tuple[Span, Path]]]:
        """For each tensor, the spans that are stored and their files."""
        index = defaultdict(list)
        for path in self.files:
            with safe_open(path, "pt") as file:
                starts = file.metadata()
                for name in file.keys():  # noqa: SIM118
                    start = int(starts.get(name, 0))
                    index[name].append((Span(start, start + prod(file.get_slice(name).get_shape())), path))
        return index
