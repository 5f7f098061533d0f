import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

import plain
import tiny
from frictive import tree_logprobs


def batch(seed=0):
    """A shared prompt; padding on the right, the left and within; one row with nothing scored."""
    torch.manual_seed(seed)
    ids = torch.randint(3, tiny.VOCABULARY, (5, 20))
    ids[:2, :12], ids[2, 4:16] = ids[0, :12], ids[0, :12]
    mask = torch.ones_like(ids)
    mask[1, 17:], mask[2, :4], mask[3, 5:8] = 0, 0, 0
    labels = ids.masked_fill((mask == 0) | (torch.arange(20) < 10), -100)
    labels[3], labels[4] = ids[3], -100
    return [x.to(tiny.DEVICE) for x in (ids, labels, mask)]


def one_by_one(model, ids, labels, mask):
    result = torch.zeros(ids.shape, device=ids.device)
    for row, real in enumerate(mask.bool()):
        result[row, real.nonzero()[1:, 0]] = plain.logprobs(model, ids[row, real])
    return result * (labels != -100)


def gradients(model, function):
    """Of two calls and one backward pass."""
    model.zero_grad()
    first, second = function(model, *batch(0)), function(model, *batch(1))
    (first.sum() - 0.5 * second.square().mean()).backward()
    return first, [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(init_lora_weights=False, **{"target_modules": "all-linear"} | options))


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model.train()


def wrapped_by_torch(model):
    apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__.endswith("DecoderLayer"))
    return model


MODELS = {
    "llama": tiny.model,
    "gpt2": lambda: tiny.model("gpt2"),
    "lora": lambda: with_lora(tiny.model()),
    "lora on the head": lambda: with_lora(tiny.model(), target_modules=["q_proj", "lm_head"]),
    "reentrant checkpoints": lambda: checkpointed(tiny.model(), True),
    "non-reentrant checkpoints": lambda: checkpointed(tiny.model(), False),
    "checkpointed lora": lambda: with_lora(checkpointed(tiny.model(), True)),
    "torch's checkpoint wrapper": lambda: wrapped_by_torch(tiny.model()),
}


@pytest.mark.filterwarnings("error:tree_logprobs")
@pytest.mark.parametrize("name", MODELS)
def test_values_and_gradients_are_those_of_each_row_alone(name):
    model = MODELS[name]().to(tiny.DEVICE)
    torch.testing.assert_close(gradients(model, tree_logprobs), gradients(model, one_by_one), atol=3e-4, rtol=1e-4)


def test_a_model_that_cannot_share_says_so_and_is_right():
    model = tiny.model("bloom").to(tiny.DEVICE)
    with pytest.warns(UserWarning, match="without sharing"):
        torch.testing.assert_close(tree_logprobs(model, *batch()), one_by_one(model, *batch()), atol=1e-4, rtol=0)


def test_the_model_is_left_as_it_was_found_even_after_a_failure():
    def state():
        modules = [(sorted(vars(m)), m.training, len(m._forward_hooks)) for m in model.modules()]
        return modules, model.config.to_dict(), model.config._attn_implementation, torch.get_rng_state().tolist()

    model, inputs = checkpointed(tiny.model(), False).to(tiny.DEVICE), batch()
    one_by_one(model, *inputs)
    before = state()
    tree_logprobs(model, *inputs).sum().backward()
    with model.model.norm.register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        tree_logprobs(model, *inputs)
    assert state() == before


