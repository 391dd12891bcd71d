"""Finding the system's time zone from TZ and /etc/localtime."""

from datetime import UTC, datetime
from importlib.resources import files

import pytest

from coordinator.config.timezone import system_zone
from coordinator.core.errors import UsageError


def winter_and_summer(zone):
    return [datetime(2025, month, 1, tzinfo=zone).strftime("%z") for month in (1, 7)]


@pytest.fixture
def localtime(tmp_path):
    target = tmp_path / "zoneinfo/America/New_York"
    target.parent.mkdir(parents=True)
    target.write_bytes((files("tzdata") / "zoneinfo/America/New_York").read_bytes())
    (tmp_path / "localtime").symlink_to(target)
    return tmp_path / "localtime"


@pytest.mark.parametrize("value", ["Europe/Berlin", ":Europe/Berlin", "CET-1CEST,M3.5.0,M10.5.0/3"])
def test_the_variable_wins_and_keeps_daylight_saving(monkeypatch, localtime, value):
    monkeypatch.setenv("TZ", value)
    zone = system_zone(localtime)
    assert (str(zone), winter_and_summer(zone)) == (value.lstrip(":"), ["+0100", "+0200"])


def test_the_file_gives_rules_and_name(monkeypatch, localtime):
    monkeypatch.delenv("TZ", raising=False)
    zone = system_zone(localtime)
    assert (str(zone), winter_and_summer(zone)) == ("America/New_York", ["-0500", "-0400"])
    monkeypatch.setenv("TZ", f":{localtime}")
    assert str(system_zone()) == "America/New_York"


def test_no_file_or_an_empty_variable_means_utc(monkeypatch, localtime):
    monkeypatch.delenv("TZ", raising=False)
    assert system_zone(localtime.with_name("absent")) is UTC
    monkeypatch.setenv("TZ", "")
    assert system_zone(localtime) is UTC


@pytest.mark.parametrize("value", ["Mars", "Europe", "CET-1CEST,nonsense", "{}/absent", "{}/text"])
def test_an_unknown_zone_is_refused(monkeypatch, tmp_path, value):
    (tmp_path / "text").write_text("Europe/Berlin\n")
    monkeypatch.setenv("TZ", value.format(tmp_path))
    with pytest.raises(UsageError, match="set TZ to a name"):
        system_zone()
