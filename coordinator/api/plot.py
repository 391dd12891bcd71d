"""Where the marks of the size plot go. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, timedelta

from coordinator.status.models import SizePoint

WIDTH, HEIGHT = 1000, 200
LEFT, RIGHT, TOP, BOTTOM = 76, 985, 12, 172
_STEPS = 4


@dataclass(frozen=True)
class Plot:
    series: dict[str, list[tuple[float, float, SizePoint]]]
    sizes: list[tuple[float, float]]  # A grid line's y, and its size.
    times: list[tuple[float, str]]  # A label's x, and its text.
    width: int = WIDTH
    height: int = HEIGHT
    left: int = LEFT
    right: int = RIGHT


def lay_out(points: Sequence[SizePoint]) -> Plot | None:
    """`points` has the oldest first. The size axis starts at zero, so that growth is not overstated."""
    if not points:
        return None
    start, span = points[0].time.astimezone(UTC), points[-1].time - points[0].time
    step = _round_up(max(_STEPS, *(point.size for point in points)) / _STEPS)

    def x(share: float) -> float:
        return round(LEFT + share * (RIGHT - LEFT), 1)

    def y(size: float) -> float:
        return round(BOTTOM - size / (step * _STEPS) * (BOTTOM - TOP), 1)

    series: dict[str, list[tuple[float, float, SizePoint]]] = {}
    for point in points:
        share = (point.time - start) / span if span else 0.5
        series.setdefault(point.store, []).append((x(share), y(point.size), point))
    pattern = "%b %d" if span >= timedelta(days=_STEPS) else "%b %d %H:%M"
    shares = [index / _STEPS for index in range(_STEPS + 1)] if span >= timedelta(minutes=_STEPS) else [0.5]
    return Plot(
        dict(sorted(series.items())),
        [(y(step * index), step * index) for index in range(_STEPS + 1)],
        [(x(share), (start + span * share).strftime(pattern)) for share in shares],
    )


def _round_up(size: float) -> float:
    """To a number that reads well in its binary unit."""
    unit = 1024.0 ** math.floor(math.log(size, 1024))
    decade = unit * 10.0 ** math.floor(math.log10(max(1, size / unit)))
    return next(factor * decade for factor in (1, 1.5, 2, 3, 4, 5, 6, 8, 10, 20) if factor * decade >= size)
