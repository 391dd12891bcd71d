"""The sentences and tables that the report has both as text and as HTML."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from coordinator.core.times import format_time
from coordinator.repository.ledger_entries import LedgerCopy
from coordinator.status.report.models import ClusterReport, Event, Gap, Period, ReportedRound

T = TypeVar("T")

_NEWEST = 10  # Rows that a table shows in any case.
_NOTABLE = 50  # Further rows that it shows because something went wrong.


@dataclass(frozen=True)
class Table:
    """One list of the report. Each row comes with whether it tells of something that went wrong."""

    title: str
    header: Sequence[str]
    rows: Sequence[tuple[Sequence[str], bool]]
    left_out: str


def length(gap: Gap) -> str:
    """Format a gap's length in its two largest units, like `3 d 4 h`."""
    units = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))
    rest, parts = gap.seconds, list[str]()
    for unit, seconds in units:
        count, rest = divmod(rest, seconds)
        if count or parts:
            parts.append(f"{count} {unit}" if count else "")
    return " ".join(parts[:2]).strip() or "0 s"


def sources(period: Period) -> str:
    return ", ".join(f"{store} ({location})" for store, location in period.locations.items())


def title(cluster: ClusterReport) -> str:
    identity = cluster.cluster_uid or ", ".join(cluster.etcd_cluster_ids)
    name = ", ".join(filter(None, (cluster.name, identity))) or "not identified"
    return f"Cluster {name}" + (f" ({', '.join(cluster.nodes)})" if cluster.nodes else "")


def headline(cluster: ClusterReport) -> str:
    if not (gap := cluster.longest_gap):
        return "The ledger has no round, so the gaps between good backups are unknown."
    return f"Longest gap between good backups: {length(gap)}, from {format_time(gap.start)} to {_end(gap)}."


def facts(cluster: ClusterReport, period: Period) -> list[str]:
    """Return the sentences that follow the headline."""
    lines = []
    if cluster.longest_gap and cluster.unknown_until:
        first, last = format_time(period.since), format_time(cluster.unknown_until)
        lines.append(f"The time from {first} to {last} is unknown, since the ledger has no earlier round.")
    if by_store := cluster.longest_gap_by_store:
        gaps = ", ".join(f"{store} {length(gap)}" for store, gap in by_store.items())
        lines.append(f"Longest gap in each store: {gaps}.")
    good = sum(round_.good for round_ in cluster.rounds)
    deleted = sum(len(deletion.copies) for deletion in cluster.deletions)
    return [
        *lines,
        f"Rounds: {_counted(cluster.rounds)}. Good backups: {good}.",
        f"Drills: {_counted(cluster.drills)}. Restores: {_counted(cluster.restores)}.",
        f"Copies deleted: {deleted}.",
    ]


def tables(cluster: ClusterReport, *, everything: bool) -> list[Table]:
    """Return the lists that have rows. Without `everything`, a long one has its newest and its bad rows."""

    def table(
        name: str, header: str, items: Sequence[T], row: Callable[[T], list[str]], bad: Callable[[T], bool]
    ) -> Table:
        shown = list(items)
        if not everything:
            shown = [*list(filter(bad, items[:-_NEWEST]))[-_NOTABLE:], *items[-_NEWEST:]]
        left_out = f"{len(shown)} of {len(items)} are shown; --all lists every one." * (
            len(shown) < len(items)
        )
        return Table(name, header.split(), [(row(item), bad(item)) for item in shown], left_out)

    def deletion_row(pair: tuple[Event, LedgerCopy]) -> list[str]:
        return [format_time(pair[0].time), pair[1].store, pair[1].name, pair[0].detail]

    deleted = [(deletion, copy) for deletion in cluster.deletions for copy in deletion.copies]
    found = [
        table("Gaps", "From To Length Cause", cluster.gaps, _gap_row, lambda gap: bool(gap.bad_rounds)),
        table("Restores", "Time Command Result Node Detail", cluster.restores, _restore_row, is_bad),
        table("Rounds", "Time Snapshot Trigger Result Good Problems", cluster.rounds, _round_row, is_bad),
        table("Drills", "Time Store Copy Depth Result Detail", cluster.drills, _drill_row, is_bad),
        table("Deletions", "Time Store Copy Reason", deleted, deletion_row, lambda _: False),
        table("Other events", "Time Kind Node Result Detail", cluster.other, _other_row, is_bad),
    ]
    return [one for one in found if one.rows]


def is_bad(event: Event) -> bool:
    """Whether an event tells of a failure, or of a copy that is no good."""
    if isinstance(event, ReportedRound) and any(copy.problem for copy in event.copies):
        return True
    return event.result in ("partial", "failed", "damaged", "inconclusive")


def _end(gap: Gap) -> str:
    return "now" if gap.ongoing else format_time(gap.end)


def _counted(events: Sequence[Event]) -> str:
    counts = ", ".join(f"{n} {result}" for result, n in Counter(one.result for one in events).most_common())
    return f"{len(events)} ({counts})" if events else "0"


def _gap_row(gap: Gap) -> list[str]:
    bad = f"{gap.bad_rounds} {'round' if gap.bad_rounds == 1 else 'rounds'} made no good backup"
    return [format_time(gap.start), _end(gap), length(gap), bad if gap.bad_rounds else "no round is recorded"]


def _round_row(round_: ReportedRound) -> list[str]:
    places: dict[str, list[str]] = {}
    for copy in round_.copies:
        if copy.problem:
            places.setdefault(copy.problem, []).append(f"{copy.store}/{copy.node}")
    of_copies = (f"{', '.join(where)}: {problem}" for problem, where in places.items())
    problems = "; ".join(filter(None, (*of_copies, round_.detail)))
    good = f"{sum(not copy.problem for copy in round_.copies)}/{len(round_.copies)}"
    name = min((copy.name for copy in round_.copies if copy.name), default="-")
    return [format_time(round_.time), name, round_.trigger, round_.result, good, problems]


def _drill_row(drill: Event) -> list[str]:
    copy = drill.copies[0] if drill.copies else LedgerCopy()
    return [format_time(drill.time), copy.store, copy.name, drill.depth, drill.result, drill.detail]


def _restore_row(restore: Event) -> list[str]:
    return [format_time(restore.time), restore.trigger, restore.result, restore.node, restore.detail]


def _other_row(event: Event) -> list[str]:
    names = ", ".join(dict.fromkeys(copy.name for copy in event.copies))
    detail = ": ".join(filter(None, (names, event.detail)))
    return [format_time(event.time), event.kind, event.node, event.result or "-", detail]
