"""Each fused loss against its formula, written out sequence by sequence in float64."""

from functools import partial

import pytest
import torch

from frictive_kernels import (
    fused_dpo_loss,
    fused_faaf_loss,
    fused_grpo_loss,
    fused_ipo_loss,
    fused_kto_loss,
    fused_orpo_loss,
    fused_simpo_loss,
    linear_logprobs,
)
from tiny import DEVICE


def batch(seed=0, length=6):
    """Eight sequences, and log-probabilities near the model's that hold NaN where nothing is scored."""
    torch.manual_seed(seed)
    hidden, weight = torch.randn(8, length, 16, device=DEVICE), torch.randn(50, 16, device=DEVICE) / 3
    targets = torch.randint(50, (8, length), device=DEVICE)
    targets[:, 1:][torch.rand(8, length - 1, device=DEVICE) < 0.4] = -100
    near = linear_logprobs(hidden, weight, targets) + torch.randn(2, 8, length, device=DEVICE) / 3
    return hidden.requires_grad_(), weight.requires_grad_(), targets, *near.masked_fill(targets < 0, torch.nan)


def by_sequence(hidden, weight, targets):
    logprobs = (hidden.double() @ weight.double().T).log_softmax(-1)
    return [
        rows[wanted >= 0].gather(1, wanted[wanted >= 0, None])[:, 0]
        for rows, wanted in zip(logprobs, targets, strict=True)
    ]


def assert_same(out, expected, leaves):
    expected = torch.stack(expected)
    weights = torch.arange(1.0, len(expected) + 1, device=DEVICE)
    assert out.loss.item() == pytest.approx(expected.mean().item(), abs=1e-5)
    ours, theirs = ([x, *torch.autograd.grad((x * weights).sum(), leaves)] for x in (out.losses, expected))
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-4, check_dtype=False)
    assert all(value.shape == expected.shape and not value.requires_grad for value in out.metrics.values())


FORMULAS = {
    "faaf": (
        fused_faaf_loss,
        lambda r: [
            (1 - 0.4 * (r[i].mean() - r[i + 2].mean() + r[i + 4].mean() - r[i + 6].mean())) ** 2 for i in (0, 1)
        ],
    ),
    "faaf, summed": (
        partial(fused_faaf_loss, reduction="sum"),
        lambda r: [(1 - 0.4 * (r[i].sum() - r[i + 2].sum() + r[i + 4].sum() - r[i + 6].sum())) ** 2 for i in (0, 1)],
    ),
    "dpo": (fused_dpo_loss, lambda r: [(1 + (0.4 * (r[i + 4].sum() - r[i].sum())).exp()).log() for i in range(4)]),
    "ipo": (fused_ipo_loss, lambda r: [(r[i].mean() - r[i + 4].mean() - 1 / 0.8) ** 2 for i in range(4)]),
}


@pytest.mark.interpreted
@pytest.mark.parametrize("summed", [False, True])
@pytest.mark.parametrize("name", FORMULAS)
def test_preference_losses(name, summed):
    (hidden, weight, targets, reference, _), (function, formula) = batch(), FORMULAS[name]
    ratios = [ours - reference[i][targets[i] >= 0] for i, ours in enumerate(by_sequence(hidden, weight, targets))]
    out = function(hidden, weight, targets, reference.nansum(1) if summed else reference, beta=0.4)
    assert_same(out, formula(ratios), (hidden, weight))


@pytest.mark.parametrize(("kl", "baseline"), [(0.7, 0.7), (-0.7, 0), (None, 0)])
def test_kto(kl, baseline):
    hidden, weight, targets, reference, _ = batch()
    labels = torch.arange(8, device=DEVICE) % 3 == 0
    ratios = [ours.sum() - reference[i].nansum() for i, ours in enumerate(by_sequence(hidden, weight, targets))]
    expected = [
        2 * (1 - (0.4 * (ratio - baseline)).sigmoid()) if label else 3 * (1 - (0.4 * (baseline - ratio)).sigmoid())
        for ratio, label in zip(ratios, labels, strict=True)
    ]
    kl = None if kl is None else torch.tensor(kl, device=DEVICE)
    out = fused_kto_loss(hidden, weight, targets, reference, labels, kl, 0.4, desirable_weight=2, undesirable_weight=3)
    assert_same(out, expected, (hidden, weight))


def test_simpo():
    hidden, weight, targets, *_ = batch()
    means = [ours.mean() for ours in by_sequence(hidden, weight, targets)]
    wins = [(2 * (means[i] - means[i + 4]) - 0.7).sigmoid() for i in range(4)]
    out = fused_simpo_loss(hidden, weight, targets, 2, simpo_gamma=0.7, label_smoothing=0.1)
    assert_same(out, [-0.9 * win.log() - 0.1 * (1 - win).log() for win in wins], (hidden, weight))


@pytest.mark.parametrize("with_prompts", [False, True])
def test_orpo(with_prompts):
    hidden, weight, targets, *_ = batch()
    sft_targets = targets[:4].where(targets[:4] >= 0, 7) if with_prompts else targets[:4]
    imitated = by_sequence(hidden[:4], weight, sft_targets)
    log_odds = [ours.mean().exp().logit() for ours in by_sequence(hidden, weight, targets)]
    expected = [
        -imitated[i].sum() * 4 / sum(map(len, imitated)) - 0.4 * (log_odds[i] - log_odds[i + 4]).sigmoid().log()
        for i in range(4)
    ]
    out = fused_orpo_loss(hidden, weight, targets, 0.4, sft_targets=sft_targets if with_prompts else None)
    assert_same(out, expected, (hidden, weight))


