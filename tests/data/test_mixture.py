from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from frictive import UserError
from frictive.config import Settings
from frictive.data.mixture import Mixture, source_names, source_weights, unweighted
from frictive.data.reading.sources import as_sources
from frictive.trainer.order import steps


@pytest.mark.parametrize(
    ("given", "source", "weight"),
    [
        ("a.jsonl=0.25", "a.jsonl", 0.25),
        ("lr=0.5", "lr=0.5", 1),
        ("lr=0.5=2", "lr=0.5", 2),
        ("lr=0.5:train", "lr=0.5:train", 1),
        ("year=2024/a.jsonl", "year=2024/a.jsonl", 1),
        ("org/name:lang=en:train[:10%]=3", "org/name:lang=en:train[:10%]", 3),
    ],
)
def test_an_equals_sign_gives_a_weight_only_if_it_is_no_part_of_the_name(given, source, weight):
    Path("lr=0.5").mkdir()
    assert (unweighted(given), source_weights(given)) == ((source,), [weight])


@pytest.mark.parametrize("weight", ["0", "-1", "nan", "inf", "50000"])
def test_a_weight_out_of_range_is_refused(weight):
    with pytest.raises(UserError, match="must be above 0"):
        source_weights(f"a.jsonl={weight}")


def test_python_weighs_a_source_with_a_pair_and_every_source_gets_a_name_of_its_own():
    rows = [{"text": "One."}, {"text": "Two."}]
    sources = as_sources("data", ["/x/a/train.csv", (Path("/x/b/train.jsonl"), 2), (rows, 0.5), "c.json", "c.json"])
    assert source_weights(sources) == [1, 2, 0.5, 1, 1] and unweighted(sources)[2].value is rows
    assert source_names(sources) == ["a/train", "b/train", "data[2]", "c#4", "c#5"]


@pytest.mark.parametrize("shuffle", [True, False])
def test_each_epoch_draws_by_the_weights_and_the_rows_of_a_source_take_turns(shuffle):
    sources = np.repeat([0, 1, 2], [6, 8, 4])
    mixture = Mixture.of(sources, [1, 0.25, 2.5], 3 if shuffle else None)
    epochs = np.concatenate(steps(np.arange(18), mixture, Settings(epochs=4, shuffle=shuffle))).reshape(4, -1)
    for rows in epochs:
        assert Counter(sources[rows].tolist()) == {0: 6, 1: 2, 2: 10}
        assert set(np.bincount(rows)[14:]) == {2, 3}
    assert np.bincount(epochs.flatten()).tolist() == [4] * 6 + [1] * 8 + [10] * 4


def test_grouping_by_prompt_does_not_gather_the_copies_of_a_row():
    prompts = np.random.default_rng(0).integers(2**62, size=400)
    batches = steps(prompts, Mixture.of(np.zeros(400), [2], 0), Settings())
    assert np.mean([len(set(rows)) for rows in batches]) > 7.8
