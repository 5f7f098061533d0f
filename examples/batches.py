"""The packaged sample as padded FAAF batches, for the examples beside this file."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from frictive.data import samples

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS = [json.loads(line) for line in Path(samples.TRAIN).read_text().splitlines()]


def collate(rows: list[dict], tokenizer: Any) -> dict[str, Tensor]:
    """[4B, T]: B conditioned chosen, B conditioned rejected, B chosen, B rejected."""
    inputs = []
    labels = []
    for preamble in ("<frictive_state>{frictive_state}</frictive_state>\n", ""):
        for side in ("chosen", "rejected"):
            for row in rows:
                reply = {"role": "assistant", "content": preamble.format(**row) + row[side]}
                prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
                whole = tokenizer.apply_chat_template([*row["prompt"], reply])["input_ids"]
                inputs.append(torch.tensor(whole))
                labels.append(torch.tensor([-100] * len(prompt) + whole[len(prompt) :]))
    return {
        "input_ids": pad_sequence(inputs, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in inputs], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }
