"""Rows with different numbers of sequences in one step, against a plain loop over the assistant's turns."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import launch
import plain
import templates
import tiny
from frictive import distributed
from frictive.data.encoder import Encoder
from frictive.data.forms import said
from frictive.data.row import Row
from frictive.methods import SFT
from frictive.trainer.policy import Policy
from frictive.tree.scoring import ModelScorer

QWEN3 = (templates.FOLDER / "qwen3.jinja").read_text()  # it drops the reasoning of earlier turns


def conversation(exchanges, word):
    asked = [{"role": "user", "content": f"Is it {number}?"} for number in range(exchanges)]
    return [turn for n, user in enumerate(asked) for turn in (user, *said(f"<think>{'Hm. ' * n}</think>{word}"))]


def turn_logprobs(model, tokenizer, messages):
    ends = range(1, len(messages), 2)
    return torch.cat([plain.reply_logprobs(model, tokenizer, messages[:end], messages[end]["content"]) for end in ends])


@pytest.fixture
def thinker():
    return tiny.save("thinker", tiny.model(), QWEN3)


@pytest.mark.parametrize("max_tokens", [64, 4096])
def test_sft_takes_the_mean_over_all_scored_tokens_of_a_step(thinker, max_tokens):
    rows = [{"messages": conversation(exchanges, "Yes.")} for exchanges in (1, 3, 2, 4)]
    run = launch.train("sft", model=thinker, data=tiny.write("rows.jsonl", rows), batch_size=4, max_tokens=max_tokens)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(thinker), AutoTokenizer.from_pretrained(thinker)
    loss = -torch.cat([turn_logprobs(model, tokenizer, row["messages"]) for row in rows]).mean()
    loss.backward()
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
    assert launch.curve(run) == [pytest.approx(loss.item(), rel=1e-5)]
    assert launch.curve(run, "grad_norm") == [pytest.approx(norm.item(), rel=1e-4)]


def test_dpo_sums_the_turns_of_a_reply(thinker):
    rows = [
        {"chosen": conversation(a, "Yes."), "rejected": conversation(b, "No.")} for a, b in ((1, 3), (2, 1), (1, 1))
    ]

    def loss(policy, reference, tokenizer, row):
        chosen, rejected, reference_chosen, reference_rejected = (
            turn_logprobs(model, tokenizer, row[side]).sum() for model in (policy, reference) for side in row
        )
        return -(0.1 * (chosen - reference_chosen - rejected + reference_rejected)).sigmoid().log()

    expected, norms, _ = plain.train(thinker, rows, 2, 3, 1e-3, loss)
    data = tiny.write("rows.jsonl", rows)
    run = launch.train("dpo", model=thinker, data=data, batch_size=3, max_steps=2, learning_rate=1e-3)
    assert launch.curve(run) == pytest.approx(expected, rel=1e-3)
    assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-3)


@pytest.mark.parametrize("layout", ["tree", "padded", "alone"])
def test_the_ranks_shares_add_up_and_call_the_model_equally_often(monkeypatch, layout):
    class Engine:
        def run(self, work):
            return work(model)

    model, tokenizer, calls = tiny.model().to(tiny.DEVICE), tiny.tokenizer(QWEN3), []
    conversations = [conversation(exchanges, "Yes.") for exchanges in (1, 3, 2)]
    expected = -torch.cat([turn_logprobs(model, tokenizer, messages) for messages in conversations]).mean()
    encoder = Encoder(tokenizer, 2048)
    examples = [SFT().encode(Row("", {"messages": messages}), encoder) for messages in conversations]
    policy, total = Policy(Engine(), ModelScorer(layout, None), 64), 0
    model.register_forward_pre_hook(lambda *_: calls[-1].append(len(calls[-1])))
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(distributed, "device", lambda: tiny.DEVICE)
    for rank in range(2):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        for batch in policy.split(examples):
            calls.append([])
            total += SFT().objective(policy.score(batch)).losses.sum() * (not batch.is_dummy)
    assert (total / len(examples)).item() == pytest.approx(expected.item(), rel=1e-5)
    assert calls[: len(calls) // 2] == calls[len(calls) // 2 :]
