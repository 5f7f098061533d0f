import signal
import time
from functools import partial
from multiprocessing import get_context

import psutil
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


def test_the_tokens_have_one_digest_whoever_encodes_them():
    assert dataset(pairs(), 1).token_digest == dataset(pairs(), 2).token_digest != dataset(pairs()[:-1], 1).token_digest


def test_slow_reading_shows_its_progress_beside_the_output(monkeypatch, capsys):
    monkeypatch.setattr("frictive.console.LOG_INTERVAL", 0)
    dataset(pairs()[:300], 1)
    output = capsys.readouterr()
    assert "reading: 128 rows" in output.err and "reading: 300 rows" in output.err and not output.out


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_a_reader_that_is_killed(number):
    context = get_context("fork")
    waiting = context.Event()

    def rows():
        yield from pairs()
        waiting.set()
        time.sleep(60)

    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    (reader := context.Process(target=dataset, args=(rows(), 2))).start()
    assert waiting.wait(30)
    workers = psutil.Process(reader.pid).children()
    psutil.Process(reader.pid).send_signal(number)
    deadline = time.monotonic() + 10
    while (left := list(filter(is_alive, workers))) and time.monotonic() < deadline:
        time.sleep(0.02)
    for worker in left:
        worker.kill()
    reader.join()
    assert len(workers) == 2 and not left
