"""Formats and parses times, and the points in a cluster's history that users name."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError

CLOCK_TOLERANCE = timedelta(minutes=5)  # A copy dated further in the future comes from a wrong clock.

# A duration takes each of these units by its first letter.
_SPELLED_UNIT = re.compile(r"(second|sec|minute|min|hour|hr|day|week)s?\b")

_RFC_3339 = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ][0-9:.]+\s*([Zz]|UTC|[-+][0-9:]+)?)?")

_TIME_REMEDY = "use a time like 2026-01-31T14:05:00Z, '10 minutes ago' or 'now'"


def now() -> datetime:
    return datetime.now(UTC)


def format_time(time: datetime) -> str:
    """Format a time as Kubernetes does, in UTC and whole seconds: 2026-01-31T14:05:00Z."""
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def format_time_ms(time: datetime) -> str:
    """Format a time in UTC with milliseconds: 2026-01-31T14:05:00.250Z."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def parse_time(text: object) -> datetime | None:
    """Parse an ISO 8601 time, as UTC if it names no zone. Return None if it is not one."""
    try:
        time = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def from_milliseconds(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds)


def to_milliseconds(time: datetime) -> int:
    return (time - datetime.fromtimestamp(0, UTC)) // timedelta(milliseconds=1)


@dataclass(frozen=True)
class Moment:
    """The target of a point-in-time recovery: an etcd revision or a time.

    With neither, it is the newest point that the journal has.
    """

    revision: int | None = None
    time: datetime | None = None

    @classmethod
    def of(cls, revision: int | None, time: str | None, now: datetime) -> "Moment | None":
        """Build a moment from the flags --at-revision and --at-time. Return None if neither was given."""
        if revision is not None and time is not None:
            raise UsageError("--at-revision and --at-time each name a point", "give one")
        if time is not None:
            return cls(time=_parse_user_time(time.strip(), now))
        return None if revision is None else cls(revision)

    @classmethod
    def in_text(cls, text: str, now: datetime) -> "Moment | None":
        """Parse an argument that is a time or `rev:N`.

        Return None for anything else, such as a snapshot's name.
        """
        if match := re.fullmatch(r"rev:([0-9]{1,19})", text):
            return cls(int(match[1]))
        is_time = text.lower() == "now" or text.lower().endswith(" ago") or _RFC_3339.fullmatch(text)
        return cls.of(None, text, now) if is_time else None


def _parse_user_time(text: str, now: datetime) -> datetime | None:
    """Parse an RFC 3339 time or one like "10 minutes ago". Return None for "now"."""
    lowered = text.lower()
    if lowered == "now":
        return None
    try:
        if lowered.endswith(" ago"):
            span = re.sub(r"^an? ", "1 ", lowered.removesuffix(" ago"))
            span = _SPELLED_UNIT.sub(lambda unit: unit[1][0], span)
            return now - parse_duration(re.sub(r"\band\b|[\s,]", "", span))
        time = datetime.fromisoformat(re.sub(r"\s*(UTC|Z)$", "Z", text.upper()))
        if time.tzinfo:
            return time.astimezone(UTC)
    except (ValueError, OverflowError):
        raise UsageError(f"{text[:60]!r} is not a time", _TIME_REMEDY) from None
    raise UsageError(
        f"{text!r} names no time zone, and a guess could be hours off", "add Z or an offset like +01:00"
    )
