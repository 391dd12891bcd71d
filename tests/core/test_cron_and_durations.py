"""Parsing durations and schedules in k3s's dialect, and the schedules' ticks across daylight saving."""

import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coordinator.core.cron import parse_schedule
from coordinator.core.durations import format_duration, parse_duration
from coordinator.core.errors import UsageError

MINUTE = timedelta(minutes=1)


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def assert_ticks(schedule, start, expected):
    """Walks forwards through the expected ticks, and back from each."""
    previous, t = None, utc(start)
    for text in expected.split():
        t = schedule.next_after(t)
        assert (t, t.tzinfo) == (utc(text), UTC)
        assert schedule.latest_until(t) == t
        if previous:
            assert schedule.latest_until(t - timedelta(microseconds=1)) == previous
        previous = t


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0 */12 * * *", "2025-01-01T12 2025-01-02"),
        ("50/5 0 ? * ?", "2025-01-01T00:50 2025-01-01T00:55 2025-01-02T00:50"),
        ("0 0 * * 5/2", "2025-01-03 2025-01-10"),  # stops at 6, short of a second Sunday
        ("0 0 * Feb-MAR sUn", "2025-02-02 2025-02-09"),
        ("0 0 */10 * 1", "2025-01-06 2025-01-11 2025-01-13"),
        ("0 0 */1 * 1", "2025-01-06 2025-01-13"),
        ("0 0 5,* * 1", "2025-01-06 2025-01-13"),
        ("0 0 1-31 * 1", "2025-01-02 2025-01-03"),
        ("0 0 30 2 1", "2025-02-03 2025-02-10"),
        ("0 0 29 2 *", "2028-02-29 2032-02-29"),
        (" 0,\t06  * * *\n", "2025-01-01T06 2025-01-02T06"),
        ("@yearly", "2026-01-01 2027-01-01"),
        ("@annually", "2026-01-01 2027-01-01"),
        ("@monthly", "2025-02-01 2025-03-01"),
        ("@weekly", "2025-01-05 2025-01-12"),
        ("@daily", "2025-01-02 2025-01-03"),
        ("@midnight", "2025-01-02 2025-01-03"),
        ("@hourly", "2025-01-01T01 2025-01-01T02"),
        ("@every 1w", "2025-01-02 2025-01-09"),  # the epoch was a Thursday
        ("@every 1.9s", "2025-01-01T00:00:01 2025-01-01T00:00:02"),
        ("TZ=Asia/Kolkata @every 12h", "2025-01-01T12 2025-01-02"),
        ("TZ=Asia/Kolkata @daily", "2025-01-01T18:30 2025-01-02T18:30"),
        ("CRON_TZ=Asia/Tokyo 0 12 * * *", "2025-01-01T03 2025-01-02T03"),
    ],
)
def test_reads_the_dialect_of_k3s(text, expected):
    assert_ticks(parse_schedule(text, UTC), "2025-01-01", expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "5 fields.*has 0"),
        ("TZ=UTC", "5 fields.*has 0"),
        ("0 0 0 * * *", "5 fields.*has 6"),
        ("60 * * * *", "minute.*0-59"),
        (", * * * *", "minute.*0-59"),
        ("\uff15 * * * *", "minute.*0-59"),
        ("*/0 * * * *", "minute.*1 or more"),
        ("1-2-3 * * * *", "minute"),
        ("*/2/2 * * * *", "minute"),
        ("0 24 * * *", "hour.*0-23"),
        ("0 22-2 * * *", "hour.*22-23,0-2"),
        ("0 0 0 * *", "day-of-month.*1-31"),
        ("0 0 L * *", "day-of-month"),
        ("0 0 15W * *", "day-of-month"),
        ("0 0 * january *", "month.*jan-dec"),
        ("0 0 * * 7", "weekday.*0-6 or sun-sat"),
        ("0 0 * * 1#2", "weekday"),
        ("0 0 30 2 *", "never fires.*day-of-month"),
        ("0 0 31 4,6 ?", "never fires"),
        ("@reboot", "descriptor.*@daily"),
        ("@every", "1h30m"),
        ("@every 5", "unit"),
        ("@every 999ms", "1s or more"),
        *[(f"TZ={name} @daily", "time zone.*Europe/Berlin") for name in ["Mars", "Europe", "../x", "a\0"]],
        pytest.param("9" * 5000 + " * * * *", "1000 characters", id="long"),
    ],
)
def test_refusal_names_the_field_and_the_remedy(text, message):
    with pytest.raises(UsageError, match=message):
        parse_schedule(text, UTC)


@pytest.mark.parametrize(
    ("prefix", "name"),
    [("", "Asia/Tokyo"), ("TZ=Local", "Asia/Tokyo"), ("TZ=", "UTC"), ("TZ=Europe/Oslo", "Europe/Oslo")],
)
def test_a_prefix_wins_over_the_given_zone(prefix, name):
    assert parse_schedule(f"{prefix} @daily", ZoneInfo("Asia/Tokyo")).zone_name == name


def test_warns_of_every_minute_in_some_hours():
    assert "write 'TZ=UTC 0 */5 * * *'" in parse_schedule("TZ=UTC * */5 * * *").warning
    assert parse_schedule("0 */5 * * *").warning is None
    assert parse_schedule("* * * * *").warning is None


