"""Writing tensors as they come, so that no rank holds more than one shard of them."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from frictive.data.chat.stops import configured_stops, stop_tokens
from frictive.models import carried, drafts, multimodal

SHARD_BYTES = 2 * 2**30
Tensors = Iterable[tuple[str, Tensor]]


def publish(path: Path, write: Callable[[Path], None], *collectives: Iterator) -> None:
    """The first rank writes a folder, which appears atomically. Every rank runs the `collectives` to their ends."""
    with drafts.drafting(path) as draft:
        draft.on_rank_zero(write, *collectives)


def weights_of(model: Any, fetch: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """What is saved of a model: of tied weights the first, with an adapter only that, and no value head."""
    seen = set()
    omitted = carried.of(model).omitted
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(model, PeftModel):
            is_saved = tensor.requires_grad or "default" in name.split(".")
        else:
            is_saved = id(tensor) not in seen and name not in omitted
        seen.add(id(tensor))
        if is_saved and "value_head." not in name:
            yield name, fetch(tensor)


def write_model(model: Any, weights: Tensors, tokenizer: Any, folder: Path, *, for_rollouts: bool = False) -> None:
    """So that `transformers`, or `peft` for an adapter, loads it alone. `for_rollouts`, only a server reads it."""
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # `tokenizers` reports a full disk as a bare Exception
        raise OSError(str(error)) from error
    if model.can_generate():
        generation = copy.deepcopy(model.generation_config)
        if (stops := stop_tokens(tokenizer, generation)) != configured_stops(generation):
            generation.eos_token_id = stops  # so that it stops where it was trained to
        generation.to_json_file(folder / "generation_config.json")
    unchanged = carried.of(model)
    for name, content in unchanged.files.items():
        (folder / name).write_bytes(content)
    if isinstance(model, PeftModel):
        model.save_pretrained(
            folder, state_dict=dict(weights), selected_adapters=["default"], save_embedding_layers=False
        )
        text_class_names = {} if for_rollouts else multimodal.state_renamings(model)
        if unchanged.tensors or text_class_names:
            path = folder / "adapter_model.safetensors"
            trained = {name: tensor.clone() for name, tensor in load_file(path).items()}
            tensors = dict(unchanged.read()) | trained
            # A checkpoint's two classes name their layers differently, and PEFT skips the names that it does not find.
            aliases = {multimodal.renamed(name, text_class_names): name for name in tensors}
            tensors |= {alias: tensors[name].clone() for alias, name in aliases.items() if alias != name}
            save_file(tensors, path, {"format": "pt"})
        return
    model.config.architectures = [type(model).__name__]
    config = copy.deepcopy(model.config)
    if unchanged.in_fp32 and not for_rollouts:
        set_dtype(config, torch.float32)
    config.save_pretrained(folder)
    write_shards(chain(in_checkpoint_layout(model, by_layer(weights)), unchanged.read()), folder)


def by_layer(weights: Tensors) -> Iterator[dict[str, Tensor]]:
    """Each numbered layer's tensors together, and every other tensor alone."""
    for _, layer in groupby(weights, key=lambda item: re.sub(r"(\.\d+\.).*", r"\1", item[0])):
        yield dict(layer)


def in_checkpoint_layout(model: Any, layers: Iterable[dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """As the architecture's own checkpoints have them: with one tensor for each expert, for example."""
    for layer in layers:
        yield from revert_weight_conversion(model, layer).items()


def set_dtype(config: Any, dtype: torch.dtype) -> None:
    for part in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        part.dtype = dtype


def write_shards(tensors: Tensors, folder: Path) -> None:
    files: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    total_bytes = shard_bytes = 0

    def flush() -> None:
        name = f"model-{len(set(files.values())) + 1:05}.safetensors"
        save_file(shard, folder / name, {"format": "pt"})
        files.update(dict.fromkeys(shard, name))
        shard.clear()

    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            shard_bytes = 0
        shard[name] = tensor.to("cpu").contiguous()
        total_bytes += tensor.nbytes
        shard_bytes += tensor.nbytes
    flush()
    if total_bytes == shard_bytes:
        (folder / "model-00001.safetensors").rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
