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
    _check_varlen(query, key, value, cu_seqlens_q, cu_seqlens_k)


def _check_efficient(query, key, value, bias, cu_seqlens_q, cu_seqlens_k, dropout, custom_mask_type, window_size):
    is_simulated = bias is None and cu_seqlens_q is not None and custom_mask_type == 2
    _require(is_simulated and not (dropout or window_size), "Only causal variable-length attention is simulated")
    _require(query.dim() == key.dim() == value.dim() == 4, "Efficient attention takes [batch, tokens, heads, D]")
    _require(len(query) == len(key) == len(value) == 1, "cu_seqlen only supports batch_size=1")
    _require(query.shape[2:] == key.shape[2:] and key.shape[:3] == value.shape[:3], "Efficient attention: bad heads")
    _require(query.dtype == key.dtype == value.dtype != torch.float64, "cutlassF: no kernel found to launch!")
    _check_varlen(query[0], key[0], value[0], cu_seqlens_q, cu_seqlens_k)


def _check_varlen(query, key, value, cu_seqlens_q, cu_seqlens_k):
    for tensor in (query, key, value):
        sizes = (*tensor.stride()[:2], tensor.shape[2])
        aligned = tensor.data_ptr() % 16 == 0 and all(size * tensor.itemsize % 16 == 0 for size in sizes)
        _require(tensor.stride(-1) == 1 and aligned, "Attention needs aligned, contiguous rows")
    for offsets, tensor in ((cu_seqlens_q, query), (cu_seqlens_k, key)):
        _require(offsets.dtype == torch.int32 and offsets.is_contiguous(), "cu_seqlens must be contiguous int32")
        _require(offsets[0] == 0 and offsets[-1] == len(tensor), "cu_seqlens must cover the tensor")
        _require(1 < len(offsets) <= 2**16, "Attention takes 1 to 65,535 sequences")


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


def _forward(segments, query, value):
    """The output [queries, heads, Dv] and the log-sum-exp [heads, queries]."""
    output, logsumexp = query.new_empty(*query.shape[:2], value.shape[2]), torch.empty(query.shape[1], len(query))
    for segment in segments:
        output[segment.queries] = (segment.scores.softmax(-1) @ segment.value).transpose(0, 1)
        logsumexp[:, segment.queries] = segment.scores.logsumexp(-1)
    return output, logsumexp


def _backward(segments, grad, query, key, value, output, logsumexp, scale):
    """As the kernels do, it rebuilds the softmax from the output and the log-sum-exp that it is given."""
    _require(grad.dtype == output.dtype == query.dtype, "The output and its gradient must have the query's dtype")
    grad_query, grad_key, grad_value = (x.new_empty(x.shape) for x in (query, key, value))
    means = (grad.float() * output.float()).sum(-1).T

    def per_kv_head(gradient):
        return gradient.unflatten(0, (key.shape[1], -1)).sum(1).transpose(0, 1)

    for segment in segments:
        weights = (segment.scores - logsumexp[:, segment.queries, None]).exp()
        upstream = grad[segment.queries].float().transpose(0, 1)
        grad_scores = scale * weights * (upstream @ segment.value.mT - means[:, segment.queries, None])
        grad_query[segment.queries] = (grad_scores @ segment.key).transpose(0, 1)
        grad_key[segment.keys] = per_kv_head(grad_scores.mT @ segment.query)
        grad_value[segment.keys] = per_kv_head(weights.mT @ upstream)
    return grad_query, grad_key, grad_value


def _flash_forward(query, key, value, cu_q, cu_k, max_q, max_k, dropout, is_causal, _, scale=None, **options):
    _require(not dropout, "The simulated flash attention has no dropout")
    _check_flash(query, key, value, cu_q, cu_k)
    scale = scale or query.shape[-1] ** -0.5
    segments = _segments(query, key, value, cu_q, cu_k, max_q, max_k, scale, _window(is_causal, **options))
    return *_forward(segments, query, value), torch.empty(2), torch.empty(0), torch.empty(0)


