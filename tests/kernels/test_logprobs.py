import subprocess
import sys

import pytest
import torch
from torch.nn.functional import linear

from frictive_kernels import backend, head, linear_logprobs
from tiny import DEVICE

INTERPRETED = backend.uses_triton(torch.empty(0))  # the interpreter's bf16 is wrong
DTYPES = [torch.float32, torch.float16] + [torch.bfloat16] * (not INTERPRETED)
MODES = {"kept": {}, "recomputed": {"max_memory": 0}, "frozen": {}}


@pytest.fixture(autouse=True)
def several_tiles(monkeypatch):
    monkeypatch.setattr(head, "TILE_BYTES", {"cpu": 0, "cuda": 0})


def problem(rows=9, size=24, words=2300, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    hidden, weight, bias = torch.randn(rows, size), torch.randn(words, size) * 2 / size**0.5, torch.randn(words)
    targets = torch.randint(words, (rows,))
    targets[1::4], targets[0], targets[-1] = -100, words - 1, 0
    return *(x.to(DEVICE, dtype) for x in (hidden, weight, bias)), targets.to(DEVICE)


def full_logits(hidden, weight, targets, bias=None, temperature=1.0, softcap=None, **_):
    logits = linear(hidden, weight, bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    logprobs = ((softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature).log_softmax(-1)
    picked = logprobs.gather(-1, targets.clamp(min=0)[..., None])[..., 0]
    return picked * (targets >= 0), -(logprobs.exp() * logprobs).sum(-1) * (targets >= 0)


def fused(*args, **options):
    return linear_logprobs(*args, entropy=True, **options)


def results(function, hidden, weight, bias, targets, mode="kept", entropy_weight=0.0, **options):
    """Values and gradients, by name."""
    leaves = {"hidden": hidden, "weight": weight, "bias": bias}
    leaves = {k: v.detach().requires_grad_(k == "hidden" or mode != "frozen") for k, v in leaves.items()}
    logprobs, entropy = function(leaves["hidden"], leaves["weight"], targets, leaves["bias"], **options | MODES[mode])
    upstream = torch.linspace(-1, 2, targets.numel(), device=DEVICE).view(targets.shape)
    loss = (logprobs * upstream).sum()
    (loss + entropy_weight * entropy.sum() if entropy_weight else loss).backward()
    return {"logprobs": logprobs, "entropy": entropy} | {k: v.grad for k, v in leaves.items() if v.requires_grad}


def exact(hidden, weight, bias, targets, *args, **options):
    return results(full_logits, hidden.double(), weight.double(), bias.double(), targets, *args, **options)


def assert_close(ours, theirs, tolerance=2e-5):
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, check_dtype=False)


@pytest.mark.interpreted
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "softcap": 30.0}])
@pytest.mark.parametrize("sure", [False, True])
def test_the_error_is_no_larger_than_plain_pytorchs(mode, dtype, options, sure):
    hidden, weight, bias, targets = inputs = problem(rows=24, size=96, dtype=dtype)
    if sure:  # of the target, so that its gradient is a small difference of large terms
        towards = weight[targets].float()
        hidden.copy_(towards / towards.square().sum(1, keepdim=True) * 13 * options.get("temperature", 1))
        bias /= 10
    truth = exact(*inputs, mode, **options)
    ours, plain = (results(function, *inputs, mode, **options) for function in (fused, full_logits))
    assert ours["logprobs"].dtype == torch.float32
    for name, value in truth.items():
        allowed = (plain[name] - value).norm() * (2 if dtype == torch.float32 else 1)
        assert (ours[name] - value).norm() <= allowed, name


