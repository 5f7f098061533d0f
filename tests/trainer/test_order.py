import numpy as np

from frictive.config import Settings
from frictive.data.mixture import Mixture
from frictive.trainer import order as ordering

PROMPTS = np.random.default_rng(0).integers(9, size=30)


def steps(prompts, settings):
    return ordering.steps(prompts, Mixture.of(np.zeros(len(prompts)), [1], settings.seed), settings)


def test_each_epoch_sees_every_row_once_in_a_new_order():
    for grouped in (False, True):
        first, second = np.concatenate(steps(PROMPTS, Settings(epochs=2, group_by_prompt=grouped))).reshape(2, 30)
        assert sorted(first) == sorted(second) == list(range(30))
        assert first.tolist() != second.tolist()


def test_grouping_puts_rows_with_one_prompt_side_by_side():
    order = np.concatenate(steps(PROMPTS, Settings(batch_size=30)))
    assert np.count_nonzero(np.diff(PROMPTS[order])) == len(set(PROMPTS)) - 1


def test_a_few_prompts_with_many_rows_stay_mixed():
    prompts = np.arange(4000) // 1000
    assert np.mean([len(set(prompts[rows])) for rows in steps(prompts, Settings())]) > 1.5


def test_without_shuffling_rows_go_in_the_files_order():
    assert np.concatenate(steps(PROMPTS, Settings(shuffle=False, group_by_prompt=False))).tolist() == list(range(30))
