import numpy as np
import pytest

from frictive.evaluation.intervals import Estimate, kappa, mean
from frictive.evaluation.report import table


def test_an_interval_is_the_normal_one_and_repeating_a_dialogues_rows_does_not_narrow_it():
    values = np.random.default_rng(1).normal(size=400)
    once, repeated = mean(values, range(400)), mean(np.repeat(values, 9), np.repeat(range(400), 9))
    assert once.high - once.low == pytest.approx(2 * 1.96 * values.std() / 20, rel=0.08)
    assert (repeated.low, repeated.high, repeated.rows) == pytest.approx((once.low, once.high, 3600))


def test_unusable_rows_are_left_out_and_one_group_has_no_interval():
    assert mean([1, None, 0, np.nan], "abac") == Estimate(0.5, None, None, 2, 1)
    assert mean([None], "a") == mean([], []) == Estimate(None)


def test_kappa_is_agreement_beyond_chance():
    first, second = zip(*["yy"] * 20 + ["yn"] * 5 + ["ny"] * 10 + ["nn"] * 15, strict=True)
    estimate = kappa(first, second, range(50))
    assert estimate.value == pytest.approx((0.7 - 0.5) / (1 - 0.5)) and estimate.low < 0.4 < estimate.high
    assert kappa("yy", "yy", range(2)).value is kappa([], [], []).value is None


def test_a_name_cannot_add_a_cell_or_markup_to_the_table():
    assert r"a\|b \<i>" in table({"a|b\n<i>": {"rate": Estimate(0.5)}})
