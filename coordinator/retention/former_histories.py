"""Decides what `prune --former` removes: the copies of histories that a restore or a wipe has ended."""

from collections.abc import Sequence
from datetime import datetime

from coordinator.core.times import format_time
from coordinator.repository.copies import Copy
from coordinator.repository.histories import History, Lineage, lineage
from coordinator.repository.ownership import (
    FOREIGN_WRITER_TIMEOUT,
    non_member_writers,
    two_intervals,
    why_not_ours,
)
from coordinator.retention.policy import Decision, Plan, Situation


def plan_former(copies: Sequence[Copy], situation: Situation) -> Plan:
    """Plan `prune --former`: decide on each copy that is not of the running cluster's present history.

    Such a copy is removed unless it is in `situation.pinned`, as a held one is, or the cluster that made it
    may still be running. Copies that k3s made belong to no history, so they get no decision and stay.
    """
    now, cluster = situation.now, situation.cluster
    histories = lineage([*copies, *situation.elsewhere], now, cluster, situation.starts)
    if histories is None:
        return Plan([], [])
    # A clone can have every id of ours. Only its nodes tell it apart.
    clones = non_member_writers(
        (c for c in copies if not why_not_ours(c, c.taken_from, cluster)), cluster, now
    )
    here, decisions = {(copy.store, copy.name) for copy in copies}, []
    for history in (*histories.earlier, *histories.others):
        ended = f"of a former history, whose last round is from {format_time(history.copies[-1].created)}"
        alive = _may_be_saving(history, histories, now)
        for copy in (copy for copy in history.copies if (copy.store, copy.name) in here):
            why = situation.pinned.get(copy.name)
            if alive or (copy.shared and copy.taken_from in clones):
                why = why or "its cluster may still be saving; 'coordinator delete' removes it all the same"
            decisions.append(Decision(copy, why is not None, why or ended))
    decisions.sort(key=lambda decision: (decision.copy.created, decision.copy.name))
    start = histories.start.model_copy(update={"accepted": True})
    warnings = (
        ["after this prune the status no longer says that the cluster looks emptied"]
        if histories.lost
        else []
    )
    return Plan(decisions, warnings, start if histories.earlier else None)


def _may_be_saving(history: History, histories: Lineage, now: datetime) -> bool:
    """Whether a history may belong to another cluster that is still running."""
    same_etcd = history.start.etcd_cluster_id == histories.current.start.etcd_cluster_id
    if not any(copy.quorum for copy in history.copies) and history.was_saved_here:
        return False
    if history in histories.earlier and (
        history.was_saved_here or (same_etcd and history.uid == histories.current.uid)
    ):
        return False
    rounds = {
        c.origin.round: c.created for c in history.copies if c.origin and c.origin.trigger == "scheduled"
    }
    longest_silence = max(FOREIGN_WRITER_TIMEOUT, two_intervals(sorted(rounds.values())))
    return now - history.copies[-1].created <= longest_silence
