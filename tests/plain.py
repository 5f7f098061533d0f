"""Training as a textbook has it: each sequence alone, full logits, a live reference. It uses nothing of Frictive."""

import copy

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer


def logprobs(model, tokens):
    """Of each token but the first."""
    tokens = torch.as_tensor(tokens, device=model.device).long()
    logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def balance_loss(model, sequences):
    """That of `transformers`, on a batch of these sequences alone."""
    sequences = [torch.as_tensor(tokens, device=model.device).long() for tokens in sequences]
    mask = pad_sequence([torch.ones_like(tokens) for tokens in sequences], batch_first=True)
    tokens = pad_sequence(sequences, batch_first=True)
    return model(input_ids=tokens, attention_mask=mask, output_router_logits=True, use_cache=False).aux_loss


def with_reply(tokenizer, prompt, reply):
    return tokenizer.apply_chat_template([*prompt, {"role": "assistant", "content": reply}])["input_ids"]


def assert_as_alone(model, ours, sequences, original=None):
    """`ours` are the model's log-probabilities of the scored tokens. `original` is the same model, left unchanged."""

    def gradients(model, values):
        model.zero_grad()
        (values * torch.linspace(-1, 2, len(values), device=values.device)).mean().backward()
        weights = {name.replace("._checkpoint_wrapped_module", ""): x for name, x in model.named_parameters()}
        return {name: weight.grad for name, weight in weights.items() if weight.grad is not None}

    original = original or model
    found = gradients(model, ours)
    alone = torch.cat([logprobs(original, x.tokens)[x.scored[1:].tolist()] for x in sequences])
    expected = gradients(original, alone)
    torch.testing.assert_close(ours, alone, atol=1e-4, rtol=0)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6, name


def reply_logprobs(model, tokenizer, prompt, reply):
    asked = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    whole = with_reply(tokenizer, prompt, reply)
    assert whole[: len(asked)] == asked
    return logprobs(model, whole)[len(asked) - 1 :]


def faaf_loss(policy, reference, tokenizer, row, beta=1.0, reduce=torch.mean, terms=("conditioned", "unconditioned")):
    def ratio(reply):
        ours, theirs = (reply_logprobs(model, tokenizer, row["prompt"], reply) for model in (policy, reference))
        return reduce(ours - theirs)

    leads = {"conditioned": f"<frictive_state>{row['frictive_state']}</frictive_state>\n", "unconditioned": ""}
    margin = sum(ratio(leads[term] + row["chosen"]) - ratio(leads[term] + row["rejected"]) for term in terms)
    loss = (1 - beta * margin) ** 2
    if coefficient := getattr(policy.config, "router_aux_loss_coef", 0):
        replies = [leads[term] + row[name] for term in terms for name in ("chosen", "rejected")]
        loss = loss + coefficient * balance_loss(policy, [with_reply(tokenizer, row["prompt"], r) for r in replies])
    return loss


def load_plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def train(
    folder,
    rows,
    steps,
    batch_size,
    learning_rate,
    loss=faaf_loss,
    lora_r=0,
    start=None,
    decay=True,
    clip=1.0,
    targets="all-linear",
    load=load_plain,
):
    """Returns each step's loss and gradient norm, and the model. Rows go in order."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)  # as in a run, before loading, which draws random numbers for some architectures
    policy = start or load(folder)
    reference = copy.deepcopy(policy).eval().requires_grad_(False)
    if lora_r:
        config = LoraConfig(task_type="CAUSAL_LM", r=lora_r, lora_alpha=2 * lora_r, target_modules=targets)
        policy = get_peft_model(policy, config)
    trained = [parameter for parameter in policy.eval().parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, weight_decay=0)
    batches = [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)] * steps
    losses, norms = [], []
    for step, batch in enumerate(batches[:steps]):
        optimizer.param_groups[0]["lr"] = learning_rate * (1 - decay * step / steps)
        value = torch.stack([loss(policy, reference, tokenizer, row) for row in batch]).mean()
        value.backward()
        losses.append(value.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, clip).item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, policy
