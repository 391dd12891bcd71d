"""Parses schedules in k3s's cron dialect, which is that of robfig/cron v3, and computes their ticks.

A tick is a time at which a schedule fires. Start at `parse_schedule`.
"""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError, WarningText

_DESCRIPTORS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_MAX_CHARACTERS = 1000
_DAY = 86400
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

_TERM = re.compile(r"(?:[*?]|(?P<first>[0-9a-z]+)(?:-(?P<last>[0-9a-z]+))?)(?:/(?P<step>[0-9]+))?")


@dataclass(frozen=True)
class Schedule(ABC):
    """A parsed schedule. Its ticks are timezone-aware UTC times in whole seconds."""

    text: str
    zone: tzinfo | None
    warning: str | None
    """Set if the expression is valid but is probably not what was meant."""

    @property
    def zone_name(self) -> str:
        return "local time" if self.zone is None else str(self.zone)

    def next_after(self, t: datetime) -> datetime:
        """Return the first tick strictly after `t`."""
        return _EPOCH + timedelta(seconds=self._next_after(_unix(t)))

    def latest_until(self, t: datetime) -> datetime:
        """Return the last tick at or before `t`."""
        return _EPOCH + timedelta(seconds=self._latest_until(_unix(t)))

    @abstractmethod
    def _next_after(self, t: int) -> int: ...

    @abstractmethod
    def _latest_until(self, t: int) -> int: ...


def parse_schedule(text: str, zone: tzinfo | None = None) -> Schedule:
    """Parse five cron fields, a descriptor such as `@daily`, or `@every 6h`. Raise `UsageError` if invalid.

    A `TZ=` prefix wins over `zone`. With neither, the local time of the process applies.
    """
    text = text.strip()
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"a schedule has at most {_MAX_CHARACTERS} characters", "shorten it with ranges")
    try:
        return _parse(text, zone)
    except UsageError as error:
        raise UsageError(f"invalid schedule {text!r}: {error.cause}", error.remedy) from error


def _parse(text: str, zone: tzinfo | None) -> Schedule:
    body = text
    if prefix := re.match(r"(?:CRON_)?TZ=(\S*)\s*", text):
        body = text[prefix.end() :]
        if prefix[1] != "Local":
            zone = _named_zone(prefix[1] or "UTC")
    if every := re.match(r"@every(\s+|$)", body):
        seconds = parse_duration(body[every.end() :]) // timedelta(seconds=1)
        if seconds < 1:
            raise UsageError("@every needs 1s or more, as in '@every 6h'")
        return _Every(text, zone, None, seconds)
    if body.startswith("@") and body not in _DESCRIPTORS:
        raise UsageError("unknown descriptor", f"use {', '.join(_DESCRIPTORS)} or '@every 6h'")

    body = _DESCRIPTORS.get(body, body)
    fields = expand_fields(body)
    expression = " ".join(fields)
    try:
        every_hour = len(CronSim(expression, _EPOCH).hours) == 24
    except CronSimError:
        # The fields are valid one by one, so the only possible fault is a day that none of the months has.
        raise UsageError(
            "it never fires, as none of its months has that day-of-month", "choose an earlier day"
        ) from None
    warning = None
    if fields[0] == "*" and not every_hour:
        meant = text.removesuffix(body) + " ".join(["0", *body.split()[1:]])
        warning = WarningText(
            f"{text!r} fires every minute of the hours it names", f"for once in each, write {meant!r}"
        )
    return _Calendar(text, zone, warning, expression, every_hour)


def _named_zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, ImportError, TypeError):
        raise UsageError(f"unknown time zone {name!r}", "use a name such as Europe/Berlin or UTC") from None


@dataclass(frozen=True)
class _Every(Schedule):
    """An `@every <duration>` schedule, which fires at each multiple of `seconds` since the Unix epoch.

    So all nodes fire at the same times. k3s differs: it counts from the start of its own process.
    """

    seconds: int

    def _next_after(self, t: int) -> int:
        return self._latest_until(t) + self.seconds

    def _latest_until(self, t: int) -> int:
        return t - t % self.seconds


