"""FAAF in the Hugging Face Trainer, on the token tree: python examples/faaf_trainer.py [MODEL]"""

import copy
import sys
import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from batches import MODEL, ROWS, collate
from frictive import tree_logprobs
from frictive_kernels.objectives import Loss, Pair, faaf


def faaf_loss(logratios: Tensor, labels: Tensor) -> Loss:
    """From each token's log π - log π_ref. [4B, T]"""
    sums = logratios.sum(1).view(2, 2, -1)
    lengths = (labels != -100).sum(1).view(2, 2, -1)
    return faaf(Pair(*sums[0], *lengths[0]), Pair(*sums[1], *lengths[1]), beta=1.0)


class FAAFTrainer(Trainer):
    def __init__(self, model: nn.Module, *args: Any, **kwargs: Any) -> None:
        super().__init__(model, *args, **kwargs)
        self.reference = copy.deepcopy(model).eval().requires_grad_(False)
        self.model_accepts_loss_kwargs = False  # the loss is a mean, so the Trainer must divide it when it accumulates

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool = False, **_: Any) -> Any:
        out = faaf_loss(tree_logprobs(model, **inputs) - tree_logprobs(self.reference, **inputs), inputs["labels"])
        return (out.loss, out.metrics) if return_outputs else out.loss


def main(name: str = MODEL) -> list[float]:
    arguments = TrainingArguments(
        tempfile.mkdtemp(),
        max_steps=4,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        train_sampling_strategy="sequential",
        learning_rate=2e-5,
        remove_unused_columns=False,
        logging_steps=1,
        save_strategy="no",
    )
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)
    collator = partial(collate, tokenizer=AutoTokenizer.from_pretrained(name))
    trainer = FAAFTrainer(model, arguments, data_collator=collator, train_dataset=ROWS)
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


if __name__ == "__main__":
    main(*sys.argv[1:])
