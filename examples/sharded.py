"""A fused loss, or the tree, on sharded weights.

torchrun --nproc-per-node 2 examples/sharded.py {zero3,fsdp2} {fused,tree} [MODEL]
"""

import os
import sys
from functools import partial

import torch
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from batches import MODEL, ROWS, collate
from faaf_loop import head_inputs
from faaf_trainer import faaf_loss
from frictive import tree_logprobs
from frictive_kernels import fused_faaf_loss, linear_logprobs

DEVICE = (
    torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))) if torch.cuda.is_available() else torch.device("cpu")
)


class WithLoss(nn.Module):
    """The head's weight is whole only during the forward of a module that holds it, so the fused call goes there."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: dict[str, Tensor], reference: Tensor | None = None) -> Tensor:
        inputs = head_inputs(self.model, batch)
        return linear_logprobs(*inputs) if reference is None else fused_faaf_loss(*inputs, reference).loss


def on_tree(model: nn.Module, batch: dict[str, Tensor], reference: Tensor | None = None) -> Tensor:
    """`tree_logprobs` needs no such module: give it the sharded model, or DeepSpeed's engine."""
    logprobs = tree_logprobs(model, **batch)
    return logprobs if reference is None else faaf_loss(logprobs - reference, batch["labels"]).loss


def main(sharding: str, scoring: str, name: str = MODEL) -> list[float]:
    if not distributed.is_initialized():
        distributed.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo")
    rank = distributed.get_rank()
    world_size = distributed.get_world_size()
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False).to(DEVICE)
    layers = model.get_decoder().layers
    model = WithLoss(model) if scoring == "fused" else model
    if sharding == "fsdp2":
        for module in (*layers, model):
            fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, weight_decay=0)
    if sharding == "zero3":
        import deepspeed

        config = {"train_batch_size": world_size, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
        model = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    forward = model if scoring == "fused" else partial(on_tree, model)

    tokenizer = AutoTokenizer.from_pretrained(name)
    losses = []
    batches = [collate([row], tokenizer) for row in ROWS[rank : 4 * world_size : world_size]]
    batches = [{key: tensor.to(DEVICE) for key, tensor in batch.items()} for batch in batches]
    with torch.no_grad():
        references = [forward(batch) for batch in batches]
    for batch, reference in zip(batches, references, strict=True):
        loss = forward(batch, reference)
        if sharding == "zero3":
            model.backward(loss)
            model.step()
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        mean = loss.detach() / world_size
        distributed.all_reduce(mean)
        losses.append(mean.item())
        if rank == 0:
            print(f"loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main(*sys.argv[1:])
    distributed.destroy_process_group()
