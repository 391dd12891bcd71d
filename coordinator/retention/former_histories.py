"""Decides what `prune --former` removes: the copies of histories that have ended."""

from collections.abc import Sequence
from datetime import datetime

from coordinator.core.times import format_time
from coordinator.repository.copies import Copy
from coordinator.repository.histories import History, Lineage, lineage
from coordinator.repository.ownership import (
    STRANGER_PATIENCE,
    non_member_writers,
    two_intervals,
    why_not_ours,
)
from coordinator.retention.policy import Decision, Plan, Situation


def plan_former(copies: Sequence[Copy], situation: Situation) -> Plan:
    """One decision for each copy of another history than the running cluster's. k3s's are in no history."""
    now, cluster = situation.now, situation.cluster
    line = lineage([*copies, *situation.elsewhere], now, cluster, situation.starts)
    if line is None:
        return Plan([], [])
    # A clone can have every id of ours. Only its nodes tell it apart.
    clones = non_member_writers(
        (c for c in copies if not why_not_ours(c, c.taken_from, cluster)), cluster, now
    )
    here, decisions = {(copy.store, copy.name) for copy in copies}, []
    for history in (*line.earlier, *line.others):
        ended = f"of a former history, whose last round is from {format_time(history.copies[-1].created)}"
        alive = _may_be_saving(history, line, now)
        for copy in (copy for copy in history.copies if (copy.store, copy.name) in here):
            why = situation.pinned.get(copy.name)
            if alive or (copy.store == "s3" and copy.taken_from in clones):
                why = why or "its cluster may still be saving; 'coordinator delete' removes it all the same"
            decisions.append(Decision(copy, why is not None, why or ended))
    decisions.sort(key=lambda decision: (decision.copy.created, decision.copy.name))
    start = line.start.model_copy(update={"accepted": True})
    warnings = (
        ["after this prune the status no longer says that the cluster looks emptied"] if line.lost else []
    )
    return Plan(decisions, warnings, start if line.earlier else None)


def _may_be_saving(history: History, line: Lineage, now: datetime) -> bool:
    same_etcd = history.start.etcd_cluster_id == line.current.start.etcd_cluster_id
    if not any(copy.quorum for copy in history.copies) and history.was_saved_here:
        return False
    if history in line.earlier and (
        history.was_saved_here or (same_etcd and history.uid == line.current.uid)
    ):
        return False
    rounds = {
        c.origin.round: c.created for c in history.copies if c.origin and c.origin.trigger == "scheduled"
    }
    patience = max(STRANGER_PATIENCE, two_intervals(sorted(rounds.values())))
    return now - history.copies[-1].created <= patience
