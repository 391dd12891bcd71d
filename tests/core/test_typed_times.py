"""Times as people type and paste them, in several zones."""

import random
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from coordinator.core.errors import UsageError
from coordinator.core.times import Moment, describe_time, format_time_in, format_time_ms
from coordinator.core.typed_times import has_form_of_time, parse_typed_time

BERLIN, NEW_YORK = "Europe/Berlin", "America/New_York"
NOW = "2026-03-02T15:00Z"  # A Monday, and 16:00 in Berlin.


def read(text, zone=BERLIN, now=NOW, **options):
    found = parse_typed_time(text, datetime.fromisoformat(now), lambda: ZoneInfo(zone), **options)
    assert found.tzinfo is UTC
    return found


def refusal(text, zone=BERLIN, now=NOW):
    with pytest.raises(UsageError) as caught:
        read(text, zone, now)
    return caught.value


FORMS = {
    "2026-03-02T13:02Z": [
        *("14:02", "14:02:00", "today 14:02", "Today at 14:02", "14:02 today", "monday 14:02", "Mar 2 14:02"),
        *("2:02pm", "2:02 PM", "02:02:00 p.m.", "13:02 UTC", "13:02utc", "13:02Z", "13:02 GMT"),
        *("14:02+01:00", "14:02 +0100", "14:02 UTC+1", "18:32 GMT+5:30", "8:02-05", "14:02 CET", "14:02 cet"),
        *("8:02am EST", "15:02 EET", "8:02 America/New_York", "1h58m ago", "1 hour and 58 minutes ago"),
    ],
    "2026-03-01T13:02Z": [
        *("yesterday 14:02", "YESTERDAY, 2:02PM", "14:02 yesterday", "sun 14:02", "1d1h58m ago"),
        *("2026-03-01 14:02", "2026-03-01T14:02", "2026-3-1 14:02", "2026/03/01 14:02:00"),
        *("March 1st, 2026 at 2:02 pm", "1 March 14:02", "@1772370120"),
        *("2026-03-01T13:02:00Z", "2026-03-01t14:02:00.000+01:00", "2026-03-01 13:02:00 UTC"),
        *("20260301T130200Z", "2026-W09-7T13:02Z", "2026-03-01T14:02:00+01:00:00"),
        "Sun, 01 Mar 2026 14:02:00 +0100",  # kubectl describe, and date -R
        "2026-03-01 13:02:00 +0000 UTC",  # Go, as in Events and helm list
        "2026-03-01 21:02:00 +0800 CST",
        "2026-03-01 10:02:00 -0300 -03",
        "Sun Mar  1 14:02:00 CET 2026",  # date, in several locales and zones
        "Sun Mar  1 02:02:00 PM CET 2026",
        "Sun 01 Mar 2026 01:02:00 PM UTC",
        "Sun  1 Mar 13:02:00 GMT 2026",
        "Sun Mar  1 10:02:00 -03 2026",
        "Sun Mar  1 14:02:00 2026",  # helm history
        "Sun Mar 1 14:02:00 2026 +0100",  # git log
        "Mar 01 14:02:00",  # journalctl, and its short-full and short-iso
        "Sun 2026-03-01 14:02:00 CET",
        "2026-03-01T14:02:00+0100",
        "\u201cyesterday\u00a014:02\u201d",  # From a chat.
        "`2026\u201103\u201101 2:02\u202fPM`",
        "\u200e'2026-03-01 08:02 \u221205:00'\n",
        "(2026-03-01T13:02:00Z);",
    ],
    "2026-03-02T08:05Z": ["9:05", "09:05", "9:05am"],
    "2026-03-01T23:00Z": ["0:00", "12am", "12:00 AM"],
    "2026-03-02T11:00Z": ["12pm", "4h ago", "4 hours ago", "4 hrs ago", "240min ago", "14,400s ago"],
    "2026-03-02T14:00Z": ["an hour ago", "3pm"],
    "2026-03-02T13:02:03.250Z": ["14:02:03.25", "14:02:03,250000000+01:00", "@1772456523.25"],
    "2026-03-02T13:02:03.123456Z": ["Mar 02 14:02:03.123456", "2026-03-02T13:02:03.123456789Z"],
    "2026-02-24T13:02Z": ["tuesday 14:02"],
    "2025-12-31T22:59Z": ["Dec 31 23:59"],
    "2025-07-01T12:02Z": ["2025-07-01 14:02", "2025-07-01 14:02 CEST", "2025-07-01 13:02 BST"],
}


