"""The problems that `micro.py` times, and each library's way to solve them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from torch import Tensor
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from trl.kernels.chunked_logprob import ChunkedLogProbFunction

import frictive_kernels as fused
from frictive.data.example import TokenSequence
from frictive.tree.attention import Attention, attend
from frictive.tree.batch import collate
from frictive_kernels import objectives
from frictive_kernels.objectives import Pair
from machine import DEVICE
from shapes import Shape


@dataclass(frozen=True)
class Problem:
    """Each contestant is a scalar function of the leaves."""

    leaves: list[Tensor]
    contestants: dict[str, Callable[[], Tensor]]


def _pytorch(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    logits = (hidden @ weight.T).flatten(0, 1).float()
    return -cross_entropy(logits, targets.flatten(), reduction="none").view(targets.shape)


def _on_scored_rows(function: Callable, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    scored = targets >= 0
    values = function(hidden[scored], weight, targets[scored])
    return values.new_zeros(targets.shape).masked_scatter(scored, values)


def _trl(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, 32768, None, 1.0, ())[0]


def _liger(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, targets)


def loss(name: str, shape: Shape, dtype: torch.dtype) -> Problem:
    """The heads score every token. The losses score a tenth (FAAF) or a half, about as real batches do."""
    torch.manual_seed(0)
    hidden = torch.randn(8, shape.length, shape.hidden, device=DEVICE).to(dtype).requires_grad_()
    weight = (torch.randn(shape.vocab_size, shape.hidden, device=DEVICE) / shape.hidden**0.5).to(dtype)
    weight.requires_grad_(name != "frozen head")
    targets = torch.randint(shape.vocab_size, (8, shape.length), device=DEVICE)
    targets[:, : int(shape.length * (0 if "head" in name else 0.9 if name == "faaf" else 0.5))] = -100
    lengths, advantages = (targets >= 0).sum(1), torch.linspace(-1, 2, 8, device=DEVICE)
    with torch.no_grad():
        near = 0 if "head" in name else fused.linear_logprobs(hidden, weight, targets)
        reference = near + (targets >= 0) * advantages[:, None] / 50

    def ours(**options: int) -> Tensor:
        if "head" in name:
            return -fused.linear_logprobs(hidden, weight, targets, **options).sum()
        extra = advantages if name == "grpo" else reference
        return getattr(fused, f"fused_{name}_loss")(hidden, weight, targets, extra, **options).loss

    def theirs(head: Callable) -> Tensor:
        logprobs = head(hidden, weight, targets)
        if "head" in name:
            return -logprobs.sum()
        if name == "grpo":
            return -((logprobs - logprobs.detach()).exp() * advantages[:, None])[targets >= 0].mean()
        branches = 4 if name == "faaf" else 2
        sums, counts = (logprobs - reference).sum(1).chunk(branches), lengths.chunk(branches)
        pairs = [Pair(*sums[i : i + 2], *counts[i : i + 2]) for i in range(0, branches, 2)]
        if name == "faaf":
            return objectives.faaf(*pairs, beta=1.0).loss
        return objectives.dpo(*pairs, beta=0.1, loss="ipo" if name == "ipo" else "sigmoid").loss

    contestants = {
        "frictive": ours,
        "frictive, logits kept": partial(ours, max_memory=2**62),
        "frictive, recomputed": partial(ours, max_memory=0),
        "pytorch": partial(theirs, _pytorch),
        "torch.compile": partial(theirs, torch.compile(_pytorch, dynamic=False)),
        "trl": partial(theirs, partial(_on_scored_rows, _trl)),
        "liger": partial(theirs, partial(_on_scored_rows, _liger)),
    }
    fits = 4 * int(lengths.sum()) * shape.vocab_size <= fused.head.MAX_MEMORY
    for label, same_as_default in (("frictive, logits kept", fits), ("frictive, recomputed", not fits)):
        if same_as_default or name == "frozen head":
            del contestants[label]
    if "head" in name and DEVICE.type == "cuda":  # its fastest, which gives only the sum
        summed = LigerFusedLinearCrossEntropyLoss(reduction="sum")
        contestants["liger, summed"] = lambda: summed(weight, hidden.flatten(0, 1), targets.flatten())
    return Problem([leaf for leaf in (hidden, weight) if leaf.requires_grad], contestants)


def attention(shape: Shape, dtype: torch.dtype) -> Problem:
    """Two dialogues with four replies each, which are a tenth as long."""
    torch.manual_seed(0)
    length = 4 * shape.length
    paths = np.repeat(np.arange(8, dtype=np.int32)[:, None], length + 1, 1)
    paths[:, : int(0.9 * length)] //= 4
    [one] = collate([TokenSequence(path, np.arange(length + 1) > 0) for path in paths], "tree", DEVICE)
    assert one.metadata
    sizes = [(one.input_ids.numel(), n, shape.head_size) for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
    leaves = [torch.randn(size, device=DEVICE).to(dtype).requires_grad_() for size in sizes]
    nodes = one.metadata.paths.view(8, length)
    copies = torch.bincount(nodes.flatten())[nodes][:, None, :, None]

    def padded(*tensors: Tensor) -> Tensor:
        output = scaled_dot_product_attention(
            *(x[nodes].transpose(1, 2) for x in tensors), is_causal=True, enable_gqa=True
        )
        return (output.float().square() / copies).sum()

    options = Attention(shape.head_size**-0.5)
    contestants = {
        "frictive": lambda: attend(*leaves, one.metadata, options).float().square().sum(),
        "pytorch": partial(padded, *leaves),
        "torch.compile": partial(torch.compile(padded, dynamic=False), *leaves),
    }
    return Problem(leaves, contestants)