# Zone, expression, start and the ticks that follow, in UTC.
DAYLIGHT_SAVING = {
    "skipped time runs at the jump": "Europe/Berlin|30 2 * * *|2025-03-30|2025-03-30T01 2025-03-31T00:30",
    "skipped times merge": "Europe/Berlin|0,30 2,3 * * *|2025-03-30|2025-03-30T01 2025-03-30T01:30",
    "repeated time runs once": "Europe/Berlin|30 2 * * *|2025-10-26|2025-10-26T00:30 2025-10-27T01:30",
    "hourly in spring": "Europe/Berlin|30 * * * *|2025-03-30|2025-03-30T00:30 2025-03-30T01:30",
    "hourly in autumn": "Europe/Berlin|30 * * * *|2025-10-26|2025-10-26T00:30 2025-10-26T01:30",
    "half hour skipped": "Australia/Lord_Howe|15 2 * * *|2025-10-04|2025-10-04T15:30 2025-10-05T15:15",
    "half hour repeated": "Australia/Lord_Howe|45 1 * * *|2025-04-05|2025-04-05T14:45 2025-04-06T15:15",
    "midnight skipped": "America/Santiago|0 */12 * * *|2025-09-06T17|2025-09-07T04 2025-09-07T15",
    "midnight repeated": "America/Havana|@daily|2025-11-02|2025-11-02T04 2025-11-03T05",
    "back over midnight": "America/Santiago|30 23 * * *|2025-04-06|2025-04-06T02:30 2025-04-07T03:30",
    "whole day skipped": "Pacific/Apia|0 12 * * *|2011-12-30|2011-12-30T10 2011-12-30T22",
}


@pytest.mark.parametrize("case", DAYLIGHT_SAVING)
def test_daylight_saving(case):
    zone, text, start, expected = DAYLIGHT_SAVING[case].split("|")
    assert_ticks(parse_schedule(text, ZoneInfo(zone)), start, expected)


def test_without_a_zone_the_local_rules_apply(monkeypatch):
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
            time.tzset()
            for case in DAYLIGHT_SAVING.values():
                zone, text, start, expected = case.split("|")
                if zone == "Europe/Berlin":
                    assert_ticks(parse_schedule(text), start, expected)
    finally:
        time.tzset()


def field(low, high):
    """A field's text, with the values that it stands for."""
    number, step = st.integers(low, high), st.integers(2, high)
    return st.one_of(
        st.sampled_from(["*", "?", "*/1"]).map(lambda text: (text, range(low, high + 1))),
        step.map(lambda n: (f"*/{n}", range(low, high + 1, n))),
        st.builds(lambda a, n: (f"{a}/{n}", range(a, high + 1, n)), number, step),
        st.tuples(number, number).map(sorted).map(lambda r: (f"{r[0]}-{r[1]}", range(r[0], r[1] + 1))),
        st.lists(number, min_size=1, max_size=4).map(lambda some: (",".join(map(str, some)), some)),
    )


def brute_force(minute, hour, day, weekday, zone, start, end):
    """Watches a wall clock minute by minute."""

    def matches(wall):
        days = (wall.day in day[1], wall.isoweekday() % 7 in weekday[1])
        combine = all if {day[0], weekday[0]} & {"*", "?", "*/1"} else any
        return wall.minute in minute[1] and wall.hour in hour[1] and combine(days)

    t, reached = start, start.astimezone(zone).replace(tzinfo=None)
    while (t := t + MINUTE) <= end:
        wall = t.astimezone(zone).replace(tzinfo=None)
        newly_passed = [reached + MINUTE * (n + 1) for n in range((wall - reached) // MINUTE)]
        reached = max(reached, wall)
        if any(map(matches, [wall] if len(hour[1]) == 24 else newly_passed)):
            yield t


TRANSITIONS = [
    ("UTC", "2024-02-29T23"),
    ("Europe/Berlin", "2025-03-30T01"),
    ("Europe/Berlin", "2025-10-26T01"),
    ("Europe/Dublin", "2025-10-26T01"),
    ("Australia/Lord_Howe", "2025-04-05T15"),
    ("Australia/Lord_Howe", "2025-10-04T15:30"),
    ("America/Santiago", "2025-04-06T03"),
    ("America/Santiago", "2025-09-07T04"),
    ("America/Havana", "2025-11-02T05"),
    ("Antarctica/Troll", "2025-10-26T01"),
]


@pytest.mark.parametrize(("zone", "transition"), TRANSITIONS)
@settings(derandomize=True, deadline=None, max_examples=30)
@given(field(0, 59), field(0, 23), field(1, 31), field(0, 6), st.integers(0, 1199))
def test_agrees_with_watching_the_clock(zone, transition, minute, hour, day, weekday, phase):
    zone, transition = ZoneInfo(zone), utc(transition)
    start, end = transition - timedelta(hours=30), transition + timedelta(hours=30)
    schedule = parse_schedule(f"{minute[0]} {hour[0]} {day[0]} * {weekday[0]}", zone)
    ticks = list(brute_force(minute, hour, day, weekday, zone, start, end))
    near = [transition + timedelta(seconds=s) for s in [-1, 0, *range(phase - 7200, 7200, 1200)]]
    for t in [start, *near, end]:
        following, latest = schedule.next_after(t), schedule.latest_until(t)
        assert (following if following <= end else None) == min((x for x in ticks if x > t), default=None)
        assert (latest if latest > start else None) == max((x for x in ticks if x <= t), default=None)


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
