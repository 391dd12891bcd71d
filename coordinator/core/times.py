"""Times as Kubernetes writes them."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError

CLOCK_TOLERANCE = timedelta(minutes=5)  # A copy that is dated further ahead is from a wrong clock.


def now() -> datetime:
    return datetime.now(UTC)


def format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def parse_time(text: object) -> datetime | None:
    try:
        time = datetime.fromisoformat(str(text))
    except ValueError:
        return None
    return time if time.tzinfo else time.replace(tzinfo=UTC)


_UNITS = {
    "second": "s",
    "sec": "s",
    "minute": "m",
    "min": "m",
    "hour": "h",
    "hr": "h",
    "day": "d",
    "week": "w",
}

_RFC_3339 = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}([Tt ][0-9:.]+\s*([Zz]|UTC|[-+][0-9:]+)?)?")

_FORMS = "use a time like 2026-01-31T14:05:00Z, '10 minutes ago' or 'now'"


@dataclass(frozen=True)
class Moment:
    """With neither a revision nor a time, the last one that the journal has."""

    revision: int | None = None
    time: datetime | None = None

    @classmethod
    def of(cls, revision: int | None, time: str | None, now: datetime) -> "Moment | None":
        if revision is not None and time is not None:
            raise UsageError("--at-revision and --at-time each name a point", "give one")
        if time is not None:
            return cls(time=_parse_user_time(time.strip(), now))
        return None if revision is None else cls(revision)

    @classmethod
    def in_text(cls, text: str, now: datetime) -> "Moment | None":
        """For where a snapshot could stand too: a time, or `rev:N`. None if it is neither."""
        if match := re.fullmatch(r"rev:([0-9]{1,19})", text):
            return cls(int(match[1]))
        is_time = text.lower() == "now" or text.lower().endswith(" ago") or _RFC_3339.fullmatch(text)
        return cls.of(None, text, now) if is_time else None


def from_milliseconds(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=milliseconds)


def to_milliseconds(time: datetime) -> int:
    return (time - datetime.fromtimestamp(0, UTC)) // timedelta(milliseconds=1)


def format_time_ms(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _parse_user_time(text: str, now: datetime) -> datetime | None:
    lowered = text.lower()
    if lowered == "now":
        return None
    try:
        if lowered.endswith(" ago"):
            span = re.sub(r"^an? ", "1 ", lowered.removesuffix(" ago"))
            span = re.sub(rf"({'|'.join(_UNITS)})s?\b", lambda unit: _UNITS[unit[1]], span)
            return now - parse_duration(re.sub(r"\band\b|[\s,]", "", span))
        time = datetime.fromisoformat(re.sub(r"\s*(UTC|Z)$", "Z", text.upper()))
        if time.tzinfo:
            return time.astimezone(UTC)
    except (ValueError, OverflowError):
        raise UsageError(f"{text[:60]!r} is not a time", f"{_FORMS}") from None
    raise UsageError(
        f"{text!r} names no time zone, and a guess could be hours off", "add Z or an offset like +01:00"
    )
