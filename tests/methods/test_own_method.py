from dataclasses import dataclass

import numpy as np
import pytest
import torch

import tiny
from frictive.data import forms
from frictive.methods import Encoder, Method, Row, Scores, TokenSequence, UnusableRow, UserError, read
from frictive.methods.checks import check_objective
from frictive.tree.scores import check_same_names, segment_offsets
from frictive_kernels import Loss

ASKED = [{"role": "user", "content": "Ready?"}]
REPLY = [{"role": "assistant", "content": "No."}]


def row(**fields):
    return Row("line 1", fields)


def sequence(scored, continues=False):
    return TokenSequence(np.ones(scored + 1, np.int32), np.arange(scored + 1) > 0, continues=continues)


@dataclass(frozen=True)
class Given(Method):
    columns = forms.COLUMNS  # as release 0.3.0's manual has it

    def sequences(self, row, encoder):
        return row.fields["sequences"]

    def row_numbers(self, row):
        return row.fields.get("numbers", {})

    def objective(self, scores):
        raise NotImplementedError


class Varying(Given):
    sequence_names = ("a", "b", "c")


def encode(method, sequences, **numbers):
    return method.encode(row(sequences=sequences, numbers=numbers), Encoder(tiny.tokenizer(), 64))


def test_rows_may_lack_sequences_and_give_them_in_any_order():
    forked = {"c": sequence(1), "c_2": sequence(2, continues=True), "a": sequence(1)}
    examples = [encode(Varying(), forked, rating=[5, 7]), encode(Varying(), {"b": sequence(2)}, rating=[3])]
    assert [list(example.sequences) for example in examples] == [["a", "c", "c_2"], ["b"]]
    assert [example.numbers["rating"] for example in examples] == [[5, 0, 7], [0, 3, 0]]
    logprobs = torch.tensor([1.0, 2, 4, 8, 16, 32])
    scores = Scores(["a", "b", "c"], logprobs, None, segment_offsets(examples, logprobs.device), {}, {}, {})
    assert scores.logprob(("a", "b", "c")).tolist() == [[1, 0, 14], [0, 48, 0]]
    assert scores.has("b").tolist() == [False, True]
    with pytest.raises(UserError, match="'d', but the rows have a, b, c"):
        scores.length("d")


def test_sequences_that_would_be_mixed_up_are_refused():
    examples = [encode(Given(), {name: sequence(1) for name in names}) for names in ("ab", "ba")]
    with pytest.raises(UserError, match="sequence_names"):
        check_same_names(examples)
    with pytest.raises(UserError, match="'d' is not in"):
        encode(Varying(), {"d": sequence(1)})
    with pytest.raises(UserError, match="2 values for 1 sequence"):
        encode(Varying(), {"a": sequence(1)}, rating=[1, 2])
    with pytest.raises(UnusableRow):
        encode(Varying(), {})


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ASKED, "completion": REPLY},
        {"prompt": ASKED, "completion": "No."},
        {"messages": ASKED + REPLY},
        {"instruction": "Ready?", "output": "No."},
    ],
)
def test_a_completion_with_a_false_label_is_read_in_each_form(fields):
    replies = read.completion(row(**fields, label=False))
    assert (replies.prompt.messages, replies.replies) == (ASKED, {"completion": REPLY})


LOSSES = torch.ones(2, requires_grad=True)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (LOSSES, "must return Loss"),
        (Loss(LOSSES.mean(), {}), "one loss for each row"),
        (Loss(LOSSES.detach(), {}), "no gradient"),
        (Loss(LOSSES, {"size": 1.0}), "'size' must be a tensor"),
        (Loss(LOSSES, {"step": LOSSES}), "logs 'step' itself"),
    ],
)
def test_an_objective_that_returns_the_wrong_thing_is_refused(result, message):
    with pytest.raises(UserError, match=message):
        check_objective(result, 2, learn=True)


def test_a_table_may_spell_labels_and_lists_as_text():
    assert [read.label(row(label=value)) for value in (True, "FALSE", " yes", 0, 1.0)] == [1, 0, 1, 0, 1]
    assert read.numbers(row(ratings="[1, 0.5]"), "ratings") == [1, 0.5]
    assert read.completions(row(prompt="Q", all='[" x", " y"]'), "all", "abc").replies == {"a": " x", "b": " y"}


@pytest.mark.parametrize(
    ("reader", "fields", "message"),
    [
        (read.label, {"label": None}, "true or false"),
        (read.label, {"label": 2}, "true or false"),
        (read.label, {}, "no column 'label'"),
        (read.completion, {"text": "Alone."}, "no column 'prompt'"),
        (lambda row: read.number(row, "x"), {"x": None}, "where a number belongs"),
        (lambda row: read.numbers(row, "x"), {"x": [1, "nan"]}, "where a number belongs"),
        (lambda row: read.completions(row, "x", "a"), {"prompt": "Q", "x": ["1", "2"]}, "1 at most"),
        (lambda row: read.completions(row, "x", "ab"), {"prompt": "Q", "x": ["1", REPLY]}, "one form"),
    ],
)
def test_a_bad_column_is_named(reader, fields, message):
    with pytest.raises(UserError, match=f"line 1: .*{message}"):
        reader(row(**fields))
