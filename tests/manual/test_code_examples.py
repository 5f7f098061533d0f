"""The methods and rewards that the manual shows compute what it says they do."""

from pathlib import Path

import pytest
import torch

import launch
import plain
import tiny
from manual import pages

pytestmark = pytest.mark.docs


def saved_block(page, content):
    [source] = [block.text for block in pages.blocks(page) if content in block.text]
    Path("own.py").write_text(source)
    return "own.py"


def own_method(name):
    return saved_block("docs/own-method.md", f"class {name}(")


def assert_trains_as_a_plain_loop(name, llama, rows, loss):
    flags = {"max_steps": 3, "batch_size": 4, "learning_rate": 1e-3, "no_shuffle": True, "max_tokens": 600}
    run = launch.train(own_method(name), model=llama, data=tiny.write("rows.jsonl", rows), **flags)
    losses, norms, _ = plain.train(llama, rows, 3, 4, 1e-3, loss)
    assert launch.curve(run) == pytest.approx(losses, rel=1e-3)
    assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-3)


def plain_logratio(policy, reference, tokenizer, prompt, reply):
    ours, theirs = (plain.reply_logprobs(model, tokenizer, prompt, reply) for model in (policy, reference))
    return (ours - theirs).sum()


def test_the_unpaired_method_matches_a_plain_loop(llama):
    def loss(policy, reference, tokenizer, row):
        reward = 0.1 * plain_logratio(policy, reference, tokenizer, row["prompt"], row["completion"])
        return row.get("confidence", 1) * (1 - torch.sigmoid(reward if row["label"] else -reward))

    rows = [
        {"prompt": row["prompt"], "completion": row[side], "label": side == "chosen"} | extra
        for row in tiny.friction_rows(4)
        for side, extra in (("chosen", {}), ("rejected", {"confidence": 0.5}))
    ]
    assert_trains_as_a_plain_loop("Unpaired", llama, rows, loss)


def test_the_listwise_method_matches_a_plain_loop(llama):
    def loss(policy, reference, tokenizer, row):
        ratios = [plain_logratio(policy, reference, tokenizer, row["prompt"], reply) for reply in row["completions"]]
        return -(torch.tensor(row["ratings"]).softmax(0) * (0.1 * torch.stack(ratios)).log_softmax(0)).sum()

    rows = []
    for index, row in enumerate(tiny.friction_rows(8)):
        replies = [row["chosen"], row["rejected"], "Wait.", "Go on."][: 2 + index % 3]
        rows.append({"prompt": row["prompt"], "completions": replies, "ratings": [2.0, 0.5, 1.0, -1.0][: len(replies)]})
    assert_trains_as_a_plain_loop("Listwise", llama, rows, loss)


def test_the_example_method_trains(llama, friction_file):
    run = launch.train(
        own_method("Squared"), model=llama, data=friction_file, target=2, max_steps=2, batch_size=13, learning_rate=1e-4
    )
    assert launch.curve(run)[1] < launch.curve(run)[0] == pytest.approx(4, abs=1e-3)


@pytest.mark.parametrize(
    ("page", "name", "method", "flag"), [("online", "brief", "grpo", "reward"), ("fpo", "score", "grfr", "scorer")]
)
def test_the_example_functions_reward(llama, friction_file, page, name, method, flag):
    saved_block(f"docs/{page}.md", f"def {name}(")
    run = launch.train(
        method, model=llama, data=friction_file, max_steps=1, max_new_tokens=1, **{flag: f"own.py:{name}"}
    )
    assert launch.curve(run, "reward") == pytest.approx([{"brief": -0.01, "score": 0.9 * 0.7 - 0.1}[name]])
