"""Renders the status page: one HTML document, with its style, script and plot inside and nothing to fetch."""

import asyncio
import base64
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib.resources import files

import jinja2
from aiohttp import web

from coordinator.api.page_query import PageQuery
from coordinator.config.repositories import is_shared, title
from coordinator.datastores.kinds import TRAITS
from coordinator.status.models import SizePoint, Status
from coordinator.status.service import StatusService

_STYLE, _SCRIPT = (
    (files("coordinator.api") / "static" / name).read_text("utf-8") for name in ("status.css", "status.js")
)
_UNITS = ((86400 * 2, 86400, "days"), (3600 * 2, 3600, "hours"), (60, 60, "min"))
# The size of the plot, and the edges of its drawing area, in SVG units.
WIDTH, HEIGHT = 1000, 200

LEFT, RIGHT, TOP, BOTTOM = 76, 985, 12, 172

_STEPS = 4  # Between the labels on each axis.


def _allow(source: str) -> str:
    """Return the Content-Security-Policy source that allows exactly this inline script or style."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Content-Security-Policy": "default-src 'none'; "
    f"style-src {_allow(_STYLE)}; script-src {_allow(_SCRIPT)}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def respond(service: StatusService, query: PageQuery) -> web.Response:
    """Answer a request for the page."""
    return web.Response(body=await asyncio.to_thread(render, await service.current()), headers=HEADERS)


def render(status: Status) -> bytes:
    """Return the page for the status, as UTF-8. Send it with `HEADERS`."""
    nodes = sorted({*status.nodes, *(copy.node for round_ in status.rounds for copy in round_.copies)})
    text = _TEMPLATES.get_template("status.html").render(
        status=status,
        datastore=TRAITS[status.datastore].title,
        nodes=nodes,
        plot=lay_out(status.sizes),
        style=_STYLE,
        script=_SCRIPT,
    )
    return text.encode(errors="replace")


def _relative(time: datetime, now: datetime) -> str:
    seconds = abs((time - now).total_seconds())
    for least, length, unit in _UNITS:
        if seconds >= least:
            amount = f"{seconds // length:.0f} {unit}"
            return f"in {amount}" if time > now else f"{amount} ago"
    return "within a minute" if time > now else "just now"


def _size(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 2):g} GiB"


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("coordinator.api"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    "relative": _relative,
    "size": _size,
    "utc": lambda time: time.astimezone(UTC).strftime("%Y-%m-%d %H:%M"),
    "store": title,
    "sharing": lambda store: "shared" if is_shared(store) else "private",
}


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


def lay_out(points: Sequence[SizePoint]) -> Plot | None:
    """Place the points, oldest first, on the plot. Return None if there are none.

    The size axis starts at zero, so that growth is not overstated.
    """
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
        dict(sorted(series.items(), key=lambda item: (is_shared(item[0]), item[0]))),
        [(y(step * index), step * index) for index in range(_STEPS + 1)],
        [(x(share), (start + span * share).strftime(pattern)) for share in shares],
    )


def _round_up(size: float) -> float:
    """Round a size up to a number that reads well in its binary unit."""
    unit = 1024.0 ** math.floor(math.log(size, 1024))
    decade = unit * 10.0 ** math.floor(math.log10(max(1, size / unit)))
    return next(factor * decade for factor in (1, 1.5, 2, 3, 4, 5, 6, 8, 10, 20) if factor * decade >= size)
