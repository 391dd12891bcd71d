"""Renders the report as one HTML document, with its style and timeline inside, and nothing to fetch."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from importlib.resources import files

import jinja2

from coordinator.core.times import format_time
from coordinator.status.report import wording
from coordinator.status.report.models import ClusterReport, Event, Period, Report, ReportedRound

_SLOTS = 240  # Events that fall into one slot of a lane share a mark, so the timeline's size is bounded.
_LABELS = 3  # More do not fit on a phone.


@dataclass(frozen=True)
class Mark:
    """A bar on the timeline. `left` and `width` are percentages of the period."""

    left: float
    width: float
    style: str
    title: str


def render(report: Report, *, everything: bool = False) -> bytes:
    """Return the page as UTF-8. With `everything`, its tables leave no row out."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    text = template.render(
        report=report, everything=everything, wording=wording, lanes=_lanes, axis=_axis, time=format_time
    )
    return text.encode(errors="replace")


def _lanes(cluster: ClusterReport, period: Period) -> dict[str, list[Mark]]:
    backups = []
    if cluster.unknown_until:
        backups.append(_bar(period, period.since, cluster.unknown_until, "unknown", "Unknown"))
    for gap in cluster.gaps:
        title = f"No good backup for {wording.length(gap)}, from {format_time(gap.start)}"
        backups.append(_bar(period, gap.start, gap.end, "gap", title))
    return {
        "Gaps": backups,
        "Rounds": _marks(period, cluster.rounds),
        "Drills": _marks(period, cluster.drills),
        "Restores": _marks(period, cluster.restores),
        "Deletions": _marks(period, cluster.deletions),
    }


def _share(period: Period, time: datetime) -> float:
    return min(max((time - period.since) / (period.until - period.since), 0), 1)


def _bar(period: Period, start: datetime, end: datetime, style: str, title: str) -> Mark:
    left, right = _share(period, start) * 100, _share(period, end) * 100
    width = max(right - left, 100 / _SLOTS)
    return Mark(round(min(left, 100 - width), 2), round(width, 2), style, title)


def _marks(period: Period, events: Iterable[Event]) -> list[Mark]:
    slots: dict[int, list[Event]] = {}
    for event in events:
        slots.setdefault(min(int(_share(period, event.time) * _SLOTS), _SLOTS - 1), []).append(event)
    marks = []
    for slot, found in slots.items():
        bad = sum(map(wording.is_bad, found))
        style = (
            "bad" if bad else "good" if isinstance(found[0], ReportedRound) or found[0].result else "plain"
        )
        title = f"{len(found)} from {format_time(found[0].time)}" + (f", {bad} with a problem" if bad else "")
        marks.append(Mark(round(slot * 100 / _SLOTS, 2), round(100 / _SLOTS, 2), style, title))
    return marks


def _axis(period: Period) -> list[str]:
    """Return labels for evenly spaced times from the period's start to its end."""
    span = period.until - period.since
    form = "%Y-%m-%d" if span >= timedelta(days=7) else "%m-%d %H:%M"
    return [(period.since + span * n / (_LABELS - 1)).astimezone(UTC).strftime(form) for n in range(_LABELS)]
