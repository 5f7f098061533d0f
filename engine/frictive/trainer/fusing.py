"""Turns a model's fused layers on, and has the probe confirm that they change nothing but rounding."""

from collections.abc import Collection
from typing import Any

import torch

from frictive import distributed
from frictive.console import console
from frictive.parallel.engine import ScoringEngine
from frictive.tree.probe import objection_to_change
from frictive.tree.scoring import ModelScorer, language_model


@torch.no_grad()
def fuse_layers(engine: ScoringEngine, scorer: ModelScorer) -> Collection[str]:
    """Returns the parts that stay plain, and says in the log which are fused. It needs CUDA."""
    from frictive.models.layers import liger  # importing Liger takes half a second, which a CPU need not spend

    device = distributed.device()
    family = language_model(engine.model).config.get_text_config().model_type
    if not liger.supports(family):
        console.print(f"The layers stay plain, because Liger has no kernels for {family}.")
        return liger.PARTS
    decoders: list[Any] = [language_model(model).get_decoder() for model in engine.copies]
    patches = [patch for decoder in decoders for patch in liger.patches(decoder, device)]

    def apply() -> None:
        for patch in patches:
            patch.apply()

    # ZeRO-3 fails on a forward pass that returns text, unless it is in a list.
    [why] = engine.run(lambda model: [objection_to_change(model, scorer, device, apply)])
    if why:
        for patch in patches:
            patch.undo()
        console.print(f"The layers stay plain, because with Liger's kernels for {family} {why}.")
        return liger.PARTS
    fused = [part for part in liger.PARTS if any(patch.part == part for patch in patches)]
    plain = [part for part in liger.PARTS if part not in fused]
    console.print(
        f"Fused with Liger's kernels for {family}: {', '.join(fused) or 'nothing'}."
        + (f" Plain: {', '.join(plain)}." if plain else "")
    )
    return plain
