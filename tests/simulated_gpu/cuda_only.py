"""Plain implementations of the operators that a CPU build of torch lacks, with CUDA's demands on their arguments."""

from dataclasses import dataclass
from itertools import pairwise

import torch

aten = torch.ops.aten


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_flash(query, key, value, cu_seqlens_q, cu_seqlens_k):
    half = query.dtype in (torch.float16, torch.bfloat16)
    _require(half and query.dtype == key.dtype == value.dtype, "FlashAttention only supports fp16 and bf16")
    _require(query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "FlashAttention does not take this head size")
    _require(key.shape == value.shape and query.shape[1] % key.shape[1] == 0, "FlashAttention: mismatched heads")
    for tensor in (query, key, value):
        aligned = tensor.data_ptr() % 16 == 0 and tensor.stride(0) % 8 == 0
        _require(tensor.stride(-1) == 1 and aligned, "FlashAttention needs aligned, contiguous rows")
    for offsets, tensor in ((cu_seqlens_q, query), (cu_seqlens_k, key)):
        _require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "cu_seqlens must be contiguous int32")
        _require(offsets[0] == 0 and offsets[-1] == len(tensor), "cu_seqlens must cover the tensor")
        _require(1 < len(offsets) <= 2**16, "FlashAttention takes 1 to 65,535 sequences")


@dataclass(frozen=True)
class _Segment:
    """One sequence of a variable-length call, in fp32, with keys and values repeated for each query head."""

    queries: slice
    keys: slice
    query: torch.Tensor  # [heads, queries, D]
    key: torch.Tensor  # [heads, keys, D]
    value: torch.Tensor
    scores: torch.Tensor  # [heads, queries, keys], -inf where masked


def _segments(query, key, value, cu_seqlens_q, cu_seqlens_k, max_q, max_k, scale, window, softcap=0.0):
    """`window` is how far a query sees to the left and the right, or -1. Masks align to the bottom right."""
    _check_flash(query, key, value, cu_seqlens_q, cu_seqlens_k)
    group = query.shape[1] // key.shape[1]
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        q = query[queries].float().transpose(0, 1)
        k, v = (tensor[keys].float().transpose(0, 1).repeat_interleave(group, 0) for tensor in (key, value))
        _require(q.shape[1] <= max_q and k.shape[1] <= max_k, "A sequence is longer than max_seqlen")
        scores = q @ k.mT * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        positions = torch.arange(k.shape[1], device=query.device)
        behind = positions[k.shape[1] - q.shape[1] :, None] - positions
        left, right = (torch.inf if reach in (None, -1) else reach for reach in window)
        yield _Segment(queries, keys, q, k, v, scores.masked_fill((behind > left) | (-behind > right), -torch.inf))


def _window(is_causal, window_size_left=None, window_size_right=None, **_):
    return window_size_left, 0 if is_causal else window_size_right


def _flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, _, scale=None, **options):
    _require(not dropout, "The simulated flash attention has no dropout")
    scale = scale or query.shape[-1] ** -0.5
    output, logsumexp = query.new_empty(query.shape), torch.empty(query.shape[1], len(query))
    for segment in _segments(query, key, value, cu_q, cu_k, max_q, max_k, scale, _window(is_causal, **options)):
        output[segment.queries] = (segment.scores.softmax(-1) @ segment.value).transpose(0, 1)
        logsumexp[:, segment.queries] = segment.scores.logsumexp(-1)
    return output, logsumexp, torch.empty(2), torch.empty(0), torch.empty(0)


def _flash_backward(
    grad, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, is_causal, *_, scale=None, **options
):
    scale = scale or query.shape[-1] ** -0.5
    grad_query, grad_key, grad_value = map(torch.empty_like, (query, key, value))

    def per_kv_head(gradient):
        return gradient.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for segment in _segments(query, key, value, cu_q, cu_k, max_q, max_k, scale, _window(is_causal, **options)):
        weights, upstream = segment.scores.softmax(-1), grad[segment.queries].float().transpose(0, 1)
        grad_weights = upstream @ segment.value.mT
        grad_scores = scale * weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True))
        grad_query[segment.queries] = (grad_scores @ segment.key).transpose(0, 1)
        grad_key[segment.keys] = per_kv_head(grad_scores.mT @ segment.query)
        grad_value[segment.keys] = per_kv_head(weights.mT @ upstream)
    return grad_query, grad_key, grad_value


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """The function of that name in the `flash-attn` package, as its documentation describes it."""
    _require(not dropout_p, "The simulated flash attention has no dropout")
    problem = (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale or q.shape[-1] ** -0.5)
    segments = _segments(*problem, _window(causal, *window_size), softcap)
    return torch.cat([(segment.scores.softmax(-1) @ segment.value).transpose(0, 1) for segment in segments]).to(q.dtype)


def _widening_matmul(a, b, out_dtype):
    _require(a.dtype == b.dtype, "mm: the inputs must have the same dtype")
    return (a.float() @ b.float()).to(out_dtype)


OPERATORS = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten.mm.dtype: _widening_matmul,
    aten.addmm.dtype_out: lambda total, a, b, dtype, out: out.copy_(total + _widening_matmul(a, b, dtype)),
    aten.histc.default: lambda values, *bins: torch.histc(values.float(), *bins).to(values.dtype),
}
