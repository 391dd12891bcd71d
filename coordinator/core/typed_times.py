"""Parses times as people type or paste them, such as `14:02`, `yesterday 14:02` or `2h ago`.

A text that could mean two instants is refused, with a way to write each. `docs/commands.md` lists the forms.
"""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo

from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError

# Gives the local zone. It is called only for a time that needs it, so a wrong TZ stops no other.
LocalZone = Callable[[], tzinfo]

_MAX_CHARACTERS = 100
_FORMS = "use a time like 14:02, 'yesterday 14:02', '2026-03-01 14:02', '2h ago' or 'now'"
_START_FORMS = "use a duration like 2h or 90d, a day like 2026-03-01, or a time like 'yesterday 14:02'"
_ZONE_FORMS = "write an offset like +01:00, or a zone's name like Europe/Berlin"

# The calendar module's names follow the locale, and these must not.
_MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_DAYS_BACK = {"today": 0, "yesterday": 1}

# The abbreviations that have one common meaning, by a zone that uses them. CST and IST each have three.
_ABBREVIATIONS = {
    "America/Los_Angeles": ("PST", "PDT"),
    "America/Denver": ("MST", "MDT"),
    "America/New_York": ("EST", "EDT"),
    "Europe/London": ("BST",),
    "Europe/Lisbon": ("WET", "WEST"),
    "Europe/Berlin": ("CET", "CEST"),
    "Europe/Athens": ("EET", "EEST"),
    "Europe/Moscow": ("MSK",),
    "Asia/Seoul": ("KST",),
    "Asia/Tokyo": ("JST",),
    "Australia/Sydney": ("AEST", "AEDT"),
    "Pacific/Auckland": ("NZST", "NZDT"),
}
_ZONE_OF = {abbreviation: zone for zone, known in _ABBREVIATIONS.items() for abbreviation in known}

_FLAGS = re.ASCII | re.IGNORECASE
_DASHES = re.compile("[\N{HYPHEN}-\N{EM DASH}\N{MINUS SIGN}]")
_AROUND = " '\"`()[]\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"  # Quotes of all kinds, and brackets.
# What `times.describe_time` adds to a time.
_REPEATED_IN_UTC = re.compile(r"(?<=[0-9Z]) \((?:[-0-9]+T[0-9:.]+Z|local time is UTC)\)")
# A duration takes each of these units by its first letter.
_SPELLED_UNIT = re.compile(r"(second|sec|minute|min|hour|hr|day|week)s?\b")
_UNIX = re.compile(r"@([0-9]{1,11})(?:\.([0-9]+))?")
_CLOCK = re.compile(
    r"(?:^|(?<= )|(?<=\d)T)(?P<hour>\d\d?)(?=:| ?[ap]\.?m)"
    r"(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?"
    r"(?: ?(?P<half>[ap])\.?m\b\.?)?(?![\d:])",
    _FLAGS,
)
_OFFSET = re.compile(r"(?:UTC|GMT)?([-+])([01]?\d|2[0-3])(?::?([0-5]\d))?", _FLAGS)
_DATES = [
    re.compile(pattern, _FLAGS)
    for pattern in (
        r"(?P<year>\d{4})([-/])(?P<month>\d\d?)\2(?P<day>\d\d?)",
        r"(?P<month>[a-z]+) (?P<day>\d\d?)(?:st|nd|rd|th)?(?: (?P<year>\d{4}))?",
        r"(?P<day>\d\d?)(?:st|nd|rd|th)? (?P<month>[a-z]+)(?: (?P<year>\d{4}))?",
    )
]


def parse_typed_time(
    text: str, now: datetime, local: LocalZone | None = None, *, as_start: bool = False
) -> datetime | None:
    """Return the instant that `text` names, in UTC, or None for `now`. Raise `UsageError` if it names none.

    Without `local`, a time must name its zone. With `as_start`, the text begins a period, so a day alone
    means its first instant, and a duration alone means that long ago.
    """
    text = cleaned(text)
    if text.lower() == "now":
        return None
    forms = _START_FORMS if as_start else _FORMS
    try:
        if instant := _instant(text, now, local, as_start):
            return instant.astimezone(UTC)
    except UsageError:
        raise
    except (ValueError, OverflowError) as error:
        raise UsageError(f"{text!r} is not a time: {error}", forms) from None
    raise UsageError(f"{text[:60]!r} is not a time", _remedy(text, forms))


def _remedy(text: str, forms: str) -> str:
    """Say what to write instead of a text that has the form of no time."""
    if unix := re.fullmatch(r"@?([0-9]{10})([0-9]{3}|\.[0-9]{1,9})?", text):  # Grafana counts milliseconds.
        fraction = (unix[2] or "").lstrip(".")
        return f"for Unix time, write @{unix[1]}" + (f".{fraction}" if fraction else "")
    if len(text) <= _MAX_CHARACTERS and text.startswith("-") and _span(text[1:].lower()) is not None:
        return f"write '{text[1:]} ago'"
    if re.search(r" [a-z]+/[a-z]", text, _FLAGS):
        return f"{_ZONE_FORMS}, with its capitals"
    return forms