@pytest.mark.parametrize("instant", FORMS)
def test_each_form_gives_its_instant(instant):
    expected = dict.fromkeys(FORMS[instant], datetime.fromisoformat(instant))
    assert {text: read(text) for text in expected} == expected
    assert all(map(has_form_of_time, expected))


@pytest.mark.parametrize(
    ("zone", "now", "text", "instant"),
    [
        ("UTC", NOW, "14:02", "2026-03-02T14:02Z"),
        ("UTC", NOW, "14:02 CET", "2026-03-02T13:02Z"),
        (NEW_YORK, NOW, "9:05", "2026-03-02T14:05Z"),
        ("Asia/Kathmandu", NOW, "14:02", "2026-03-02T08:17Z"),
        # The local date is not that of UTC.
        ("Pacific/Auckland", NOW, "3:00", "2026-03-02T14:00Z"),
        ("Pacific/Auckland", NOW, "yesterday 14:02", "2026-03-02T01:02Z"),
        ("Pacific/Auckland", NOW, "14:02Z", "2026-03-02T14:02Z"),
        ("America/Los_Angeles", "2026-01-01T03:00Z", "yesterday 14:02", "2025-12-30T22:02Z"),
        # The local zone decides what its own abbreviation means.
        ("Asia/Kolkata", NOW, "14:02 IST", "2026-03-02T08:32Z"),
        ("Asia/Jerusalem", NOW, "14:02 IST", "2026-03-02T12:02Z"),
        ("Asia/Shanghai", NOW, "14:02 CST", "2026-03-02T06:02Z"),
        ("Asia/Manila", NOW, "14:02 PST", "2026-03-02T06:02Z"),
        # Across a change of the clocks, yesterday is a date, and a day is 24 hours.
        (BERLIN, "2026-03-29T12:02Z", "yesterday 14:02", "2026-03-28T13:02Z"),
        (BERLIN, "2026-03-29T12:02Z", "1 day ago", "2026-03-28T12:02Z"),
        (BERLIN, "2026-03-29T22:30Z", "yesterday 14:02", "2026-03-29T12:02Z"),
        (BERLIN, "2026-10-25T22:30Z", "yesterday 14:02", "2026-10-24T12:02Z"),
        (BERLIN, "2026-10-25T12:00Z", "1:59:59", "2026-10-24T23:59:59Z"),
        (BERLIN, "2026-10-25T12:00Z", "2:30 CEST", "2026-10-25T00:30Z"),
        (BERLIN, "2026-10-25T12:00Z", "2:30 CET", "2026-10-25T01:30Z"),
        (BERLIN, "2026-10-25T12:00Z", "3:00", "2026-10-25T02:00Z"),
    ],
)
def test_a_time_with_no_zone_is_local(zone, now, text, instant):
    assert read(text, zone, now) == datetime.fromisoformat(instant)


@pytest.mark.parametrize(
    ("zone", "text", "cause", "choices"),
    [
        (BERLIN, "2025-10-26 02:30", "came twice in Europe/Berlin", ("00:30", "01:30")),
        (NEW_YORK, "2025-11-02 1:00am", "came twice", ("05:00", "06:00")),
        ("Australia/Lord_Howe", "2025-04-06 01:45", "came twice", ("14:45", "15:15")),
        (BERLIN, "2025-03-30 02:30", "never came in Europe/Berlin", ("01:30", "00:30")),
        ("UTC", "2025-03-09 02:30 America/New_York", "never came", ("07:30", "06:30")),
    ],
)
def test_an_hour_that_came_twice_or_never_is_refused_with_both_choices(zone, text, cause, choices):
    error = refusal(text, zone)
    assert cause in error.cause
    offered = error.remedy.removeprefix("write ").split(" or ")
    assert tuple(f"{read(one, 'Asia/Tokyo'):%H:%M}" for one in offered) == choices


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("16:01", "it is now 16:00:00 in Europe/Berlin; write 'yesterday 16:01' if you mean that"),
        ("15:01Z", "still to come today"),
        ("yesterday", "a whole day; add a time of day, as in 'yesterday 14:02'"),
        ("2026-03-01", "a whole day"),
        ("2h", "write '2h ago'"),
        ("14:02 CST", "CST is unknown or has several meanings; write an offset"),
        ("1772370120", "for Unix time, write @1772370120"),
        ("1772370120250", "write @1772370120.250"),
        ("-5m", "write '5m ago'"),
        ("14:02 europe/berlin", "like Europe/Berlin, with its capitals"),
        ("14:02 IST", "several meanings"),
        ("2025-07-01 14:02 CET", "Europe/Berlin had CEST then; write 2025-07-01T14:02:00+02:00"),
        ("2025-07-01 14:02 EST", "had EDT then"),
        ("Mon 2026-03-01 14:02", "2026-03-01 is a Sunday"),
        ("25:00", "hour must be in"),
        ("14:60", "minute must be in"),
        ("14:02pm", "1..12"),
        ("2026-02-30 14:02", "day"),
        ("2026-13-01T00:00:00Z", "month must be in"),
        *((text, "is not a time") for text in ("", "ago", "10 ago", "-5m ago", "99999999 weeks ago", "14")),
        *((text, "is not a time") for text in ("14.02", "14:2", "01/03/2026 14:02", "14:02 Mars/Olympus")),
        *((text, "is not a time") for text in ("14:02 +01:00 UTC", "14:02+25:00", "14:02 14:03", "9" * 9999)),
        *((text, "is not a time") for text in ("2026-03-01 14.02 UTC", "2026-03-01T14:02.5Z", "1,5h ago")),
        ("0001-01-01 00:00", "is not a time"),
    ],
    ids=lambda text: text[:24],
)
def test_a_time_that_needs_a_guess_is_refused(text, said):
    assert said in str(refusal(text))