@pytest.mark.parametrize("name", ["llama", "lora on the head"])
def test_temperature_and_entropy(name):
    model, (ids, labels, _) = MODELS[name]().to(tiny.DEVICE), batch()
    expected = torch.distributions.Categorical(logits=model(ids).logits.roll(1, 1) / 0.6)
    scored = (labels != -100) & (torch.arange(20, device=tiny.DEVICE) > 0)
    ours = tree_logprobs(model, ids, labels, temperature=0.6, entropy=True)
    torch.testing.assert_close(ours, (expected.log_prob(ids) * scored, expected.entropy() * scored), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("error:tree_logprobs")
def test_dropout_applies_in_training_mode():
    model, inputs = tiny.model(attention_dropout=0.5).to(tiny.DEVICE).train(), batch()
    assert not torch.equal(tree_logprobs(model, *inputs), tree_logprobs(model, *inputs))
    assert torch.equal(tree_logprobs(model.eval(), *inputs), tree_logprobs(model, *inputs))


@pytest.mark.filterwarnings("error:tree_logprobs")
def test_it_shares_under_an_autocast_that_wraps_the_forward():
    model = tiny.model().to(tiny.DEVICE)
    expected = one_by_one(model, *batch())
    model.forward = torch.autocast(tiny.DEVICE.type, torch.bfloat16)(model.forward)
    torch.testing.assert_close(tree_logprobs(model, *batch()), expected, atol=0.15, rtol=0)


def test_nothing_scored_gives_zeros_that_can_be_differentiated():
    model, (ids, labels, _) = tiny.model().to(tiny.DEVICE), batch()
    logprobs = tree_logprobs(model, ids, labels * 0 - 100)
    logprobs.sum().backward()
    assert logprobs.count_nonzero() == 0
    assert all(parameter.grad.count_nonzero() == 0 for parameter in model.parameters())


def test_wrong_input_is_named():
    model, (ids, labels, mask) = tiny.model(), batch()
    for arguments, message in [
        ((ids, labels[:, 1:]), r"must all be \[B, T\]"),
        ((ids, labels.roll(-1, 1)), "do not shift"),
        ((ids, labels, mask * 2), "only 0 and 1"),
        ((ids + 5000, ids + 5000), "from 0 to 1199"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            tree_logprobs(model, *arguments)
    with pytest.raises(ValueError, match="prompt and prefix tuning"):
        tree_logprobs(
            get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)), ids, labels
        )


def test_activated_lora_is_refused():
    model = with_lora(tiny.model(), task_type="CAUSAL_LM", alora_invocation_tokens=[5, 6])
    with pytest.raises(ValueError, match="activated LoRA"):
        tree_logprobs(model, *batch())


def halve_logits(_, __, output):
    output.logits = output.logits / 2
    return output


CHANGES = {
    "a soft cap": ("gemma3_text", lambda model: setattr(model.config, "final_logit_softcapping", 1.5)),
    "a scale": ("cohere", lambda model: setattr(model, "logit_scale", 2.0)),
    "a hook on the head": ("llama", lambda model: model.lm_head.register_forward_hook(lambda *io: io[2] * 3)),
    "a hook on the model": ("llama", lambda model: model.register_forward_hook(halve_logits)),
    "the head's forward": ("llama", lambda m: setattr(m.lm_head, "forward", lambda x: x.tanh() @ m.lm_head.weight.T)),
}


@pytest.mark.filterwarnings("error:tree_logprobs")
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_the_logits_after_the_first_call_counts(name):
    kind, change = CHANGES[name]
    model = tiny.model(kind).to(tiny.DEVICE)
    before = tree_logprobs(model, *batch())
    change(model)
    expected = one_by_one(model, *batch())
    assert (expected - before).abs().max() > 0.1
    torch.testing.assert_close(tree_logprobs(model, *batch()), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama", "non-reentrant checkpoints"])
def test_two_threads_on_one_model_get_right_values_and_gradients(name):
    def value_and_gradient(function, seed):
        logprobs = function(model, *batches[seed])
        return logprobs, torch.autograd.grad(logprobs.sum(), model.model.embed_tokens.weight)

    model, batches = MODELS[name]().to(tiny.DEVICE), [batch(seed) for seed in range(6)]
    model.model.layers[0].mlp.register_forward_hook(lambda *_: time.sleep(0.005))  # so that the threads overlap
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(partial(value_and_gradient, tree_logprobs), range(6)))
    expected = [value_and_gradient(one_by_one, seed) for seed in range(6)]
    torch.testing.assert_close(results, expected, atol=1e-3, rtol=1e-4)
