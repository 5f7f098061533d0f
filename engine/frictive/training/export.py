"""A run's or a checkpoint's model as one plain `transformers` model, an adapter merged in. It streams from disk."""

import json
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from frictive.console import console
from frictive.errors import UserError
from frictive.training import checkpoints, deferred, lora, models, saving
from frictive.training.source import Source

TOLERATED = 0.01  # the share of an adapter's update, by norm, that rounding the merged weights may lose


def export(run: Path, output: Path, precision: str | None) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output {output} is not empty. Name a new folder.")
    source = Source.find(str(_model_folder(run)))
    encoder = source.encoder(None)
    stored = next(iter(deferred.state_dict(source.weight_files()[:1]).values())).dtype
    dtype = models.DTYPES[precision] if precision else stored if stored in models.DTYPES.values() else torch.float32
    model = models.load(source, torch.float32, on_disk=True, reward_pad=encoder.pad if source.is_reward_model else None)
    if source.adapter:
        lost = _lost_to_rounding(model, dtype)
        if lost > TOLERATED and not precision:
            console.print(f"In {dtype}, rounding would lose {lost:.1%} of the adapter's update, so this is in fp32.")
            dtype = torch.float32
        else:
            console.print(f"In {dtype}, rounding loses {lost:.1%} of the adapter's update.")
        model = lora.merge(model)
    model.config.dtype = model.config.get_text_config().dtype = dtype

    def fetch(tensor: torch.Tensor) -> torch.Tensor:
        return deferred.read(tensor).to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)

    saving.publish(
        output, lambda draft: saving.write_model(model, saving.weights_of(model, fetch), encoder.tokenizer, draft)
    )
    console.print(f"Saved {output}")


def _model_folder(run: Path) -> Path:
    if (run / "run.json").exists() and not json.loads((run / "run.json").read_text()).get("finished"):
        kept = ", ".join(sorted(str(path) for path in run.glob("checkpoints/step-*"))) or "it has none yet"
        raise UserError(f"{run} has not finished. Resume it, or export one of its checkpoints: {kept}.")
    if run.name.startswith("step-") and run.is_dir() and not checkpoints.verified(run):
        raise UserError(f"The checkpoint {run} is damaged.")
    if not run.is_dir():
        raise UserError(f"{run}: no such run, checkpoint or model folder.")
    return run / "model" if (run / "model").is_dir() else run


@torch.no_grad()
def _lost_to_rounding(model: Any, dtype: torch.dtype) -> float:
    """How far the merged weights in `dtype` lie from base plus update, relative to the update."""
    error = update = 0.0
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and hasattr(base := layer.get_base_layer(), "weight"):
            weight, delta = deferred.read(base.weight).float(), layer.get_delta_weight("default").float()
            error += ((weight + delta).to(dtype).float() - weight - delta).square().sum().item()
            update += delta.square().sum().item()
    return (error / update) ** 0.5 if update else 0.0