@dataclass(frozen=True)
class _Calendar(Schedule):
    """A schedule of five fields.

    cronsim finds the matching wall-clock times without knowing the zone. `_instants` converts them to real
    times, which is where daylight saving is handled.
    """

    expression: str
    every_hour: bool

    def _next_after(self, t: int) -> int:
        # If the clocks are about to go back, wall times that have passed will come again.
        start = _wall(t, min(self._offset(t), self._offset(t + _DAY)))
        walls = CronSim(self.expression, start)
        found: list[int] = []
        while True:
            instants = self._instants(next(walls))
            found += [instant for instant in instants if instant > t]
            if instants and instants[0] > t:
                return min(found)

    def _latest_until(self, t: int) -> int:
        start = _wall(t + 1, max(self._offset(t), self._offset(t - _DAY)))
        walls = CronSim(self.expression, start, reverse=True)
        found: list[int] = []
        while True:
            instants = self._instants(next(walls))
            found += [instant for instant in instants if instant <= t]
            if instants and instants[-1] <= t:
                return max(found)

    def _instants(self, wall: datetime) -> list[int]:
        """Convert a local time that matches the schedule to the Unix times at which the job fires.

        That is one time, except when daylight saving changes. A schedule that matches every hour fires twice
        for a repeated local time, and not at all for a skipped one. Any other schedule fires once: at the
        first occurrence of a repeated time, or at the moment when the clocks jump over a skipped one.
        """
        by_old_offset, by_new_offset = (
            int(wall.replace(tzinfo=self.zone, fold=fold).timestamp()) for fold in (0, 1)
        )
        if by_old_offset <= by_new_offset:
            return sorted({by_old_offset, by_new_offset}) if self.every_hour else [by_old_offset]
        if self.every_hour:
            return []
        around_jump = range(by_new_offset, by_old_offset + 1)
        return [around_jump[bisect_left(around_jump, self._offset(by_old_offset), key=self._offset)]]

    def _offset(self, t: int) -> timedelta:
        return (_EPOCH + timedelta(seconds=t)).astimezone(self.zone).utcoffset() or timedelta(0)


def _unix(t: datetime) -> int:
    return (t - _EPOCH) // timedelta(seconds=1)


def _wall(t: int, offset: timedelta) -> datetime:
    return (_EPOCH + timedelta(seconds=t) + offset).replace(tzinfo=None)


@dataclass(frozen=True)
class _Field:
    """One of the five fields of a cron expression, with its range and the names that it accepts."""

    name: str
    low: int
    high: int
    words: tuple[str, ...] = ()

    def expand(self, text: str) -> str:
        """Expand one cron field, such as `1-5/2`, to comma-separated numbers, such as `1,3,5`.

        Return `*` instead if k3s treats the field as unrestricted, which it does for a wildcard whose step is
        absent or 1. Raise `UsageError` if the field is invalid.
        """
        values: set[int] = set()
        unrestricted = False
        # k3s ignores stray commas.
        for term in [term for term in text.split(",") if term] or [text]:
            match = _TERM.fullmatch(term.lower())
            if not match:
                raise self._invalid(term)
            step = int(match["step"] or 1)
            if step == 0:
                raise UsageError(f"the {self.name} field has a step of 0 in {term!r}", "use 1 or more")
            first, last = self.low, self.high
            if match["first"]:
                first = self._value(match["first"], term)
                if match["last"] or not match["step"]:
                    last = self._value(match["last"] or match["first"], term)
            elif step == 1:
                unrestricted = True
            if first > last:
                raise UsageError(
                    f"the {self.name} field's range {term!r} runs backwards",
                    f"split it in two, as in {first}-{self.high},{self.low}-{last}",
                )
            values.update(range(first, last + 1, step))
        return "*" if unrestricted else ",".join(map(str, sorted(values)))

    def _value(self, word: str, term: str) -> int:
        if word in self.words:
            return self.low + self.words.index(word)
        if word.isdigit() and self.low <= int(word) <= self.high:
            return int(word)
        raise self._invalid(term)

    def _invalid(self, term: str) -> UsageError:
        words = f" or {self.words[0]}-{self.words[-1]}" if self.words else ""
        return UsageError(
            f"the {self.name} field cannot hold {term!r}",
            f"use {self.low}-{self.high}{words}, *, or lists (a,b), ranges (a-b) and steps (*/n) of them",
        )


_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")

_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day-of-month", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _Field("weekday", 0, 6, ("sun", "mon", "tue", "wed", "thu", "fri", "sat")),
)


def expand_fields(text: str) -> list[str]:
    """Split a cron expression into its five fields, each rewritten as `*` or comma-separated numbers.

    In that form the cronsim library and k3s agree on the meaning. Both fire when either day-of-month or
    day-of-week matches, unless one of the two is a wildcard. But cronsim counts `*/2` as a wildcard, and k3s
    does not.
    """
    parts = text.split()
    if len(parts) != len(_FIELDS):
        raise UsageError(
            f"it needs 5 fields ({', '.join(field.name for field in _FIELDS)}) and has {len(parts)}",
            "write one such as '0 */12 * * *', '@daily' or '@every 6h'",
        )
    return [field.expand(part) for field, part in zip(_FIELDS, parts, strict=True)]
