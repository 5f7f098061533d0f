"""Exports a run or a checkpoint as a plain `transformers` model, with any adapter merged in. It streams from disk."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from frictive.console import console
from frictive.errors import UserError
from frictive.models import carried, lazy_weights, loading, multimodal, quantization, saving
from frictive.models.source import Source
from frictive.parallel.optimizer_state import MASTER
from frictive.parallel.spans import Span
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
        """The base model as `transformers` loads it in `dtype`, which keeps some tensors in fp32."""
        return loading.load(source, dtype, on_disk=True, reward_pad=pad, with_adapter=False)

    stored = lazy_weights.stored_dtype(base_in(torch.float32).get_input_embeddings().weight)
    dtype = loading.DTYPES[precision] if precision else stored if stored in loading.DTYPES.values() else torch.float32
    base = base_in(dtype).state_dict()
    if source.adapter:
        lost = _lost_to_rounding(model, base, changed)
        if lost > TOLERATED and not precision:
            console.print(f"In {dtype}, rounding would lose {lost:.1%} of the adapter's update, so the export is fp32.")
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
    """The trained weights in fp32, by name, if a checkpoint has them."""
    checkpoint = _checkpoint_of(folder, is_needed=dtype == torch.float32)
    if checkpoint is None:
        return {}
    state = checkpoint.state
    patterns = multimodal.state_renamings(model)

    def read(key: str, shape: torch.Size) -> Tensor:
        return state.read(key, Span(0, shape.numel())).view(shape)

    masters: dict[str, Tensor] = {}
    for name, weight in model.named_parameters():
        if (key := f"{multimodal.renamed(name, patterns)}/{MASTER}") in state:
            like = torch.empty(weight.shape, device="meta")
            masters[name] = lazy_weights.LazyTensor(like, partial(read, key, weight.shape))
    return masters


def _checkpoint_of(folder: Path, *, is_needed: bool) -> checkpoints.Checkpoint | None:
    """The checkpoint that a model folder is part of or, for a finished run, that of its model's step."""
    parent = folder.parent
    if folder.name != "model":
        return None
    if not ((parent / "run.json").exists() and (parent / "metrics.jsonl").exists()):
        return checkpoints.read_manifest(parent) if parent.name.startswith("step-") else None  # verified by now
    last = json.loads((parent / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    step = json.loads((parent / "run.json").read_text()).get("model_step", last)
    checkpoint = checkpoints.verified(checkpoints.path_of(parent / "checkpoints", step))
    if checkpoint is None and is_needed:
        raise UserError(
            f"{folder} is in 16 bits, and the run has no checkpoint of step {step} with fp32 weights. "
            f"Leave out --precision, or train again into a new --output-dir with --save-every {step or last}."
        )
    return checkpoint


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