@pytest.mark.parametrize(
    ("zone", "text", "instant"),
    [
        (BERLIN, "today", "2026-03-01T23:00Z"),
        (BERLIN, "yesterday", "2026-02-28T23:00Z"),
        (BERLIN, "2h", "2026-03-02T13:00Z"),
        (NEW_YORK, "2026-03-01", "2026-03-01T05:00Z"),
        ("America/Santiago", "2025-09-07", "2025-09-07T04:00Z"),  # That day began at 01:00.
        ("America/Havana", "2025-11-02", "2025-11-02T04:00Z"),  # Its first hour came twice.
    ],
)
def test_a_period_may_start_with_a_day_or_a_duration(zone, text, instant):
    assert read(text, zone, as_start=True) == datetime.fromisoformat(instant)


def test_names_and_paths_do_not_have_the_form_of_a_time():
    names = ("latest", "live", "", "rev:5", "2026-03-01-n1-1772370120", "yesterday-n1-1772370120.zip", "may")
    paths = ("./14:02", "backups/2026-03-01 14:02", "2026-03-01T14:02:00Z.db", "s3://b/14:02", "14:02 a/b")
    assert not list(filter(has_form_of_time, names + paths))


def test_without_a_local_zone_a_time_must_name_its_own():
    now = datetime.fromisoformat(NOW)
    assert Moment.of(None, "14:02Z", now) == Moment(time=now - timedelta(minutes=58))
    assert Moment.of(None, " Now ", now) == Moment()
    with pytest.raises(UsageError, match="names no time zone"):
        Moment.of(None, "2026-01-31T11:55:00", now)


def test_every_printed_time_is_read_back_in_any_zone():
    rng = random.Random(1)
    zones = [BERLIN, NEW_YORK, "UTC", "Australia/Lord_Howe", "America/St_Johns", "Pacific/Chatham"]
    for _ in range(500):
        time = datetime(2025, 10, 26, tzinfo=UTC) + timedelta(milliseconds=250 * rng.randrange(10**8))
        zone = ZoneInfo(rng.choice(zones))
        described = describe_time(time, zone)
        for text in (format_time_ms(time), format_time_in(time, zone), described, described.split()[0]):
            assert read(text, rng.choice(zones)) == time, text


def test_a_mangled_time_gives_an_instant_or_a_usage_error():
    rng = random.Random(1)
    forms = [text for texts in FORMS.values() for text in texts]
    for _ in range(3000):
        characters = list(rng.choice(forms))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(characters) + 1)
            characters[at : at + rng.randrange(3)] = rng.choice(
                [*"09:+-/. TZ\0\u00b2\u0663\udcff", "", "9999"]
            )
        text = "".join(characters)
        is_time = has_form_of_time(text)
        try:
            read(text)
        except UsageError:
            continue
        assert is_time, text


def test_the_start_of_a_period_without_a_unit_is_told_of_durations():
    with pytest.raises(UsageError, match="a duration like 2h or 90d"):
        read("90", as_start=True)
