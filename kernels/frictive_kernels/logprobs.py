"""`linear_logprobs`, the public entry to the fused head. It checks the shapes, types, devices and targets."""

import math
from typing import Literal, NamedTuple, overload

import torch
from torch import Tensor

from frictive_kernels.backend import operator
from frictive_kernels.head import MAX_MEMORY, head_logprobs

UNSCORED = -100
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Scored(NamedTuple):
    """The M scored tokens, in order."""

    indices: Tensor  # in the flattened targets
    logprobs: Tensor
    entropy: Tensor

    def scatter(self, values: Tensor, shape: torch.Size) -> Tensor:
        """Places each scored token's value in a tensor of the targets' shape, with 0 at ignored positions."""
        return values.new_zeros(math.prod(shape)).index_copy(0, self.indices, values).view(shape)


@overload
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = ...,
    temperature: float = ...,
    softcap: float | None = ...,
    *,
    entropy: Literal[False] = ...,
    max_memory: int = ...,
) -> Tensor: ...
@overload
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = ...,
    temperature: float = ...,
    softcap: float | None = ...,
    *,
    entropy: Literal[True],
    max_memory: int = ...,
) -> tuple[Tensor, Tensor]: ...
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    *,
    entropy: bool = False,
    max_memory: int = MAX_MEMORY,
) -> Tensor | tuple[Tensor, Tensor]:
    """Returns the log-probability of each target token, computed from the final hidden states.

    The result is log_softmax(softcap(hidden @ weight.T + bias) / temperature) at `targets`, in fp32 and in the shape of
    `targets`. It is differentiable.

    Args:
        hidden: The final hidden states. [..., H]
        weight: The language-model head's weight. [V, H]
        targets: The token that each hidden state should predict, so already shifted. -100 is ignored and gives 0. [...]
        bias: The head's bias. [V]
        temperature: Divides the logits.
        softcap: If given, the logits become softcap * tanh(logits / softcap), as in Gemma 2.
        entropy: Return a pair, whose second tensor is the entropy of each predicted distribution.
        max_memory: The logits are kept for the backward pass if they fit in this many bytes, and otherwise recomputed.
    """
    scored = score(hidden, weight, targets, bias, temperature, softcap, entropy, max_memory)
    logprobs = scored.scatter(scored.logprobs, targets.shape)
    return (logprobs, scored.scatter(scored.entropy, targets.shape)) if entropy else logprobs


def score(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    entropy: bool = False,
    max_memory: int = MAX_MEMORY,
) -> Scored:
    _check(hidden, weight, targets, bias)
    if not temperature > 0 or not (softcap is None or softcap > 0):
        raise ValueError(f"temperature and softcap must be above 0, not {temperature} and {softcap}")
    targets = targets.reshape(-1).long()
    indices = _scored_indices(targets, weight.shape[0])
    logprobs, entropies = head_logprobs(
        hidden.reshape(targets.shape[0], hidden.shape[-1]).index_select(0, indices),
        weight,
        targets[indices],
        torch.arange(indices.shape[0], device=indices.device),
        bias=bias,
        softcap=softcap,
        temperature=temperature,
        entropy=entropy,
        max_memory=max_memory,
    )
    return Scored(indices, logprobs, entropies)


def check_device(hidden: Tensor, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != hidden.device:
            raise ValueError(f"{name} is on {tensor.device}, but hidden is on {hidden.device}")


def _check(hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None) -> None:
    if hasattr(weight, "placements") or not weight.numel():  # a DTensor, or what ZeRO-3 leaves
        raise ValueError("weight is sharded or empty. Under ZeRO-3 or FSDP, call this in the sharded model's forward")
    if weight.dim() != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(f"hidden must be [..., H] and weight [V, H], not {[*hidden.shape]} and {[*weight.shape]}")
    if targets.shape != hidden.shape[:-1]:
        raise ValueError(f"targets must be {[*hidden.shape[:-1]]}, one for each hidden state, not {[*targets.shape]}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be {[*weight.shape[:1]]}, not {[*bias.shape]}")
    check_device(hidden, weight=weight, targets=targets, bias=bias)
    if targets.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"targets must be int32 or int64, not {targets.dtype}")
    if hidden.dtype not in FLOATS or weight.dtype not in FLOATS:
        raise TypeError(f"hidden and weight must be fp32, bf16 or fp16, not {hidden.dtype} and {weight.dtype}")


@operator("scored_indices")
def _scored_indices(targets: Tensor, vocab_size: int) -> Tensor:
    """Finds the targets that are not -100. This is the only step that synchronises with the device."""
    wrong = (targets != UNSCORED) & ((targets < 0) | (targets >= vocab_size))
    if wrong.any():
        raise IndexError(f"targets must be {UNSCORED} or from 0 to {vocab_size - 1}, but one is {targets[wrong][0]}")
    return (targets != UNSCORED).nonzero().flatten()


_scored_indices.register_fake(lambda targets, _: targets.new_empty(torch.library.get_ctx().new_dynamic_size()))
