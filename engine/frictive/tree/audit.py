"""Our attention and head, each checked against its plain formula as it runs.

When the probe finds that a model scores differently on the tree, these tell a model that cannot share from a fault in
our own kernels, which must be raised.
"""

from typing import Any

import torch
from torch import Tensor

from frictive.tree.attention import Attention, TreeAttentionMetadata, attend
from frictive_kernels.head import head_logprobs


def audited_attend(
    query: Tensor, key: Tensor, value: Tensor, metadata: TreeAttentionMetadata, attention: Attention
) -> Tensor:
    output = attend(query, key, value, metadata, attention)
    visible = torch.zeros(len(key), len(key), dtype=torch.bool, device=key.device)
    for path in metadata.paths.split(metadata.key_lengths):
        depths = torch.arange(len(path), device=key.device)
        behind = depths[:, None] - depths
        chunks = depths // (attention.chunk or len(path))
        in_window = (behind >= 0) & (behind < (attention.window or len(path)))
        visible[path[:, None], path] = in_window & (chunks[:, None] == chunks)
    key, value = (tensor.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = _capped(torch.einsum("qhd,khd->hqk", query.float(), key) * attention.scale, attention.softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if attention.sinks is not None:
        scores = torch.cat([scores, attention.sinks[:, None, None].expand(-1, len(query), 1)], -1)
    weights = scores.softmax(-1)[..., : len(key)]
    _compare("tree attention", output, torch.einsum("hqk,khd->qhd", weights, value))
    return output


def audited_head_logprobs(hidden: Tensor, weight: Tensor, target_ids: Tensor, hidden_index: Tensor, **head: Any) -> Any:
    logprobs, entropy = head_logprobs(hidden, weight, target_ids, hidden_index, **head)
    logits = torch.nn.functional.linear(hidden, weight, head["bias"]).float() * head["scale"]
    expected = (_capped(logits, head["softcap"]) / head["temperature"]).log_softmax(-1)[hidden_index, target_ids]
    _compare("fused head", logprobs, expected)
    return logprobs, entropy


def _capped(values: Tensor, softcap: float | None) -> Tensor:
    return softcap * torch.tanh(values / softcap) if softcap else values


def _compare(part: str, ours: Tensor, expected: Tensor) -> None:
    """The bound allows for bf16. A model whose own values are not finite is no fault of ours."""
    error = (ours - expected).norm() / expected.norm().clamp(min=1e-30)
    if expected.isfinite().all() and not error <= 0.02:
        raise RuntimeError(
            f"Frictive's {part} is off by {error:.1%} on {ours.device}. This is a bug in Frictive; please report it."
        )