@pytest.mark.interpreted
@pytest.mark.parametrize("seed", range(9))
def test_any_sizes_and_options_give_float64s_answer(seed):
    torch.manual_seed(seed)
    rows, size, words = (int(torch.randint(1, most, ())) for most in (12, 70, 3000 if seed % 2 else 5))
    options = {"temperature": 0.5 + seed / 4, "softcap": [None, 3.0][seed % 2], "entropy_weight": seed // 3 * 0.5}
    inputs, mode = problem(rows, size, words, seed=seed), list(MODES)[seed % 3]
    assert_close(results(fused, *inputs, mode, **options), exact(*inputs, mode, **options))


@pytest.mark.interpreted
@pytest.mark.parametrize("mode", MODES)
def test_a_row_at_a_fork_has_several_targets(mode):
    hidden, weight, bias, _ = problem(rows=3)
    rows, words = (torch.tensor(x, device=DEVICE) for x in ([0, 0, 0, 2, 2], [5, 2299, 5, 1024, 1023]))

    def forked(hidden, weight, words, bias, **options):
        logprobs, entropy = head.head_logprobs(hidden, weight, words, rows, bias=bias, entropy=True, **options)
        return logprobs, entropy[rows]

    def repeated(hidden, *rest, **options):
        return full_logits(hidden[rows], *rest, **options)

    assert_close(*(results(function, hidden, weight, bias, words, mode) for function in (forked, repeated)))


@pytest.mark.interpreted
@pytest.mark.parametrize("mode", MODES)
def test_strides_change_nothing(mode):
    hidden, weight, bias, targets = problem(rows=12)
    strided = [torch.stack([x, x], -1)[..., 0] for x in (hidden.view(3, 4, -1), bias, targets.view(3, 4))]
    inputs = (strided[0].transpose(0, 1), weight.T.contiguous().T, strided[1], strided[2].T)
    assert_close(results(fused, *inputs, mode), exact(*inputs, mode))


@pytest.mark.interpreted
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("rows", [0, 4])
def test_no_scored_token_gives_zeros(mode, rows):
    hidden, weight, bias, targets = problem()
    for value in results(fused, hidden[:rows] * torch.nan, weight, bias, targets[:rows] * 0 - 100, mode).values():
        assert value.count_nonzero() == 0


@pytest.mark.interpreted
def test_huge_logits_and_banned_words_stay_finite():
    hidden, weight, bias, targets = problem()
    bias[1:1100], targets = -torch.inf, targets.clamp(min=1100)
    ours, truth = results(fused, hidden * 300, weight, bias, targets), exact(hidden * 300, weight, bias, targets)
    assert all(value.isfinite().all() for value in ours.values())
    assert_close(ours["logprobs"], truth["logprobs"], 1e-3)


@pytest.mark.parametrize("mode", MODES)
def test_two_runs_agree_to_the_bit(mode):
    inputs = problem(rows=300)
    assert_close(results(fused, *inputs, mode), results(fused, *inputs, mode), 0)


@pytest.mark.parametrize("mode", MODES)
def test_autocast_is_the_same_as_rounding_first(mode):
    hidden, weight, bias, targets = problem()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        ours = results(fused, hidden, weight, bias, targets, mode)
    rounded = exact(hidden.bfloat16(), weight.bfloat16(), bias, targets, mode)
    assert ours["hidden"].dtype == torch.float32
    assert_close(ours["logprobs"], rounded["logprobs"])
    assert_close(ours, rounded, 2e-2)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_scaled_loss_scales_the_gradient_and_a_second_backward_repeats_it(frozen):
    hidden, weight, _, targets = problem()
    loss = linear_logprobs(hidden.requires_grad_(), weight.requires_grad_(not frozen), targets).sum()
    plain, scaled = (torch.autograd.grad(loss * scale, hidden, retain_graph=True)[0] for scale in (1, 1024))
    assert torch.equal(plain * 1024, scaled)
    with torch.no_grad():
        assert linear_logprobs(hidden, weight, targets).sum() == loss


@pytest.mark.parametrize(("mode", "expected"), [("frozen", 2), ("kept", 3), ("recomputed", 4)])
def test_the_number_of_matrix_products(monkeypatch, mode, expected):
    done = []

    def counted(function):
        return lambda *args: done.append(args[-2].numel() * args[-1].shape[1]) or function(*args)

    monkeypatch.setattr(head, "matmul_fp32", counted(backend.matmul_fp32))
    monkeypatch.setattr(head, "add_matmul_fp32", counted(backend.add_matmul_fp32))
    hidden, weight, bias, targets = problem()
    results(fused, hidden, weight, bias, targets, mode)
    assert sum(done) == expected * (targets >= 0).sum() * weight.numel()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, w, t: (h, w[:, 1:], t), r"hidden must be \[..., H\]"),
        (lambda h, w, t: (h, w, t[1:]), r"targets must be \[9\]"),
        (lambda h, w, t: (h, w, t, w[0]), r"bias must be \[2300\]"),
        (lambda h, w, t: (h, w.to("meta"), t), "weight is on meta"),
        (lambda h, w, t: (h, w[:0, 0], t), "in the sharded model's forward"),
        (lambda h, w, t: (h, w, t.float()), "int32 or int64"),
        (lambda h, w, t: (h.double(), w, t), "fp32, bf16 or fp16"),
        (lambda h, w, t: (h, w, t * 0 + 2300), "from 0 to 2299, but one is 2300"),
        (lambda h, w, t: (h, w, t * 0 - 1), "but one is -1"),
        (lambda h, w, t: (h, w, t, None, 0.0), "above 0"),
    ],
)
def test_wrong_input_is_named(change, message):
    hidden, weight, _, targets = problem()
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        linear_logprobs(*change(hidden, weight, targets))


def test_the_package_imports_only_torch_and_triton():
    script = (
        "import sys, torch, triton, triton.language; before = set(sys.modules); import frictive_kernels;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)"
    )
    added = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert set(added) - {"torch", "triton"} == {"frictive_kernels"}


@pytest.mark.gpu
def test_more_than_two_to_the_31_logits(monkeypatch):
    monkeypatch.setattr(head, "TILE_BYTES", {"cuda": 2**34})
    hidden, weight, bias, targets = problem(24_000, 64, 131_072, torch.bfloat16)
    targets[:-50] = 0
    last = torch.arange(len(hidden), device=DEVICE) >= len(hidden) - 50
    ours = linear_logprobs(hidden.requires_grad_(), weight, targets, bias.requires_grad_(), max_memory=2**40)[last]
    theirs = full_logits(hidden[last].double(), weight.double(), targets[last], bias.double())[0]
    assert_close(ours, theirs, 1e-4)
    assert_close(*(torch.autograd.grad(values.sum(), (hidden, bias)) for values in (ours, theirs)), 2e-2)
