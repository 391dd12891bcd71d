"""Schedules in k3s's cron dialect, which is that of robfig/cron v3."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

from coordinator.core.cron_fields import expand_fields
from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError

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


@dataclass(frozen=True)
class Schedule(ABC):
    """Ticks are aware UTC times in whole seconds."""

    text: str
    zone: tzinfo | None
    warning: str | None
    """Set if the expression is valid but is probably not what was meant."""

    @property
    def zone_name(self) -> str:
        return "local time" if self.zone is None else str(self.zone)

    def next_after(self, t: datetime) -> datetime:
        """The first tick strictly after `t`."""
        return _EPOCH + timedelta(seconds=self._next_after(_unix(t)))

    def latest_until(self, t: datetime) -> datetime:
        """The last tick at or before `t`."""
        return _EPOCH + timedelta(seconds=self._latest_until(_unix(t)))

    @abstractmethod
    def _next_after(self, t: int) -> int: ...

    @abstractmethod
    def _latest_until(self, t: int) -> int: ...


@dataclass(frozen=True)
class _Every(Schedule):
    """Counts from the Unix epoch, not from the start as k3s does, so that all nodes agree."""

    seconds: int

    def _next_after(self, t: int) -> int:
        return self._latest_until(t) + self.seconds

    def _latest_until(self, t: int) -> int:
        return t - t % self.seconds


@dataclass(frozen=True)
class _Calendar(Schedule):
    """cronsim finds the matching wall times, knowing no zone; `_instants` places them in real time."""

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
        """When a wall time fires.

        A job for every hour follows real time. Any other fires once: at the jump if the clocks
        skip its time, and on the first pass if they repeat it.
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


def parse_schedule(text: str, zone: tzinfo | None = None) -> Schedule:
    """A `TZ=` prefix wins over `zone`. With neither, the local time of the process applies."""
    text = text.strip()
    if len(text) > _MAX_CHARACTERS:
        raise UsageError(f"a schedule has at most {_MAX_CHARACTERS} characters", "shorten it with ranges")
    try:
        return _parse(text, zone)
    except UsageError as error:
        raise UsageError(f"invalid schedule {text!r}: {error}") from None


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
        # The fields are valid one by one, so only this is left.
        raise UsageError(
            "it never fires, as none of its months has that day-of-month", "choose an earlier day"
        ) from None
    warning = None
    if fields[0] == "*" and not every_hour:
        meant = text.removesuffix(body) + " ".join(["0", *body.split()[1:]])
        warning = f"{text!r} fires every minute of the hours it names; for once in each, write {meant!r}"
    return _Calendar(text, zone, warning, expression, every_hour)


def _named_zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError, ImportError, TypeError):
        raise UsageError(f"unknown time zone {name!r}", "use a name such as Europe/Berlin or UTC") from None


def _unix(t: datetime) -> int:
    return (t - _EPOCH) // timedelta(seconds=1)


def _wall(t: int, offset: timedelta) -> datetime:
    return (_EPOCH + timedelta(seconds=t) + offset).replace(tzinfo=None)
