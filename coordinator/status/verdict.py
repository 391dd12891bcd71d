"""The verdict on "am I protected?", and its reasons."""

from collections.abc import Iterator, Sequence

from coordinator.core.models import Reason
from coordinator.core.times import format_time, format_time_ms
from coordinator.repository.histories import History
from coordinator.status.evidence import Evidence
from coordinator.status.models import FailureStatus, Protection

NOTHING_RUNS = "Nothing is running the schedule: no service holds state-dir, and api-url is not set."
START_SERVICE = "Start 'coordinator serve'. If it runs elsewhere, set api-url."

_PLACES = {"local": "on disk", "s3": "in S3"}
_FLAWS = {
    "damaged": ("is damaged", "Save now, and check that store's hardware."),
    "suspect": ("is suspect", "Fix any fault of etcd that 'coordinator check' still finds, then save."),
    "no-quorum": ("was saved without quorum, so it may be stale", "Repair etcd, then save."),
    "future": ("is dated in the future", "Fix the clock, then delete that copy."),
}
_BOOT_REMEDIES = {
    "program": "Install the programs that are named, then run 'coordinator verify latest' there.",
    "resources": "Give the coordinator more memory, or a drill-dir with more room, then run "
    "'coordinator verify latest' there.",
}


def verdict(evidence: Evidence, reasons: Sequence[Reason]) -> Protection:
    if any(time >= evidence.due for time in evidence.newest_good.values()):
        return "at-risk" if any(reason.level == "problem" for reason in reasons) else "protected"
    unchecked = any(own.state == "unchecked" and own.copy.created >= evidence.due for own in evidence.own)
    # With scope node and no member here, a peer's disk may hold what this instance cannot see.
    blind = evidence.scope == "node" and not evidence.own_member and "s3" not in evidence.stores
    return "unknown" if evidence.unlisted or unchecked or blind else "unprotected"


def reasons(evidence: Evidence, failures: Sequence[FailureStatus]) -> list[Reason]:
    """`failures` has the newest first."""
    problems = [
        *_emptied(evidence),
        *_unattended(evidence),
        *_blind_spots(evidence),
        *_gaps(evidence),
        *_flaws(evidence),
        *_setbacks(evidence, failures),
    ]
    return [
        *(Reason(level="problem", text=text, remedy=remedy) for text, remedy in problems),
        *(Reason(level="note", text=text, remedy=remedy) for text, remedy in _notes(evidence)),
    ]


def _emptied(evidence: Evidence) -> Iterator[tuple[str, str]]:
    if evidence.lineage and (lost := evidence.lineage.lost):
        last = lost.last_copy
        assert last.origin
        yield (
            f"The cluster looks emptied: etcd no longer holds the data of the earlier snapshots. "
            f"The last round from before is {last.origin.round}, of {format_time(last.created)}, "
            f"with {last.name}.",
            f"To get the data back, run {_restore_command(evidence, lost)}. If the cluster "
            "was emptied on purpose, 'coordinator prune --former' removes the earlier snapshots.",
        )


def _restore_command(evidence: Evidence, lost: History) -> str:
    """By way of the journal, if that has later changes and ends before the emptied cluster begins."""
    assert evidence.lineage
    last, names = lost.last_copy, {copy.name for copy in lost.copies}
    plain = f"'coordinator restore {last.name} --to restored.db'"
    emptied = min(
        h.began for h in (*evidence.lineage.earlier, evidence.lineage.current) if h.began > lost.began
    )
    for window in reversed(evidence.journal.windows if evidence.journal else []):
        if window.base in names and last.created < window.end < emptied:
            return (
                f"'coordinator restore --at-time {format_time_ms(window.end)} --to restored.db', which "
                f"includes the journal's later changes, or {plain} for that snapshot alone"
            )
    return plain


def _unattended(evidence: Evidence) -> Iterator[tuple[str, str]]:
    if evidence.schedule and not evidence.serving:
        yield NOTHING_RUNS, START_SERVICE


def _blind_spots(evidence: Evidence) -> Iterator[tuple[str, str]]:
    for store, cause in evidence.unlisted.items():
        yield f"The copies {_PLACES[store]} cannot be listed: {cause}.", "Run 'coordinator check'."
    if not evidence.cluster.etcd_id:
        yield (
            "etcd does not answer, so no copy can be matched to this cluster.",
            "Run 'coordinator check'. 'coordinator ls' and 'restore' work without etcd.",
        )