@pytest.mark.parametrize("level", ["token", pytest.param("sequence", marks=pytest.mark.interpreted)])
@pytest.mark.parametrize("loss", ["grpo", "dr_grpo", "dapo", "bnpo", "cispo"])
def test_grpo(loss, level):
    hidden, weight, targets, reference, old = batch()
    advantages, high, expected = torch.linspace(-1, 1, 8, device=DEVICE), 1.1 if loss == "cispo" else 0.28, []
    for i, ours in enumerate(by_sequence(hidden, weight, targets)):
        before, gap = old[i][targets[i] >= 0], reference[i][targets[i] >= 0] - ours
        ratio = (ours - before).exp() if level == "token" else (ours - before).mean().exp()
        if loss == "cispo":
            terms = -ratio.detach().clamp(max=high) * advantages[i] * ours
        else:
            terms = torch.maximum(-ratio * advantages[i], -ratio.clamp(0.8, 1 + high) * advantages[i])
        terms = terms + 0.3 * (gap.exp() - gap - 1) * (ours - before).exp()
        expected.append(terms.sum() / {"grpo": len(ours), "dr_grpo": 11}.get(loss, (targets >= 0).sum() / 8))
    options = {"loss": loss, "level": level, "epsilon_high": high, "max_length": 11}
    assert_same(
        fused_grpo_loss(hidden, weight, targets, advantages, old, reference, 0.3, **options), expected, (hidden, weight)
    )


def test_grpo_on_policy_is_the_plain_policy_gradient():
    (hidden, weight, targets, *_), advantages = batch(), torch.linspace(-1, 2, 8, device=DEVICE)
    sums = torch.stack([ours.sum() for ours in by_sequence(hidden, weight, targets)])
    out = fused_grpo_loss(hidden, weight, targets, advantages)
    expected = -(sums * advantages).sum() / (targets >= 0).sum()
    torch.testing.assert_close(torch.autograd.grad(out.loss, weight), torch.autograd.grad(expected, weight))


def calls(reference, old):
    advantages = torch.linspace(-1, 1, 8, device=DEVICE)
    pairs = [
        partial(function, ref_logprobs=reference) for function in (fused_faaf_loss, fused_dpo_loss, fused_ipo_loss)
    ]
    kto = partial(fused_kto_loss, ref_logprobs=reference, labels=advantages > 0, kl=advantages[-1])
    return [
        *pairs,
        kto,
        fused_simpo_loss,
        fused_orpo_loss,
        partial(fused_grpo_loss, advantages=advantages, old_logprobs=old, ref_logprobs=reference, beta=0.1),
    ]


def test_no_scored_token_gives_a_finite_loss_and_no_gradient():
    hidden, weight, targets, *constants = batch()
    for call in calls(*constants):
        loss = call(hidden, weight, targets * 0 - 100, entropy=True).loss
        assert loss.isfinite()
        assert all(grad.count_nonzero() == 0 for grad in torch.autograd.grad(loss, (hidden, weight)))


def test_entropy_is_the_mean_over_an_examples_scored_tokens():
    hidden, weight, targets, reference, _ = batch()
    entropy = torch.distributions.Categorical(logits=hidden @ weight.T / 2).entropy()
    expected = torch.stack([entropy[i::4][targets[i::4] >= 0].mean() for i in range(4)])
    out = fused_dpo_loss(hidden, weight, targets, reference, entropy=True, temperature=2.0)
    torch.testing.assert_close(out.metrics["entropy"], expected)


@pytest.mark.compiles
@pytest.mark.parametrize(("backend", "frozen"), [("inductor", False), ("aot_eager", True)])
def test_they_compile_as_one_graph(backend, frozen):
    def total(hidden, weight, targets, reference, old):
        losses = [call(hidden, weight, targets, entropy=True).loss for call in calls(reference, old)]
        return sum(losses) + linear_logprobs(hidden, weight, targets, softcap=4.0).sum()

    compiled = torch.compile(total, fullgraph=True, backend=backend)
    for seed, scored in ((0, True), (1, True), (2, False)):
        hidden, weight, targets, *constants = batch(seed)
        inputs = (hidden, weight.requires_grad_(not frozen), targets if scored else targets * 0 - 100, *constants)
        leaves = [x for x in (hidden, weight) if x.requires_grad]
        ours, eager = ([loss, *torch.autograd.grad(loss, leaves)] for loss in (compiled(*inputs), total(*inputs)))
        torch.testing.assert_close(ours, eager)
    with pytest.raises(IndexError, match="targets must be"):
        compiled(hidden, weight, targets * 0 + 50, *constants)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h, w, t, r: fused_faaf_loss(h[:6], w, t[:6], r[:6]), r"\[4B, T, H\]"),
        (lambda h, w, t, r: fused_dpo_loss(h, w, t, r[:4, 0]), r"ref_logprobs must be \[8, 6\] or \[8\]"),
        (lambda h, w, t, r: fused_dpo_loss(h, w, t, r.to("meta")), "ref_logprobs is on meta"),
        (lambda h, w, t, r: fused_dpo_loss(h, w, t, r, loss="kto"), "loss must be one of"),
        (lambda h, w, t, r: fused_dpo_loss(h, w, t, r, label_smoothing=0.1), "applies to the losses robust"),
        (lambda h, w, t, r: fused_grpo_loss(h, w, t, r[:, 0], r[:, 0]), r"old_logprobs must be \[8, 6\]"),
        (lambda h, w, t, r: fused_grpo_loss(h, w, t, r[:, 0], beta=0.1), "needs ref_logprobs"),
        (lambda h, w, t, r: fused_grpo_loss(h, w, t, r[:, 0], loss="dr_grpo"), "max_length"),
    ],
)
def test_wrong_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*batch()[:4])
