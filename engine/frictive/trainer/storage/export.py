"""A run's or a checkpoint's model as one plain `transformers` model, an adapter merged in. It streams from disk."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frictive.console import console
from frictive.errors import UserError
from frictive.models import carried, lazy_weights, loading, multimodal, quantization, saving
from frictive.models.source import Source
from frictive.trainer.storage import card, checkpoints

TOLERATED = 0.01  # the share of an adapter's update, by norm, that rounding the merged weights may lose


def export(run: Path, output: Path, precision: str | None) -> None:
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"--output {output} is not empty. Name a new folder.")
    folder = _model_folder(run)
    source = Source.find(str(folder))
    if source.adapter:
        source.fingerprint()  # it refuses a base that has changed
    encoder = source.encoder(None)
    pad = encoder.pad if source.is_reward_model else None
    model, changed = loading.merged(loading.load(source, torch.float32, on_disk=True, reward_pad=pad), source)

    def base_in(dtype: torch.dtype) -> Any:
        """Each of its tensors has the type that `transformers` gives it, which for some is always fp32."""
        return loading.load(source, dtype, on_disk=True, reward_pad=pad, with_adapter=False)

    stored = lazy_weights.stored_dtype(base_in(torch.float32).get_input_embeddings().weight)
    dtype = loading.DTYPES[precision] if precision else stored if stored in loading.DTYPES.values() else torch.float32
    base = base_in(dtype).state_dict()
    if source.adapter:
        lost = _lost_to_rounding(model, base, changed)
        if lost > TOLERATED and not precision:
            console.print(f"In {dtype}, rounding would lose {lost:.1%} of the adapter's update, so this is in fp32.")
            dtype = torch.float32
            base = base_in(dtype).state_dict()
        else:
            console.print(f"In {dtype}, rounding loses {lost:.1%} of the adapter's update.")
    masters = _masters(folder, model, dtype) if dtype != stored and not source.adapter else {}
    if source.quantize:
        console.print("The base's linear layers are written with the values that they have in 4 bits.")
        changed |= {f"{name}.weight" for name in quantization.layer_names(model, source.config)}
    model.carried = carried.for_model(model, source, changed, copied=base if dtype == stored else ())
    saving.set_dtype(model.config, dtype)
    weights = (
        (name, lazy_weights.read(masters.get(name, tensor)).to(base[name].dtype, copy=True))
        for name, tensor in saving.weights_of(model, lambda tensor: tensor)
    )

    def write(draft: Path) -> None:
        saving.write_model(model, weights, encoder.tokenizer, draft)
        card.copy_for_export(folder, draft)

    saving.publish(output, write)
    console.print(f"Saved {output}")


def _model_folder(run: Path) -> Path:
    if (run / "run.json").exists() and not json.loads((run / "run.json").read_text()).get("finished"):
        kept = ", ".join(sorted(str(path) for path in run.glob("checkpoints/step-*"))) or "it has none yet"
        raise UserError(f"{run} has not finished. Resume it, or export one of its checkpoints: {kept}.")
    if not run.is_dir():
        raise UserError(f"{run}: no such run, checkpoint or model folder.")
    folder = (run / "model" if (run / "model").is_dir() else run).resolve()
    if folder.parent.name.startswith("step-") and folder.name == "model" and not checkpoints.verified(folder.parent):
        raise UserError(f"The checkpoint {folder.parent} is damaged.")
    return folder


def _masters(folder: Path, model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """The trained weights in fp32, by name. A finished run has them if it has a checkpoint of its model's step."""
    checkpoint = folder.parent
    if folder.name == "model" and (checkpoint / "run.json").exists() and (checkpoint / "metrics.jsonl").exists():
        last = json.loads((checkpoint / "metrics.jsonl").read_text().splitlines()[-1])["step"]
        step = json.loads((checkpoint / "run.json").read_text()).get("model_step", last)
        checkpoint = checkpoint / "checkpoints" / f"step-{step}"
        if not checkpoints.verified(checkpoint):
            if dtype == torch.float32:
                raise UserError(
                    f"{folder} is in 16 bits, and the run has no checkpoint of step {step} with fp32 weights. "
                    f"Leave out --precision, or train again into a new --output-dir with --save-every {step or last}."
                )
            return {}
    elif folder.name != "model" or not checkpoint.name.startswith("step-"):
        return {}
    state = lazy_weights.state_dict(sorted(checkpoint.glob("state*.safetensors")))
    patterns = multimodal.state_renamings(model)
    keys = {name: f"{multimodal.renamed(name, patterns)}/master" for name, _ in model.named_parameters()}
    return {name: state[key] for name, key in keys.items() if key in state}


def _lost_to_rounding(model: Any, base: dict[str, Tensor], changed: set[str]) -> float:
    """How far the merged weights, in the base's types, lie from base plus update, relative to the update."""
    error = update = 0.0
    for name, weight in model.named_parameters():
        if name in changed and isinstance(base[name], lazy_weights.LazyTensor):  # a reward head is new, not an update
            merged, before = lazy_weights.read(weight).float(), lazy_weights.read(base[name]).float()
            rows = min(len(merged), len(before))  # the adapter may have added tokens
            error += (merged.to(base[name].dtype).float() - merged).square().sum().item()
            update += (merged[:rows] - before[:rows]).square().sum().item()
    return (error / update) ** 0.5 if update else 0.0
