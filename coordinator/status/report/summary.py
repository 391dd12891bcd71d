"""Turns one cluster's entries into its report: joins each round's parts, judges them, and finds the gaps."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import pairwise

from coordinator.core.names import snapshot_of
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.repository.ledger_entries import LedgerCopy, problem_of
from coordinator.status.report.clusters import ClusterRecords, Written
from coordinator.status.report.models import ClusterReport, Event, Gap, ReportedRound

UNRECORDED = "unrecorded"  # The result of a round that only its copies tell of.

_SAME_ROUND = timedelta(hours=1)  # Its parts begin within this. A caller may use an id again later.
_LATE = 1.5  # Without a schedule, a round counts as missed after this many of the usual intervals.


def summarize(cluster: ClusterRecords, since: datetime, until: datetime) -> ClusterReport:
    """Report on a cluster. Entries from before `since` serve only to find where a gap began."""
    rounds = _rounds(cluster, until)
    _judge(rounds, cluster)
    events: dict[str, list[Event]] = {"drill": [], "restore": [], "deletion": [], "": []}
    for one in cluster.entries:
        if one.time >= since and one.entry.kind != "round":
            events.get(one.entry.kind, events[""]).append(Event.model_validate(dict(one.entry)))
    within = [round_ for round_ in rounds if round_.time >= since]
    gaps = [(gap, due) for gap, due in _gaps(rounds, lambda round_: round_.good, until) if gap.end >= since]
    longest = max((gap for gap, _ in gaps), key=lambda gap: gap.seconds, default=None)
    usual = statistics.median(gap.seconds for gap, _ in gaps) if gaps else 0
    began = rounds[0].time if rounds else until
    stores = sorted({copy.store for round_ in within for copy in round_.copies})
    newest_first = sorted(cluster.copies, key=lambda copy: copy.created, reverse=True)
    names = (copy.origin.setup.cluster_name for copy in newest_first if copy.origin)
    return ClusterReport(
        name=next(filter(None, names), ""),
        cluster_uid=cluster.uid,
        etcd_cluster_ids=cluster.etcd_ids,
        nodes=sorted({copy.node for round_ in within for copy in round_.copies if copy.node}),
        unknown_until=began if began > since else None,
        longest_gap=longest,
        longest_gap_by_store={store: _longest_in(store, rounds, since, until) for store in stores},
        gaps=[
            gap
            for gap, due in gaps
            if gap.bad_rounds or (gap.end > due if due else gap.seconds > usual * _LATE)
        ],
        rounds=within,
        drills=events["drill"],
        restores=events["restore"],
        deletions=events["deletion"],
        other=events[""],
    )


def _rounds(cluster: ClusterRecords, until: datetime) -> list[ReportedRound]:
    """Join the entries of each round, and add the later rounds that left copies and no entry."""
    rounds: list[ReportedRound] = []
    by_id: dict[str, ReportedRound] = {}
    for one in cluster.entries:
        if one.entry.kind != "round":
            continue
        known = by_id.get(one.entry.round)
        if known and one.time - known.time <= _SAME_ROUND:
            _join(known, one)
        else:
            fields = dict(one.entry) | {"id": one.entry.round, "good": False}
            rounds.append(ReportedRound.model_validate(fields))
            by_id[one.entry.round] = rounds[-1]
    began = rounds[0].time if rounds else until
    for copy in cluster.copies:
        if not ((origin := copy.origin) and began < copy.created <= until + CLOCK_TOLERANCE):
            continue
        if not (known := by_id.get(origin.round)):
            known = by_id[origin.round] = ReportedRound(
                kind="round",
                id=origin.round,
                time=copy.created,
                trigger=origin.trigger,
                result=UNRECORDED,
                good=False,
            )
            rounds.append(known)
        if known.result == UNRECORDED:
            known.copies.append(LedgerCopy(store=copy.store, name=copy.name, node=origin.node))
    return sorted(rounds, key=lambda round_: round_.time)


def _join(round_: ReportedRound, part: Written) -> None:
    """Add another node's part. The node that was asked has also recorded the copies of its peers."""
    known = {(copy.store, copy.node, copy.name) for copy in round_.copies}
    round_.copies += [copy for copy in part.entry.copies if (copy.store, copy.node, copy.name) not in known]
    round_.detail = round_.detail or part.entry.detail
    if part.entry.result != round_.result:
        round_.result = "partial"


def _judge(rounds: Sequence[ReportedRound], cluster: ClusterRecords) -> None:
    """Mark the copies that a drill, a note or a deletion has since shown to be damaged or suspect."""
    problems: dict[tuple[str, str], str] = {}  # By store and snapshot. A suspicion holds for every store.

    def note(store: str, name: str, problem: str) -> None:
        if problem:
            problems["" if problem.startswith("suspect") else store, snapshot_of(name)] = problem

    for _, _, entry in cluster.entries:
        for copy in entry.copies:
            if entry.kind == "deletion":
                note(copy.store, copy.name, copy.problem)
            elif entry.kind == "drill" and entry.result == "damaged":
                note(copy.store, copy.name, "damaged")
    for stored in cluster.copies:
        note(stored.store, stored.name, problem_of(stored))
    for round_ in rounds:
        for copy in round_.copies if problems else ():
            name = snapshot_of(copy.name)
            copy.problem = copy.problem or problems.get((copy.store, name)) or problems.get(("", name), "")
        round_.good = any(not copy.problem for copy in round_.copies)


def _gaps(
    rounds: Sequence[ReportedRound], is_good: Callable[[ReportedRound], bool], until: datetime
) -> Iterator[tuple[Gap, datetime | None]]:
    """Yield each span between good rounds, from the first round until now, and when a round was overdue."""
    edges = [index for index, round_ in enumerate(rounds) if not index or is_good(round_)]
    for first, last in pairwise([*edges, len(rounds)]):
        start, ongoing = rounds[first].time, last == len(rounds)
        end = max(until, start) if ongoing else rounds[last].time
        bad = last - first - is_good(rounds[first])
        seconds = round((end - start).total_seconds())
        yield (
            Gap(start=start, end=end, seconds=seconds, ongoing=ongoing, bad_rounds=bad),
            rounds[first].overdue,
        )


def _longest_in(store: str, rounds: Sequence[ReportedRound], since: datetime, until: datetime) -> Gap:
    """Return the longest gap in one store, from the first round that was meant to reach it."""
    first = next(n for n, round_ in enumerate(rounds) if any(copy.store == store for copy in round_.copies))

    def is_good(round_: ReportedRound) -> bool:
        return any(copy.store == store and not copy.problem for copy in round_.copies)

    gaps = (gap for gap, _ in _gaps(rounds[first:], is_good, until) if gap.end >= since)
    return max(gaps, key=lambda gap: gap.seconds)
