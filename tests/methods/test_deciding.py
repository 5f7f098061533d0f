"""Training on silent rows, against a plain loop that scores each sequence alone."""

import copy
from functools import partial

import pytest
import torch
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoTokenizer

import launch
import plain
import tiny
from frictive.models.agent_profile import AgentProfile

COMMON = {"max_steps": 3, "batch_size": 4, "learning_rate": 1e-3, "no_shuffle": True, "precision": "fp32"}


def silent(row):
    return {"prompt": row["prompt"], "intervene": False}


def mixed_rows():
    """In steps of four: some silent rows, only silent rows, and none."""
    return [silent(row) if 2 <= index < 8 else row for index, row in enumerate(tiny.friction_rows(12))]


def after_decision(model, tokenizer, row, reply):
    """The log-probabilities of the decision to speak, and of the reply that follows it."""
    logprobs = plain.reply_logprobs(model, tokenizer, row["prompt"], f"Speak\n{reply}")
    return logprobs.tensor_split([len(tokenizer.encode("Speak\n"))])


def decision_loss(policy, tokenizer, row):
    if row.get("intervene") is False:
        return -plain.reply_logprobs(policy, tokenizer, row["prompt"], "Wait").sum()
    return -after_decision(policy, tokenizer, row, row["chosen"])[0].sum()


def state(row):
    return f"<frictive_state>{row['frictive_state']}</frictive_state>\n"


def margin(policy, reference, tokenizer, row, lead, reduce):
    def ratio(side):
        ours, theirs = (after_decision(model, tokenizer, row, lead + row[side])[1] for model in (policy, reference))
        return reduce(ours - theirs)

    return ratio("chosen") - ratio("rejected")


def own_losses(method, policy, reference, tokenizer, rows):
    """Of rows that speak."""
    margin_of = partial(margin, policy, reference, tokenizer)
    if method == "dpo":
        return [-logsigmoid(0.1 * margin_of(row, "", torch.sum)) for row in rows]
    if method == "faaf":
        return [(1 - margin_of(row, "", torch.mean) - margin_of(row, state(row), torch.mean)) ** 2 for row in rows]
    replies = [after_decision(policy, tokenizer, row, state(row) + row["chosen"])[1] for row in rows]
    return [-logprobs.sum() * len(rows) / sum(map(len, replies)) for logprobs in replies]


@torch.no_grad()
def is_decided_rightly(policy, tokenizer, row):
    asked = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    logits = policy(torch.tensor([asked])).logits[0, -1]
    speaks = logits[tokenizer.encode("Speak")[0]] > logits[tokenizer.encode("Wait")[0]]
    return bool(speaks) == row.get("intervene", True)


def plain_curves(method, folder, rows, weight):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    policy = AutoModelForCausalLM.from_pretrained(folder).eval()
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer = torch.optim.AdamW(policy.parameters(), weight_decay=0)
    curves = {"loss": [], "grad_norm": [], "decision_loss": [], "decision_accuracy": []}
    for step in range(3):
        batch = rows[4 * step : 4 * step + 4]
        optimizer.param_groups[0]["lr"] = 1e-3 * (1 - step / 3)
        decisions = sum(decision_loss(policy, tokenizer, row) for row in batch) / 4
        speaking = [row for row in batch if "chosen" in row]
        loss = weight * decisions + sum(own_losses(method, policy, reference, tokenizer, speaking)) / 4
        loss.backward()
        curves["loss"].append(loss.item())
        curves["decision_loss"].append(decisions.item())
        curves["decision_accuracy"].append(sum(is_decided_rightly(policy, tokenizer, row) for row in batch) / 4)
        curves["grad_norm"].append(torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return curves


def assert_as_plain(run, *arguments):
    for name, expected in plain_curves(*arguments).items():
        assert launch.curve(run, name) == pytest.approx(expected, rel=1e-3), name


@pytest.mark.parametrize(("method", "weight"), [("sft", 1), ("faaf", 1), ("dpo", 0.25)])
def test_the_decision_is_a_term_of_its_own(method, weight, llama):
    rows = mixed_rows()
    run = launch.train(method, model=llama, data=tiny.write("rows.jsonl", rows), decision_weight=weight, **COMMON)
    assert_as_plain(run, method, llama, rows, weight)
    assert AgentProfile.read(run / "model").decides
