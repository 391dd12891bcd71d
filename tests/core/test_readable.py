"""Sizes and ages as people read them."""

from datetime import UTC, datetime, timedelta

from coordinator.core.readable import readable_age, readable_size, readable_span


def test_a_size_takes_the_largest_unit_that_it_fills():
    sizes = {0: "0 B", 1023: "1023 B", 1536: "1.5 KiB", 2**20 - 1: "1 MiB", 5 * 2**28: "1.25 GiB"}
    assert {size: readable_size(size) for size in sizes} == sizes


def test_an_age_is_rounded_down_and_may_lie_ahead():
    now = datetime(2026, 3, 1, tzinfo=UTC)
    ages = {0: "just now", 7199: "119 min ago", 7200: "2 h ago", 172800: "2 d ago", -60: "in 1 min"}
    assert {age: readable_age(now - timedelta(seconds=age), now) for age in ages} == ages
    assert readable_span(timedelta(seconds=45.9)) == "45 s"