def _gaps(evidence: Evidence) -> Iterator[tuple[str, str]]:
    if evidence.lineage and evidence.lineage.lost:  # Saving an emptied cluster is no remedy.
        return
    for store in evidence.stores:
        newest = {
            node: evidence.newest_good.get((node, store))
            for node in sorted(evidence.cluster.nodes)
            if evidence.sees(node, store)
        }
        if missing := [node for node, time in newest.items() if time is None]:
            yield (
                f"There is no good copy {_PLACES[store]} from {', '.join(missing)}.",
                "Run 'coordinator save'.",
            )
        if late := {node: time for node, time in newest.items() if time and time < evidence.due}:
            yield (
                f"The copies {_PLACES[store]} from {', '.join(late)} are overdue: "
                f"the newest good one is from {format_time(max(late.values()))}.",
                "Save now, and find out why the last round gave none.",
            )


def _flaws(evidence: Evidence) -> Iterator[tuple[str, str]]:
    newest = {(own.origin.node, own.copy.store): own for own in evidence.own}
    for (node, store), own in sorted(newest.items()):
        if own.state in _FLAWS and node in evidence.cluster.nodes:
            flaw, remedy = _FLAWS[own.state]
            flaw += f": {own.copy.flaw}" if own.copy.flaw else ""
            yield f"The newest copy {_PLACES[store]} from {node}, {own.copy.name}, {flaw}.", remedy


def _setbacks(evidence: Evidence, failures: Sequence[FailureStatus]) -> Iterator[tuple[str, str]]:
    # A peer answers for its own disk, and a node that has left will never make up for its failure.
    causes = {
        (failure.node, failure.store): failure.cause
        for failure in reversed(failures)
        if not failure.resolved
        and failure.node in evidence.cluster.nodes
        and evidence.sees(failure.node, failure.store)
    }
    for (node, store), cause in sorted(causes.items()):
        yield f"The last save of {node} left no copy {_PLACES[store]}: {cause}.", "Fix the cause, then save."
    if evidence.pending_uploads:
        yield (
            f"Local copies that wait to be sent to S3: {evidence.pending_uploads}.",
            "'coordinator serve' sends them as soon as S3 takes them.",
        )


def _drills_not_booted(evidence: Evidence) -> Iterator[tuple[str, str]]:
    for drill in evidence.not_booted:
        yield (
            f"The drill on {drill.node} at {format_time(drill.time)} could not boot a copy: {drill.detail}.",
            f"{_BOOT_REMEDIES[drill.cause]} To accept drills that do not boot, set drill-depth to pages.",
        )


def _notes(evidence: Evidence) -> Iterator[tuple[str, str]]:
    yield from _drills_not_booted(evidence)
    if "s3" not in evidence.stores:
        yield "The copies are on local disk only, and would be lost with it.", "Set etcd-s3-bucket."
    if not (evidence.schedule or evidence.serving):
        yield NOTHING_RUNS, START_SERVICE
    if not evidence.schedule:
        yield "The schedule is off. A copy counts for 24 hours.", "Set etcd-snapshot-schedule-cron."
    copies = sorted((own.copy for own in evidence.own), key=lambda copy: copy.created)
    # By store, since a local copy that passes says nothing of an S3 copy that cannot be read.
    newest = {copy.store: copy.drill for copy in copies if copy.drill}
    unclear = {store: drill for store, drill in newest.items() if drill.result == "inconclusive"}
    for store, drill in unclear.items():
        yield (
            f"The last drill was inconclusive {_PLACES[store]}: {drill.detail}",
            "Run 'coordinator verify latest'.",
        )
    booted = any(copy.drill and copy.drill.proven == "boot" for copy in copies)
    if evidence.drill_schedule and not evidence.drills_boot:
        yield (
            "Drills check a copy's pages, but do not boot it, because drill-depth is pages.",
            "Run 'coordinator verify latest --depth boot' now and then on a machine that has etcd.",
        )
    elif copies and not (booted or unclear or evidence.not_booted):
        yield (
            "No stored copy has been restored in a drill yet.",
            "Run 'coordinator verify latest --depth boot'.",
        )
    if others := len(evidence.copies) - len(evidence.own):
        yield (
            f"Copies that do not count, being from another cluster, from before a restore or a wipe, "
            f"or not made by the coordinator: {others}.",
            "'coordinator ls' shows them, and 'coordinator prune --former --dry-run' those that may go.",
        )
    if evidence.scope == "node":
        yield "With scope node, the other nodes' disks are not seen from here.", "Ask each instance."