def _flash_backward(
    grad, query, key, value, output, logsumexp, cu_q, cu_k, max_q, max_k, dropout, is_causal, *_, scale=None, **options
):
    _check_flash(query, key, value, cu_q, cu_k)
    is_by_head = logsumexp.shape == (query.shape[1], len(query)) and logsumexp.is_contiguous()
    _require(is_by_head and logsumexp.dtype == torch.float32, "The log-sum-exp is read as dense fp32 [heads, queries]")
    scale = scale or query.shape[-1] ** -0.5
    segments = _segments(query, key, value, cu_q, cu_k, max_q, max_k, scale, _window(is_causal, **options))
    return _backward(segments, grad, query, key, value, output, logsumexp, scale)


def _efficient_forward(
    query, key, value, bias, cu_q, cu_k, max_q, max_k, dropout, custom_mask_type, compute_log_sumexp=False, *,
    scale=None, window_size=None,
):  # fmt: skip
    """Its log-sum-exp is [sequences, heads, max_q rounded up to 32], padded with infinity."""
    _check_efficient(query, key, value, bias, cu_q, cu_k, dropout, custom_mask_type, window_size)
    segments = _segments(query[0], key[0], value[0], cu_q, cu_k, max_q, max_k, scale or key.shape[3] ** -0.5, (-1, 0))
    output, logsumexp = _forward(segments, query[0], value[0])
    padded = torch.full((len(cu_q) - 1, query.shape[2], -(-max_q // 32) * 32), torch.inf)
    for row, part in zip(padded, logsumexp.split(cu_q.diff().tolist(), 1), strict=True):
        row[:, : part.shape[1]] = part
    seed, offset = (torch.empty((), dtype=torch.long) for _ in range(2))
    return output[None].clone(), padded if compute_log_sumexp else padded[..., :0], seed, offset, max_q, max_k


def _efficient_backward(
    grad, query, key, value, bias, output, cu_q, cu_k, max_q, max_k, padded, dropout, seed, offset, custom_mask_type,
    bias_requires_grad, *, scale=None, window_size=None,
):  # fmt: skip
    _check_efficient(query, key, value, bias, cu_q, cu_k, dropout, custom_mask_type, window_size)
    _require(max_q <= query.shape[1] and max_k <= key.shape[1], "Invalid max_seqlen")
    _require(padded.shape[2] >= max_q, "The forward pass did not compute the log-sum-exp")
    scale = scale or query.shape[-1] ** -0.5
    logsumexp = torch.cat([row[:, :length] for row, length in zip(padded, cu_q.diff().tolist(), strict=True)], 1)
    segments = _segments(query[0], key[0], value[0], cu_q, cu_k, max_q, max_k, scale, (-1, 0))
    gradients = _backward(segments, grad[0], query[0], key[0], value[0], output[0], logsumexp, scale)
    return *(gradient[None].clone() for gradient in gradients), None


def flash_attn_varlen_func(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0,
):  # fmt: skip
    """The function of that name in the `flash-attn` package, as its documentation describes it."""
    _require(not dropout_p, "The simulated flash attention has no dropout")
    _check_flash(q, k, v, cu_seqlens_q, cu_seqlens_k)
    problem = (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale or q.shape[-1] ** -0.5)
    segments = _segments(*problem, _window(causal, *window_size), softcap)
    return torch.cat([(segment.scores.softmax(-1) @ segment.value).transpose(0, 1) for segment in segments]).to(q.dtype)


def _widening_matmul(a, b, out_dtype):
    _require(a.dtype == b.dtype, "mm: the inputs must have the same dtype")
    return (a.float() @ b.float()).to(out_dtype)


OPERATORS = {
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._efficient_attention_forward.default: _efficient_forward,
    aten._efficient_attention_backward.default: _efficient_backward,
    aten.mm.dtype: _widening_matmul,
    aten.addmm.dtype_out: lambda total, a, b, dtype, out: out.copy_(total + _widening_matmul(a, b, dtype)),
    aten.histc.default: lambda values, *bins: torch.histc(values.float(), *bins).to(values.dtype),
}
