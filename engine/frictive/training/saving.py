"""Saving the trained model so that `transformers` or `peft` loads it alone."""

import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel

from frictive.training import ranks
from frictive.training.engine import whole


def save_model(model: Any, tokenizer: Any, path: Path) -> None:
    """Every rank takes part, and the first one writes."""
    adapter, copies, state = isinstance(model, PeftModel), {}, {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad or not adapter:
            if id(tensor) not in copies:  # tied weights stay one tensor
                copy = whole(tensor)
                copies[id(tensor)] = copy if ranks.rank() == 0 else None
            state[name] = copies[id(tensor)]

    def write() -> None:
        draft = path.with_name(f".{path.name}")
        shutil.rmtree(draft, ignore_errors=True)
        model.save_pretrained(draft, state_dict=state, **{"save_embedding_layers": False} if adapter else {})
        tokenizer.save_pretrained(draft)
        shutil.rmtree(path, ignore_errors=True)
        draft.replace(path)

    ranks.on_first(write)
