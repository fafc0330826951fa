"""A seeded sample of real tables under every loss. tests/fixtures/real_tables.py runs them all."""

import pytest

from tests.fixtures import real_tables

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("shard", range(4))
def test_every_status_is_correct(shard):
    outcomes = [
        pair
        for name in real_tables.list_tables()[shard:48:4]
        for pair in real_tables.check_table(*name)
    ]
    assert len(outcomes) > 50
    assert [description for outcome, description in outcomes if outcome != "right"] == []
