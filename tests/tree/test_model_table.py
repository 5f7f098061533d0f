"""The manual's table of models says what the probe finds."""

import pytest

from model_table import FAMILIES, checked_row, published_rows

STALE = "docs/models.md is stale. Run `python tests/model_table.py` to write its table again."


def test_the_table_lists_the_tested_families_and_no_others():
    assert [row.split("|")[1].strip() for row in published_rows()] == [family.name for family in FAMILIES], STALE


@pytest.mark.families
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.name)
def test_a_family_is_scored_exactly_and_as_its_row_says(family):
    assert checked_row(family) in published_rows(), STALE
