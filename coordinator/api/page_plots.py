"""Lays out the status page's two drawings: the sizes of the snapshots, and the timeline. No I/O.

The templates draw them in percent of the width, so that the labels keep their size on any screen.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from coordinator.config.repositories import is_shared
from coordinator.journal.windows import WindowReport
from coordinator.status.models import SizePoint, Status, StoreStatus

# The size of the plot, and the edges of its drawing area, in SVG units.
WIDTH, HEIGHT = 1000, 200

LEFT, RIGHT, TOP, BOTTOM = 76, 985, 12, 172

_MOST_STEPS = 5  # On the axis of sizes.
_MOST_TICKS = 4  # On an axis of time. More labels do not fit on a phone.
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_TIME_STEPS = (
    *(1, 2, 5, 10, 15, 30),
    *(count * _MINUTE for count in (1, 2, 5, 10, 15, 30)),
    *(count * _HOUR for count in (1, 2, 3, 6, 12)),
    *(count * _DAY for count in (1, 2, 7, 14)),
)


@dataclass(frozen=True)
class TimeAxis:
    """A span of time, drawn from left to right."""

    start: datetime
    end: datetime

    def share(self, time: datetime) -> float:
        """Return how far along the axis a time is, from 0 to 1."""
        return (time - self.start) / (self.end - self.start) if self.end > self.start else 0.5

    def ticks(self) -> list[tuple[float, str]]:
        """Return the share and the label of a few round times in UTC, such as whole hours or days."""
        first, last = math.ceil(self.start.timestamp()), math.floor(self.end.timestamp())
        step = next((step for step in _TIME_STEPS if (last - first) / step < _MOST_TICKS), None)
        if step is None:
            return [(self.share(time), f"{time:%b %Y}") for time in self._first_days_of_months()]
        times = (datetime.fromtimestamp(unix, UTC) for unix in range(first + -first % step, last + 1, step))
        clock = "%H:%M:%S" if step < _MINUTE else "%H:%M"
        return [(self.share(t), t.strftime(clock if t.timestamp() % _DAY else "%b %d")) for t in times]

    def _first_days_of_months(self) -> list[datetime]:
        start, end = self.start.astimezone(UTC), self.end.astimezone(UTC)
        months = range(start.year * 12 + start.month, end.year * 12 + end.month)  # From January of year 0.
        steps = itertools.chain((1, 2, 3, 6), itertools.count(12, 12))
        step = next(step for step in steps if len(months) / step <= _MOST_TICKS)
        return [datetime(month // 12, month % 12 + 1, 1, tzinfo=UTC) for month in months if not month % step]


@dataclass(frozen=True)
class Plot:
    """The coordinates of the marks in the plot of snapshot sizes over time. The template draws them."""

    series: dict[str, list[tuple[float, float, SizePoint]]]  # For each store: a mark's x, y and data.
    sizes: list[tuple[float, float]]  # A grid line's y, and its size.
    times: list[tuple[float, str]]  # A label's x, and its text.
    width: int = WIDTH
    height: int = HEIGHT
    left: int = LEFT
    right: int = RIGHT

    def share(self, x: float) -> float:
        """Return how far across the drawing area `x` is, from 0 to 1."""
        return (x - self.left) / (self.right - self.left)

    def label(self, size: float) -> str:
        """Format a grid line's size, in the one unit that the whole axis has."""
        unit, name = _unit_of(max(point.size for marks in self.series.values() for *_, point in marks))
        return f"{size / unit:g} {name}" if size else "0"


def lay_out(points: Sequence[SizePoint]) -> Plot | None:
    """Place the points, oldest first, on the plot. Return None if there are none.

    The size axis starts at zero, so that growth is not overstated.
    """
    if not points:
        return None
    axis = TimeAxis(points[0].time, points[-1].time)
    largest = max(_MOST_STEPS, *(point.size for point in points))
    step = _size_step(largest)
    steps = math.ceil(largest / step)

    def x(share: float) -> float:
        return round(LEFT + share * (RIGHT - LEFT), 1)

    def y(size: float) -> float:
        return round(BOTTOM - size / (step * steps) * (BOTTOM - TOP), 1)

    series: dict[str, list[tuple[float, float, SizePoint]]] = {}
    for point in points:
        series.setdefault(point.store, []).append((x(axis.share(point.time)), y(point.size), point))
    return Plot(
        dict(sorted(series.items(), key=lambda item: (is_shared(item[0]), item[0]))),
        [(y(step * index), step * index) for index in range(steps + 1)],
        [(x(share), label) for share, label in axis.ticks()],
    )


def _unit_of(size: float) -> tuple[int, str]:
    units = ((1 << 30, "GiB"), (1 << 20, "MiB"), (1 << 10, "KiB"))
    return next((unit for unit in units if size >= unit[0]), (1, "B"))


def _size_step(largest: int) -> float:
    """Return the distance between grid lines: 1, 2 or 5 times a power of ten, in the unit of `largest`."""
    unit, _ = _unit_of(largest)
    least = largest / unit / _MOST_STEPS
    decade = 10.0 ** math.floor(math.log10(least))
    return unit * next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= least)


@dataclass(frozen=True)
class Lane:
    """What one store can restore."""

    store: StoreStatus
    windows: Sequence[WindowReport]

    @property
    def journal_is_damaged(self) -> bool:
        """Whether the last drill of the store's journal found damage. Its windows are then not drawn."""
        drill = self.store.journal and self.store.journal.drill
        return bool(drill and drill.result == "damaged")


@dataclass(frozen=True)
class RestoreTimeline:
    """A lane for each store, on one axis from the oldest restorable time until now."""

    axis: TimeAxis
    lanes: Sequence[Lane]

    @classmethod
    def of(cls, status: Status) -> "RestoreTimeline | None":
        """Lay out the status's snapshots and journal windows. Return None if it has none to restore."""
        lanes = [Lane(store, store.journal.windows if store.journal else []) for store in status.stores]
        times = [time for store in status.stores for time in store.restore_points]
        times += [time for lane in lanes for window in lane.windows for time in (window.start, window.end)]
        if not times:
            return None
        start = min(*times, status.time - timedelta(minutes=1))
        return cls(TimeAxis(start, max(*times, status.time)), lanes)
