"""One prompt with several ranked replies, against a plain loop over its pairs."""

import random
from itertools import permutations

import pytest
import torch
from torch.nn.functional import logsigmoid

import launch
import plain
import tiny
from frictive.methods import DPO, FAAF, Encoder, Row, UnusableRow, UserError
from frictive.tree.batch import tree_size

COMMON = {"max_steps": 3, "batch_size": 3, "learning_rate": 1e-3, "no_shuffle": True}
REPLIES = ["Why so?", "Check the red block.", "No.", "Is that what the scale said?", "Go on."]


def rows():
    """A pair, replies in order, and rated replies with ties, drawn at random."""
    generator = random.Random(0)
    pair, *others = tiny.friction_rows(18)[::3]
    result = [pair | {"prompt": pair["prompt"][1:]}]
    for count, row in zip((4, 3, 5, 2, 4), others, strict=True):
        ratings = {"ratings": generator.sample([3, 1, 3, 0, 1][:count], count)} if count != 3 else {}
        replies = {"completions": generator.sample(REPLIES, count)} | ratings
        result.append({"prompt": row["prompt"][1:], "frictive_state": row["frictive_state"]} | replies)
    return result


def pairs(row):
    replies = row.get("completions") or [row["chosen"], row["rejected"]]
    rated = zip(replies, row.get("ratings") or range(len(replies), 0, -1), strict=True)
    return [(better, worse) for (better, high), (worse, low) in permutations(rated, 2) if high > low]


def dpo_loss(policy, reference, tokenizer, row):
    chosen, rejected, reference_chosen, reference_rejected = (
        plain.reply_logprobs(model, tokenizer, row["prompt"], row[side]).sum()
        for model in (policy, reference)
        for side in ("chosen", "rejected")
    )
    return -logsigmoid(0.1 * (chosen - reference_chosen - rejected + reference_rejected))


@pytest.mark.parametrize(
    ("method", "pair_loss", "max_tokens"),
    [("dpo", dpo_loss, 4096), pytest.param("faaf", plain.faaf_loss, 400, marks=pytest.mark.slow)],
)
def test_a_rows_loss_is_the_mean_over_its_pairs(llama, method, pair_loss, max_tokens):
    def loss(policy, reference, tokenizer, row):
        as_pairs = [row | {"chosen": better, "rejected": worse} for better, worse in pairs(row)]
        return torch.stack([pair_loss(policy, reference, tokenizer, pair) for pair in as_pairs]).mean()

    losses, norms, _ = plain.train(llama, rows(), 3, 3, 1e-3, loss)
    run = launch.train(method, model=llama, data=tiny.write("rows.jsonl", rows()), max_tokens=max_tokens, **COMMON)
    assert launch.curve(run) == pytest.approx(losses, rel=1e-4)
    assert launch.curve(run, "grad_norm") == pytest.approx(norms, rel=1e-4)


@pytest.mark.slow
def test_ranked_rows_train_beside_silent_ones(llama):
    """The first step has only silent rows. Each copy of a reply adds the same pair again, which changes no mean."""
    pairs = tiny.friction_rows(3)
    silent = [{"prompt": pair["prompt"], "intervene": False} for pair in pairs]
    ranked = [
        pair | {"chosen": None, "rejected": None, "completions": [pair["chosen"]] + [pair["rejected"]] * copies}
        | {"ratings": [1] + [0] * copies}
        for pair, copies in zip(pairs, (3, 1, 2), strict=True)
    ]  # fmt: skip
    for name, speaking in (("pairs", pairs), ("ranked", ranked)):
        data = tiny.write(f"{name}.jsonl", [*silent, speaking[0], *silent, *speaking[1:]])
        launch.train("faaf", name, model=llama, data=data, **COMMON)
    for metric in ("loss", "grad_norm", "margin"):
        assert launch.curve("ranked", metric) == pytest.approx(launch.curve("pairs", metric), rel=1e-4, abs=1e-5)


def encode(method, **fields):
    return method.encode(Row("line 1", fields), Encoder(tiny.tokenizer(), 512))


def test_the_prompt_is_computed_once_for_all_replies():
    prompt = tiny.friction_rows(1)[0]["prompt"]
    sequences = list(encode(DPO(), prompt=prompt, completions=REPLIES).sequences.values())
    assert len(sequences) == 5
    assert tree_size(sequences) <= sequences[0].scored.argmax() + sum(each.scored_count for each in sequences)


def test_whole_texts_need_no_prompt_column():
    example = encode(DPO(), completions=["Q: sky? A: blue", "Q: sky? A: red", "Q: sky? A: black"], ratings=[3, 1, 2])
    replies = {name: tiny.tokenizer().decode(each.tokens[each.scored]) for name, each in example.sequences.items()}
    assert replies == {"chosen": " blue<|im_end|>", "rejected": " red<|im_end|>", "middle_1": " black<|im_end|>"}


@pytest.mark.parametrize("method", [DPO(), FAAF()])
@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"completions": ["a", "b"], "ratings": [1]}, UserError, "line 1: 'ratings' has 1 number for 2"),
        ({"completions": ["a", "b", "c"], "ratings": [1, 1, 1]}, UnusableRow, "no reply is ranked above"),
        ({"completions": ["a"]}, UnusableRow, "no reply is ranked above"),
        ({"completions": ["a", "a", "a"]}, UnusableRow, "all replies are identical"),
        ({"completions": ["a", " ", "c"]}, UnusableRow, "a reply is empty"),
        ({"completions": 3}, UserError, "must be a list"),
    ],
)
def test_a_row_that_cannot_be_ranked_says_why(method, fields, error, message):
    with pytest.raises(error, match=message):
        encode(method, prompt="Ready?", frictive_state="unsure", **fields)
