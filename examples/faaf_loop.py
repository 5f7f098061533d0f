"""FAAF in a plain PyTorch loop, with the fused loss: python examples/faaf_loop.py [MODEL]"""

import sys

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from batches import MODEL, ROWS, collate
from frictive_kernels import fused_faaf_loss, linear_logprobs


def head_inputs(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, the head's weight, and the token that each state predicts."""
    hidden = model.get_decoder()(batch["input_ids"], batch["attention_mask"], use_cache=False).last_hidden_state
    return hidden[:, :-1], model.get_output_embeddings().weight, batch["labels"][:, 1:]


def main(name: str = MODEL) -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).to(device)
    tokenizer = AutoTokenizer.from_pretrained(name)
    batches = [collate(ROWS[start : start + 2], tokenizer) for start in range(0, 8, 2)]
    batches = [{key: tensor.to(device) for key, tensor in batch.items()} for batch in batches]
    with torch.no_grad():  # the reference is the model before training, so no second model is needed
        references = [linear_logprobs(*head_inputs(model, batch)) for batch in batches]

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0)
    losses = []
    for batch, reference in zip(batches, references, strict=True):
        out = fused_faaf_loss(*head_inputs(model, batch), reference, beta=1.0)
        out.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(out.loss.item())
        print(f"loss {losses[-1]:.4f}  margin {out.metrics['margin'].mean():.4f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
