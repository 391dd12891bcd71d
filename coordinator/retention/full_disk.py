"""Decides what may go early from a disk that has no room for the next snapshot."""

from collections.abc import Sequence
from dataclasses import replace

from coordinator.config.repositories import Policy
from coordinator.repository.copies import Copy
from coordinator.repository.histories import lineage
from coordinator.repository.sidecars import Origin
from coordinator.retention.policy import Plan, Situation, plan

_COMING = "(the coming copy)"


def plan_room(
    copies: Sequence[Copy], policy: Policy, situation: Situation, coming: Origin, short: int
) -> Plan:
    """Plan which local copies to remove so that a new snapshot fits on a full disk.

    `coming` is the sidecar data of the new snapshot, and `short` is the number of bytes that are missing.

    The normal retention plan applies first. If that frees too little, more copies are removed ahead of time:
    first those without quorum and outdated suspect ones, and then, if needed, those that retention would
    remove once the new snapshot is saved. That happens only if it frees enough space, and if the new snapshot
    has quorum. The last good round always stays.
    """
    usual = plan(copies, policy, situation)
    short -= sum(decision.copy.size for decision in usual.decisions if not decision.keep)
    if short <= 0 or not copies or not coming.quorum or policy.rounds < 1:
        return usual

    # The coming copy gets the database's size and no size in its sidecar, so that it passes for a good one.
    next_copy = Copy(
        copies[0].store, _COMING, "", coming.database_size, situation.now, coming.node, coming.to_metadata()
    )
    histories = lineage([*copies, next_copy], situation.now, situation.cluster, situation.starts)
    present = {copy.name for copy in histories.current.copies} if histories else set()
    kept = [d.copy for d in usual.decisions if d.keep and d.copy.name not in situation.pinned]
    earlier = [copy for copy in kept if _round_of(copy) != coming.round]
    # The last good round stays or, if there is none, the last round.
    last = max(earlier, key=lambda copy: (copy.trusted, copy.created), default=None)
    kept = [copy for copy in earlier if last and _round_of(copy) != _round_of(last)]

    def removed_after_save(stored: Sequence[Copy]) -> set[str]:
        return {d.copy.name for d in plan([*stored, next_copy], policy, situation).decisions if not d.keep}

    # A copy that would go even if it were good loses no place by going.
    outdated = removed_after_save([replace(copy, suspicion=None) for copy in copies])
    stale = {
        copy.name: "the disk is full, and this copy is not a good one"
        for copy in kept
        if copy.name in present and (not copy.quorum or (copy.suspicion and copy.name in outdated))
    }
    why = "the disk is full, and the round that is being saved displaces it"
    displaced = dict.fromkeys(removed_after_save(copies) & {copy.name for copy in kept}, why)
    for early in (stale, displaced | stale):
        if sum(copy.size for copy in kept if copy.name in early) >= short:
            decisions = [
                replace(d, keep=False, reason=early[d.copy.name]) if d.copy.name in early else d
                for d in usual.decisions
            ]
            return replace(usual, decisions=decisions)
    return usual


def _round_of(copy: Copy) -> str:
    return copy.origin.round if copy.origin else ""
