"""Parsing and formatting durations."""

from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.core.durations import format_duration, parse_duration
from coordinator.core.errors import UsageError


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("0", 0),
        ("1h30m", 5400),
        ("1.5h", 5400),
        ("5m0s", 300),
        ("500ms", 0.5),
        ("1m1ms", 60.001),
        (".5s", 0.5),
        ("+5.s", 5),
        ("2\N{MICRO SIGN}s", 2e-6),
        ("1ns", 1e-6),
        (" 2w1d\n", 15 * 86400),
        ("2562047h", 2562047 * 3600),
    ],
)
def test_reads_go_durations_and_days(text, seconds):
    assert parse_duration(text) == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[(text, "unit") for text in ["", "30", "1h30", "h", ".s", "1 h", "1H", "1y", "1e3s", "\uff15s"]],
        ("-5m", "negative"),
        ("2562048h", "292 years"),
        ("9" * 90 + "w", "292 years"),
        pytest.param("9" * 5000 + "s", "100 characters", id="long"),
    ],
)
def test_refusal_gives_the_cause_and_an_example(text, cause):
    with pytest.raises(UsageError, match=f"{cause}.*1h30m"):
        parse_duration(text)


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (5400, "1h30m"), (172800, "2d"), (0.5, "500ms"), (-90, "-1m30s")]
)
def test_formats_short(seconds, text):
    assert format_duration(timedelta(seconds=seconds)) == text


@settings(derandomize=True, deadline=None)
@given(st.timedeltas(min_value=timedelta(0), max_value=timedelta(days=106751)))
def test_formatting_round_trips(duration):
    assert parse_duration(format_duration(duration)) == duration
