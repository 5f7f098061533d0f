"""TRL's DPOTrainer on the token tree: python examples/trl_dpo.py [MODEL]

TRL still prepares the data and computes every loss. Only the model's call changes. Sharing happens within a
micro-batch, so make that as large as fits.
"""

import sys
import tempfile
from functools import partial
from types import SimpleNamespace
from typing import Any

from datasets import Dataset
from torch import Tensor, nn
from trl import DPOConfig, DPOTrainer

from batches import MODEL, ROWS
from frictive import tree_logprobs

NEED_LOGITS = ("logits/chosen", "logits/rejected", "mean_token_accuracy")


def on_tree(model: nn.Module, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **rest: Any) -> Any:
    """Answers as TRL's fused head does."""
    if unknown := rest.keys() - {"use_cache", "fused_lm_head"}:
        raise ValueError(f"The tree takes text alone, and no router loss, but was given {sorted(unknown)}.")
    log_probs, entropy = (x[:, 1:] for x in tree_logprobs(model, input_ids, labels, attention_mask, entropy=True))
    blank = log_probs.new_zeros(log_probs.shape)  # for the metrics in NEED_LOGITS, which are dropped
    return SimpleNamespace(log_probs=log_probs, entropy=entropy, mean_logits=blank, is_top1=blank.bool())


class TreeDPOTrainer(DPOTrainer):
    def compute_ref_log_probs(self, model: nn.Module, inputs: dict[str, Tensor]) -> Any:
        return super().compute_ref_log_probs(partial(on_tree, model), inputs)

    def _compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], return_outputs: bool) -> Any:
        if self.use_weighting or return_outputs:
            raise ValueError("use_weighting and compute_metrics need the logits, which the tree never holds.")
        reference, self.ref_model = self.ref_model, self.ref_model and partial(on_tree, self.ref_model)
        try:
            return super()._compute_loss(partial(on_tree, model), inputs, False)
        finally:
            self.ref_model = reference
            for name in NEED_LOGITS:
                self._metrics["train" if self.model.training else "eval"].pop(name, None)


def main(name: str = MODEL, kind: type = TreeDPOTrainer, peft_config: Any = None, **options: Any) -> list[float]:
    pairs = [
        {"prompt": row["prompt"]}
        | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
        for row in ROWS[:16]
    ]
    defaults = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 2e-5, "bf16": False}
    config = DPOConfig(tempfile.mkdtemp(), logging_steps=1, save_strategy="no", **defaults | options)
    trainer = kind(name, args=config, train_dataset=Dataset.from_list(pairs), peft_config=peft_config)
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


if __name__ == "__main__":
    main(*sys.argv[1:])
