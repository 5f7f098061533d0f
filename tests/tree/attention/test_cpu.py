import numpy as np
import pytest
import torch

from frictive.data.example import TokenSequence
from frictive.tree.attention.cpu import USABLE, cpu_attention
from frictive.tree.batch import collate

pytestmark = pytest.mark.skipif(not USABLE, reason="the kernel needs AVX-512")


@pytest.fixture(autouse=True)
def _restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def problem(seed):
    """A random forest, and queries, keys, values and an upstream gradient of awkward shapes and strides."""
    rng = np.random.default_rng(seed)
    paths = [rng.integers(50, size=rng.integers(2, 200))]
    for _ in range(rng.integers(6)):
        parent = paths[rng.integers(len(paths))]
        paths.append(np.concatenate([parent[: rng.integers(len(parent))], rng.integers(50, size=rng.integers(2, 70))]))
    [one] = collate(
        [TokenSequence(p.astype(np.int32), np.arange(len(p)) > 0) for p in paths], "tree", torch.device("cpu")
    )
    kv_heads, group, size = rng.integers(1, 4), rng.choice([1, 2, 3, 7, 40]), rng.choice([1, 6, 16, 64, 80, 128])
    torch.manual_seed(seed)
    shapes = [(heads, one.input_ids.shape[1], size) for heads in (kv_heads * group, kv_heads, kv_heads)]
    query, key, value = (torch.randn(shape).transpose(0, 1) for shape in shapes)
    upstream = torch.randn(query.shape[::-1]).permute(2, 1, 0)
    return one.metadata, [query, key, value], upstream, int(rng.choice([1, 5, 64, 65, 1000]))


def ours(metadata, inputs, upstream, window, scale):
    inputs = [x.detach().requires_grad_() for x in inputs]
    output = cpu_attention(*inputs, metadata.paths, metadata.cu_seqlens_k, metadata.cu_seqlens_q, window, scale)[0]
    return [output, *torch.autograd.grad(output, inputs, upstream)]


def path_by_path(metadata, inputs, upstream, window, scale, dtype):
    inputs = query, key, value = [x.detach().to(dtype).requires_grad_() for x in inputs]
    outputs, group = [], query.shape[1] // key.shape[1]
    for path, length in zip(metadata.paths.split(metadata.key_lengths), metadata.query_lengths, strict=True):
        scores = torch.einsum("qhd,khd->hqk", query[path], key[path].repeat_interleave(group, 1)) * scale
        sees = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - window)
        weights = scores.masked_fill(~sees, -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[path].repeat_interleave(group, 1))[-length:])
    output = torch.cat(outputs)
    return [output, *torch.autograd.grad(output, inputs, upstream.to(dtype))]


@pytest.mark.parametrize("seed", range(24))
def test_its_error_against_float64_is_like_pytorchs_own(seed):
    torch.set_num_threads(1 + seed % 5)
    arguments = (*problem(seed), [0.1, 0.1, 3.0][seed % 3])  # 3 gives logits in the hundreds
    exact, plain = (path_by_path(*arguments, dtype) for dtype in (torch.float64, torch.float32))
    for mine, theirs, right in zip(ours(*arguments), plain, exact, strict=True):
        rounding = 1e-5 * right.numel() ** 0.5 * arguments[-1]  # where the answer is 0, PyTorch's is exact
        assert (mine - right).norm() <= 4 * (theirs - right).norm() + rounding


def test_threads_give_the_same_bits_every_time():
    torch.set_num_threads(4)
    first, *others = (ours(*problem(3), 0.2) for _ in range(4))
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


def test_a_query_that_is_not_a_number_spoils_its_own_output_alone():
    metadata, inputs, upstream, window = problem(2)
    inputs[0][3, 0, 0] = torch.nan
    spoilt = ours(metadata, inputs, upstream, window, 0.2)[0].isnan().any(-1)
    assert spoilt.nonzero().tolist() == [[3, 0]]


@pytest.mark.compiles
def test_it_is_an_operator_that_torch_can_compile():
    metadata, inputs, _, window = problem(1)
    tree = (metadata.paths, metadata.cu_seqlens_k, metadata.cu_seqlens_q)
    report = torch.library.opcheck(cpu_attention, (*(x.requires_grad_() for x in inputs), *tree, window, 0.2))
    assert set(report.values()) == {"SUCCESS"}
