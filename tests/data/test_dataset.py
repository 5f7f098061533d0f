from functools import partial

import pytest

import tiny
from frictive.data.dataset import Dataset
from frictive.data.encoder import Encoder
from frictive.data.row import Row
from frictive.errors import UserError
from frictive.methods import DPO


def dataset(rows, workers):
    rows = (Row(f"line {number}", fields) for number, fields in enumerate(rows, 1))
    return Dataset(rows, partial(DPO().encode, encoder=Encoder(tiny.tokenizer(), 64)), workers)


def pairs():
    return [{"prompt": f"Say {i % 50}.", "chosen": f" {i}", "rejected": " no" if i % 100 else ""} for i in range(1500)]


def test_workers_keep_the_order_and_account_for_every_row():
    alone, shared = dataset(pairs(), 1), dataset(pairs(), 2)
    assert (shared.account.read, shared.account.kept, shared.account.skipped) == (1500, 1485, {"a reply is empty": 15})
    assert len(set(shared.prompts)) == 50
    for one, other in zip(alone, shared, strict=True):
        assert (one.row, one.sequences["chosen"].tokens.tolist()) == (
            other.row,
            other.sequences["chosen"].tokens.tolist(),
        )


@pytest.mark.parametrize("weight", ["heavy", -1, "nan"])
def test_a_worker_reports_a_broken_row(weight):
    with pytest.raises(UserError, match="line 1501: 'weight' must be"):
        dataset([*pairs(), pairs()[1] | {"weight": weight}], 2)
