"""TRL's DPOTrainer on the token tree: python examples/trl_dpo.py [MODEL]

TRL still prepares the data and computes every loss. Only the model's call changes. Sharing happens within a
micro-batch, so make that as large as fits.
"""

import sys
import tempfile
from typing import Any

from datasets import Dataset
from trl import DPOConfig

from batches import MODEL, ROWS
from frictive.integrations.trl import TreeDPOTrainer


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
