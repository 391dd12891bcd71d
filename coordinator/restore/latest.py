"""Decides what `latest` means: the order in which to try the copies, and when to refuse to guess. No I/O.

The newest copy is not always the right one. It may lack quorum, be suspect, be dated in the future, or come
from a wiped or another cluster.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from coordinator.config.repositories import LOCAL, S3, StoreName, is_shared, place_settings
from coordinator.core.errors import NotFoundError, UsageError
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.datastores.kinds import TRAITS
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.histories import HistoryStart, Lineage, lineage
from coordinator.repository.ownership import Cluster

_RESTORE_JUMP = 500_000_000  # Half of the least by which a restore raises the revision.


def best_first(
    copies: Sequence[Copy],
    now: datetime,
    starts: Iterable[HistoryStart] = (),
    stores: Iterable[StoreName] = (LOCAL.name, S3.name),
) -> tuple[list[Copy], list[str]]:
    """Return the copies in the order in which to try them, and warnings about that choice.

    Copies that are not dated in the future come first, then those that are not suspect, then those with
    quorum. Among equals the newest wins, and then the local one. `starts` are the stores' notes on where
    histories began, and `stores` are those that were listed.
    """
    if not copies:
        raise NotFoundError("there are no snapshots", _where_to_look(list(stores)))
    histories = lineage(copies, now, Cluster(), starts)
    refuse_emptied(histories)
    copies = without_emptied(copies, histories)
    warnings = require_one_cluster(copies)
    if histories and histories.earlier and not warnings:
        before = histories.earlier[-1].last_copy.name
        warnings.append(f"the cluster was restored after {before!r}; 'latest' takes what came since")

    suspect = [copy for copy in copies if copy.suspicion]
    copies = [with_shared_suspicion(copy, suspect) for copy in copies]

    def rank(copy: Copy) -> tuple[bool, bool, bool]:
        return copy.created <= now + CLOCK_TOLERANCE, copy.suspicion is None, copy.quorum

    ordered = sorted(copies, key=lambda copy: (rank(copy), copy.created, not copy.shared), reverse=True)
    newest = max(copies, key=lambda copy: (copy.created, copy.suspicion is not None))
    if rank(newest) < rank(ordered[0]) and (newest.created > ordered[0].created or newest.suspicion):
        why = "was saved without quorum" if rank(newest)[0] else "is dated in the future"
        why = f"is suspect because {newest.suspicion.reason}" if newest.suspicion else why
        warnings.append(f"passing over {newest.name!r}, which {why}; name it to use it")
    attributed = {c.name for c in copies if c.stated_uid or (c.origin and c.origin.etcd_cluster_id)}
    if attributed and ordered[0].name not in attributed:
        # As the first snapshot of a freshly installed k3s, beside the bucket of the cluster that was lost.
        warnings.append(f"{ordered[0].name!r} does not say which cluster it is from; check that it is yours")
    return ordered, warnings


def _where_to_look(stores: Sequence[StoreName]) -> str:
    """Return the remedy for empty stores, which names only the settings of those."""
    remedy = f"check {', '.join(map(place_settings, stores))}"
    if not any(map(is_shared, stores)):
        remedy += ", or read a remote store, which etcd-s3-bucket or destinations names"
    return remedy


def with_shared_suspicion(copy: Copy, others: Iterable[Copy]) -> Copy:
    """Mark a copy suspect if another copy of its snapshot is, since its store may not have the note yet."""
    suspicions = (other.suspicion for other in others if other.suspicion and same_snapshot(copy, other))
    return replace(copy, suspicion=found) if (found := next(suspicions, None)) else copy


def refuse_emptied(histories: Lineage | None) -> None:
    """Raise UsageError if the newest copies are of a cluster that looks emptied, as after a wipe of etcd."""
    if histories and (lost := histories.lost):
        journal = (
            ". If the journal was on, --at-time with a time before the wipe also brings back the changes "
            "after that snapshot"
        )
        raise UsageError(
            "the cluster looks emptied, so the snapshots are like those of 2 clusters, and 'latest' would be "
            "a guess",
            f"name one. The last from before: {lost.last_copy.name}. "
            f"The newest of the emptied cluster: {histories.current.last_copy.name}"
            + (journal if TRAITS[lost.last_copy.datastore].has_members else ""),
        )


def without_emptied(copies: Sequence[Copy], histories: Lineage | None) -> list[Copy]:
    """Return `copies` without those that were saved between a wipe of etcd and the restore that undid it.

    They hold the emptied cluster, and are recognised by its UID, which differs from the one before and after.
    """
    if not (histories and histories.current.uid):
        return list(copies)
    back = next(
        (i for i, history in enumerate(histories.earlier) if history.uid == histories.current.uid), None
    )
    between = (
        []
        if back is None
        else [h for h in histories.earlier[back:] if h.uid not in (histories.current.uid, None)]
    )
    emptied = {copy.location for history in between for copy in history.copies}
    return [copy for copy in copies if copy.location not in emptied]


def require_one_cluster(copies: Sequence[Copy]) -> list[str]:
    """Raise UsageError if the copies come from several clusters. Otherwise return warnings, if any.

    A restore changes etcd's id and keeps the UID, so ids that follow each other in time are one cluster. A
    clone looks the same, except that it saves at the same time as the original.
    """
    by_etcd: dict[str, list[Copy]] = defaultdict(list)
    by_uid: dict[str, list[Copy]] = defaultdict(list)
    for copy in sorted(copies, key=lambda copy: copy.created):
        if copy.origin and copy.origin.etcd_cluster_id:
            by_etcd[copy.origin.etcd_cluster_id].append(copy)
        if copy.stated_uid:
            by_uid[copy.stated_uid].append(copy)
    groups = _lasting(list(by_etcd.values()))
    all_have_uid = all(any(copy.stated_uid for copy in group) for group in by_etcd.values())
    consecutive = all(old[-1].created < new[0].created for old, new in itertools.pairwise(groups))
    if len(by_uid) > 1 or (len(by_etcd) > 1 and not (all_have_uid and consecutive)):
        clusters = by_uid if len(by_uid) > 1 else by_etcd
        choices = ", ".join(
            f"{group[-1].name} (cluster {key})" for key, group in list(clusters.items())[-10:]
        )
        raise UsageError(
            f"the snapshots come from {len(clusters)} clusters, so 'latest' would be a guess",
            f"name one. The newest of each: {choices}",
        )
    if len(groups) > 1:
        before, since = groups[-2][-1], groups[-1][-1]
        event = "was restored or cloned" if before.datastore == since.datastore else "changed its datastore"
        return [f"the cluster {event} after {before.name!r}; 'latest' takes what came since"]
    return []


def _lasting(groups: Sequence[list[Copy]]) -> list[list[Copy]]:
    """Return the copies of each etcd id that show when it served the cluster, in the order of their start.

    A host that is restored before or after the others saves without quorum while those run with another id.
    And a recovery that was undone has its id only during a pause of the earlier one.
    """
    served = [kept for group in groups if (kept := [copy for copy in group if copy.quorum])]
    served = sorted(served or groups, key=lambda group: group[0].created)
    return [group for group in served if not any(_was_undone(group, other) for other in served)]


def _was_undone(restored: Sequence[Copy], original: Sequence[Copy]) -> bool:
    """Whether all of `restored` lies between two copies of `original`, and is a restore or a move of it."""

    def revisions(copies: Sequence[Copy]) -> list[int]:
        return [copy.origin.revision_at_least for copy in copies if copy.origin]

    began, ended = restored[0].created, restored[-1].created
    in_a_pause = any(old.created < began and ended < new.created for old, new in itertools.pairwise(original))
    is_move = restored[0].datastore != original[0].datastore
    return in_a_pause and (is_move or min(revisions(restored)) - max(revisions(original)) >= _RESTORE_JUMP)
