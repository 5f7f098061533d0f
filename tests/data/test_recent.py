import pytest

import tiny
from frictive.config import Inputs
from frictive.data.encoder import Encoder
from frictive.methods import DPO, SFT
from frictive.trainer.rows import Reader

ROWS = [{"prompt": [{"role": "user", "content": "Say a long word."}], "chosen": "Yes.", "rejected": "No."}]


def prepared(method=DPO(), rows=ROWS, template=tiny.CHATML, max_length=64):  # noqa: B008
    reader = Reader(method, Encoder(tiny.tokenizer(template), max_length), Inputs())
    return reader.dataset(str(tiny.write("rows.jsonl", rows)), "train")


def test_a_sweep_prepares_its_rows_once():
    assert prepared() is prepared(DPO(beta=0.5))


@pytest.mark.parametrize(
    "change",
    [
        {"method": SFT()},
        {"rows": [ROWS[0] | {"chosen": "Yep."}]},
        {"template": "Chat: " + tiny.CHATML},
        {"max_length": 63},
    ],
)
def test_rows_are_prepared_again_after_a_change(change):
    assert prepared() is not prepared(**change)


def test_a_method_of_the_users_own_always_prepares_its_rows():
    class Own(DPO):
        pass

    assert prepared(Own()) is not prepared(Own())
