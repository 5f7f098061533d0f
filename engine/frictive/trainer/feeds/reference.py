"""The reference model's log-probability of each scored token: computed once, and cached by a hash of the content.

    CACHE/reference-v1/MODEL/SHARD.safetensors

MODEL names the weights and the precision. A shard holds `keys` (uint8 [n, 16], each the hash of a sequence's tokens
and mask), `offsets` [n + 1] and `logprobs` (fp32). It is named after its own bytes, so damage shows, and it is written
atomically, so runs can share a cache.
"""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
import xxhash

from frictive import distributed
from frictive.console import progress
from frictive.data.example import Example, TokenSequence
from frictive.errors import UserError
from frictive.trainer.policy import Policy
from frictive.trainer.stopping import Watch
from frictive.trainer.storage.atomic import write_atomically
from frictive.tree.scores import sequences_of

WINDOW = 16_384  # sequences sorted together; a window's tokens are in memory at once
SAVE_INTERVAL = 10.0  # seconds of work that an interruption can lose

Logprobs = dict[bytes, np.ndarray]


def key(sequence: TokenSequence) -> bytes:
    return xxhash.xxh3_128_digest(sequence.tokens.astype(np.int32).tobytes() + sequence.scored.tobytes())


def _to_score(example: Example) -> list[TokenSequence]:
    return [sequence for sequence in example.sequences.values() if not sequence.is_decision]


@dataclass(frozen=True)
class ReferenceCache:
    folder: Path

    @classmethod
    def open(cls, root: Path, fingerprint: str, precision: str) -> "ReferenceCache":
        folder = root / "reference-v1" / f"{fingerprint}-{precision}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"--cache-dir {root}: {error.strerror}.") from None
        return cls(folder)

    def read(self, wanted: set[bytes]) -> Logprobs:
        found: Logprobs = {}
        for path in sorted(self.folder.glob("*.safetensors")):
            content = path.read_bytes()
            if xxhash.xxh3_128_hexdigest(content) != path.stem:
                continue  # damaged, so its sequences are computed again
            shard = safetensors.numpy.load(content)
            for index, name in enumerate(map(bytes, shard["keys"])):
                if name in wanted:
                    found.setdefault(
                        name, shard["logprobs"][shard["offsets"][index] : shard["offsets"][index + 1]].copy()
                    )
        return found

    def write(self, entries: Logprobs) -> None:
        if not entries:
            return
        content = safetensors.numpy.save(
            {
                "keys": np.frombuffer(b"".join(entries), np.uint8).reshape(-1, 16),
                "offsets": np.cumsum([0, *map(len, entries.values())]),
                "logprobs": np.concatenate(list(entries.values())),
            }
        )
        try:
            write_atomically(self.folder / f"{xxhash.xxh3_128_hexdigest(content)}.safetensors", content)
        except OSError as error:
            raise UserError(f"Cannot write to the cache {self.folder}: {error.strerror}.") from None


@dataclass
class ReferenceLogprobs:
    """Only the first rank touches the cache, so other machines need not see it."""

    cache: ReferenceCache
    logprobs: Logprobs = field(default_factory=dict)
    missing: int = 0  # sequences
    tokens_computed: int = 0
    seconds: float = 0.0

    def __call__(self, sequence: TokenSequence) -> np.ndarray:
        return np.zeros(sequence.scored_count, np.float32) if sequence.is_decision else self.logprobs[key(sequence)]

    def recall(self, examples: Iterable[Example]) -> None:
        """Loads what the cache has of these examples."""
        wanted = {key(sequence) for example in examples for sequence in _to_score(example)}
        self.logprobs = distributed.on_rank_zero(lambda: self.cache.read(wanted))
        self.missing = len(wanted) - len(self.logprobs)

    @torch.no_grad()
    def compute(self, examples: Iterable[Example], model: Policy, watch: Watch) -> None:
        """Scores the sequences that `recall` did not find. `model` must hold the reference's weights."""
        unsaved: Logprobs = {}
        began = saved_at = time.monotonic()
        with progress("reference", self.missing) as advance:
            for window in self._windows(examples):
                for batch in model.split(window):
                    sequences = sequences_of(batch.examples)
                    values = model.score(batch).token_logprobs.cpu().numpy()
                    pieces = np.split(values, np.cumsum([sequence.scored_count for sequence in sequences])[:-1])
                    local = {} if batch.is_dummy else dict(zip(map(key, sequences), pieces, strict=True))
                    for entries, tokens in distributed.all_gather((local, batch.tokens_computed)):
                        self.logprobs |= entries
                        self.tokens_computed += tokens
                        unsaved |= {name: entry for name, entry in entries.items() if np.isfinite(entry).all()}
                        advance(len(entries), "")
                    stop = watch.reason()
                    if stop or any(distributed.all_gather(time.monotonic() - saved_at > SAVE_INTERVAL)):
                        distributed.on_rank_zero(partial(self.cache.write, unsaved))
                        unsaved = {}
                        saved_at = time.monotonic()
                    if stop:
                        raise stop
        distributed.on_rank_zero(lambda: self.cache.write(unsaved))
        self.missing = 0
        self.seconds = time.monotonic() - began

    def _windows(self, examples: Iterable[Example]) -> Iterator[list[Example]]:
        """Each missing sequence as a separate example, so that packing can put it beside similar ones from any row."""
        window: dict[bytes, Example] = {}
        for example in examples:
            for sequence in _to_score(example):
                if (name := key(sequence)) not in self.logprobs:
                    window[name] = Example(example.row, example.where, {"sequence": sequence})
            if len(window) >= WINDOW:
                yield list(window.values())
                window = {}
        if window:
            yield list(window.values())
