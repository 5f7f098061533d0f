"""`frictive export RUN --output DIR`"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import tyro

from frictive.cli.flags import parse


@dataclass(frozen=True)
class Options:
    """Writes a standalone model for transformers or vLLM, with any adapter merged into its base."""

    run: tyro.conf.Positional[Path]
    """A run's output folder, one of its checkpoints, or an adapter."""
    output: Path
    """The folder to create."""
    precision: Literal["bf16", "fp16", "fp32"] | None = None
    """The floating-point type to save in. By default the base model's, or fp32 if that type would round the adapter's
    update away. From a checkpoint, fp32 gives the optimiser's full-precision weights."""


def main(arguments: list[str]) -> None:
    (options,), _ = parse("frictive export", arguments, Options)

    from frictive.trainer.storage.export import export

    export(options.run, options.output.resolve(), options.precision)
