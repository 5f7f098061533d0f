"""`frictive export RUN --output DIR`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from frictive.cli.flags import parse


@dataclass(frozen=True)
class Options:
    """Writes one model that transformers or vLLM loads alone, with any adapter merged in."""

    run: tyro.conf.Positional[Path]
    """A run's folder, one of its checkpoints, or an adapter."""
    output: Path
    """A new folder."""
    precision: Literal["bf16", "fp16", "fp32"] | None = None
    """By default the base model's, or fp32 where that would round the adapter's update away. From a checkpoint,
    fp32 gives the optimiser's master weights."""


def main(arguments: list[str]) -> None:
    (options,), _ = parse("frictive export", arguments, Options)

    from frictive.trainer.storage.export import export

    export(options.run, options.output.resolve(), options.precision)
