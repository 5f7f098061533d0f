"""Saves a model with random bf16 weights and the tests' small tokenizer, so that a benchmark needs no download."""

import sys
from importlib import import_module
from pathlib import Path

import torch
import tyro
from transformers import AutoModelForCausalLM, AutoTokenizer

from machine import DEVICE
from shapes import config_of

# A delta rule's step starts small, as in a trained model. A large one decays to subnormal numbers, which slow a CPU.
STEP_BIAS = -4


def save(folder: Path, /, shape: str = "llama-3-8b", layers: int = 32, tokenizer: str | None = None) -> int:
    """Returns the weights' size in bytes. `tokenizer` names a model whose tokenizer to use instead."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config_of(shape, layers), dtype=torch.bfloat16)
    model.to_empty(device=DEVICE).requires_grad_(False).tie_weights()
    for name, weight in model.named_parameters():
        weight.uniform_(-0.03, 0.03) if weight.dim() > 1 else weight.fill_(STEP_BIAS if "dt_bias" in name else 1)
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    import_module("tiny").save(folder, model)
    if tokenizer:
        AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    return sum(weight.nbytes for weight in model.parameters())


if __name__ == "__main__":
    tyro.cli(save, description=__doc__)