def has_form_of_time(text: str) -> bool:
    """Whether `text` is written like a time, even one that `parse_typed_time` refuses, such as `25:00`."""
    text = cleaned(text)
    return len(text) <= _MAX_CHARACTERS and bool(
        text.lower() == "now"
        or _span(text.lower().removesuffix("ago")) is not None
        or _UNIX.fullmatch(text)
        or _Written.of(text)
        or _other_iso_8601(text)
    )


def cleaned(text: str) -> str:
    """Remove what copying from a chat or a sentence adds: quotes, punctuation, special spaces and dashes."""
    visible = (c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    spaced = " ".join(_DASHES.sub("-", "".join(visible)).split())
    return _REPEATED_IN_UTC.sub("", spaced).lstrip(_AROUND).rstrip(_AROUND + ".,;")


def _instant(text: str, now: datetime, local: LocalZone | None, as_start: bool) -> datetime | None:
    if len(text) > _MAX_CHARACTERS:
        return None
    if (span := _span(text.lower().removesuffix("ago"))) is not None:
        if not (as_start or text.lower().endswith("ago")):
            raise UsageError(f"{text!r} is not a time, but a duration", f"write '{text} ago'")
        return now.astimezone(UTC) - span
    if unix := _UNIX.fullmatch(text):
        return datetime.fromtimestamp(int(unix[1]), UTC).replace(microsecond=_microseconds(unix[2]))
    if written := _Written.of(text):
        return written.instant(now, local, as_start)
    return _other_iso_8601(text)


def _span(text: str) -> timedelta | None:
    """Parse a duration that may be spelled out, like `an hour and 5 minutes`."""
    if re.search(r"[0-9][ ,]+(?![0-9]{3}(?![0-9]))[0-9]", text):  # 1,5h is not 15h, though 1,000s is 1000s.
        return None
    short = _SPELLED_UNIT.sub(lambda unit: unit[1][0], re.sub(r"^an? ", "1 ", text))
    with suppress(UsageError):
        return parse_duration(re.sub(r"\band\b|[\s,]", "", short))
    return None


def _other_iso_8601(text: str) -> datetime | None:
    """Parse the rarer forms, like 20260301T1402Z, if they name their zone."""
    if re.search(r"[Tt ][0-9]{2}(:?[0-9]{2})?[.,]", text):  # Python would read 14.02 as 14:00:00.02.
        return None
    with suppress(ValueError):
        if (instant := datetime.fromisoformat(re.sub(r" ?(UTC|Z)$", "Z", text.upper()))).tzinfo:
            return instant
    return None


def _microseconds(fraction: str | None) -> int:
    return int((fraction or "")[:6].ljust(6, "0"))


@dataclass(frozen=True)
class _Day:
    """A day as it was written. With no field set, none was written."""

    days_back: int | None = None
    weekday: int | None = None
    month: int | None = None
    day: int = 0
    year: int | None = None

    @classmethod
    def of(cls, words: list[str]) -> "_Day | None":
        """Return None if the words, which are in lower case, name no day."""
        weekday = _position(words[0], _WEEKDAYS) if words else None
        text = " ".join(words if weekday is None else words[1:])
        if not text or text in _DAYS_BACK:
            return cls(_DAYS_BACK.get(text), weekday)
        for match in filter(None, (pattern.fullmatch(text) for pattern in _DATES)):
            name, year = match["month"], int(match["year"]) if match["year"] else None
            if name.isdigit():
                return cls(None, weekday, int(name), int(match["day"]), year)
            if (month := _position(name, _MONTHS)) is not None:
                return cls(None, weekday, month + 1, int(match["day"]), year)
        return None

    def latest_until(self, today: date) -> date:
        """Return the date. A weekday, or a date with no year, is the last such day up to `today`."""
        if self.month is not None:
            last_year = today.year - ((self.month, self.day) > (today.month, today.day))
            found = date(last_year if self.year is None else self.year, self.month, self.day)
        elif self.days_back is None and self.weekday is not None:
            found = today - timedelta(days=(today.weekday() - self.weekday) % 7)
        else:
            found = today - timedelta(days=self.days_back or 0)
        if self.weekday not in (None, found.weekday()):
            raise ValueError(f"{found} is a {_WEEKDAYS[found.weekday()].title()}")
        return found


def _position(word: str, names: tuple[str, ...]) -> int | None:
    """Return the index of the name that `word` spells, in full or by its first three letters or more."""
    return next((i for i, name in enumerate(names) if len(word) >= 3 and name.startswith(word)), None)


@dataclass(frozen=True)
class _Written:
    """A text taken apart into a day, a time of day and a zone, each of which may be missing."""

    text: str
    day: _Day
    clock: re.Match[str] | None
    zone: tzinfo | None = None
    abbreviation: str = ""

    @classmethod
    def of(cls, text: str) -> "_Written | None":
        """Return None if the text has another form."""
        clock = _CLOCK.search(text)
        before, after = (text[: clock.start()], text[clock.end() :]) if clock else (text, "")
        day_words, zones, abbreviations = re.findall(r"[^ ,]+", before.lower()), [], []
        if day_words[-1:] == ["at"]:
            day_words.pop()
        for word in re.findall(r"[^ ,()]+", after):
            if zone := _zone(word):
                zones.append(zone)
            elif word.upper() in _ZONE_OF or (re.fullmatch("[A-Z]{2,5}", word) and word != "TODAY"):
                abbreviations.append(word.upper())
            else:  # As the year in the output of `date`.
                day_words.append(word.lower())
        day = _Day.of(day_words)
        if day is None or not (clock or day_words) or len(set(zones)) > 1 or len(abbreviations) > 1:
            return None
        # Go prints both, as in "+0100 CET". The offset says it all.
        return cls(text, day, clock, zones[0]) if zones else cls(text, day, clock, None, *abbreviations)

    def instant(self, now: datetime, local: LocalZone | None, as_start: bool) -> datetime:
        if not (self.clock or as_start):
            raise UsageError(
                f"{self.text!r} is not a time, but a whole day",
                f"add a time of day, as in '{self.text} 14:02' or '{self.text} 00:00'",
            )
        zone = self.zone or self._unnamed_zone(now, local)
        wall = datetime.combine(self.day.latest_until(now.astimezone(zone).date()), self._time_of_day())
        # The first is the earlier of a time that came twice, and the end of a gap that swallowed midnight.
        readings = [wall.replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
        instant = self._choose(wall, readings) if self.clock else readings[0]
        if self.day == _Day() and instant.astimezone(UTC) > now:
            otherwise = "" if self.zone or self.abbreviation else ", or else name the time's zone"
            raise UsageError(
                f"{self.text!r} is still to come today, since it is now "
                f"{now.astimezone(zone):%H:%M:%S} in {zone}",
                f"write 'yesterday {self.text}' if you mean that{otherwise}",
            )
        return instant

    def _time_of_day(self) -> time:
        if not (clock := self.clock):
            return time()
        hour = int(clock["hour"])
        if clock["half"]:
            if not 1 <= hour <= 12:
                raise ValueError("with am or pm, the hour must be in 1..12")
            hour = hour % 12 + (12 if clock["half"].lower() == "p" else 0)
        minute, second = int(clock["minute"] or 0), int(clock["second"] or 0)
        return time(hour, minute, second, _microseconds(clock["fraction"]))

    def _unnamed_zone(self, now: datetime, local: LocalZone | None) -> tzinfo:
        """Return the local zone, unless the text has an abbreviation that this zone does not use."""
        if not self.abbreviation:
            if local:
                return local()
            raise UsageError(f"{self.text!r} names no time zone, and a guess could be hours off", _ZONE_FORMS)
        with suppress(UsageError):
            seasons = (now - timedelta(days=days) for days in range(0, 365, 30))
            if local and any(one.astimezone(local()).tzname() == self.abbreviation for one in seasons):
                return local()
        if self.abbreviation in _ZONE_OF:
            return ZoneInfo(_ZONE_OF[self.abbreviation])
        raise UsageError(f"the time zone {self.abbreviation} is unknown or has several meanings", _ZONE_FORMS)

    def _choose(self, wall: datetime, readings: list[datetime]) -> datetime:
        """Return the one instant at which the zone's clocks showed `wall`.

        `readings` are `wall` by the offset before a change of the clocks, and by the one after it.
        """
        first, second = readings
        zone, choices = first.tzinfo, " or ".join(one.isoformat() for one in readings)
        named = [one for one in readings if one.tzname() == self.abbreviation]
        if self.abbreviation and not named:
            # People write CET and EST all year round, and mean now the offset and now the place.
            raise UsageError(
                f"{self.text!r} names {self.abbreviation}, but {zone} had {first.tzname()} then",
                f"write {first.isoformat()} for that, or else give the offset that you mean",
            )
        if first.utcoffset() == second.utcoffset():
            return first
        if len(named) == 1:
            return named[0]
        if first.timestamp() < second.timestamp():
            cause = f"{wall} came twice in {zone}, because the clocks went back"
        else:
            cause = f"{wall} never came in {zone}, because the clocks went forward"
        raise UsageError(cause, f"write {choices}")


def _zone(word: str) -> tzinfo | None:
    """Return the zone for an offset or a name like Europe/Berlin, and None for any other word."""
    if word.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if offset := _OFFSET.fullmatch(word):
        size = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-size if offset[1] == "-" else size)
    if re.fullmatch(r"[A-Z][a-z]+(/[-+\w]+)+", word, re.ASCII):
        with suppress(KeyError, ValueError, OSError, ImportError, TypeError):
            return ZoneInfo(word)
    return None
