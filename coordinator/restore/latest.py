"""What `latest` means."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime

from coordinator.core.errors import NotFoundError, UsageError
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.histories import HistoryStart, Lineage, lineage
from coordinator.repository.ownership import Cluster


def best_first(
    copies: Sequence[Copy], now: datetime, starts: Iterable[HistoryStart] = ()
) -> tuple[list[Copy], list[str]]:
    """The copies in the order in which to try them, and what the user should know about that choice."""
    if not copies:
        raise NotFoundError(
            "there are no snapshots", "check etcd-snapshot-dir, etcd-s3-bucket and etcd-s3-folder"
        )
    line = lineage(copies, now, Cluster(), starts)
    refuse_emptied(line)
    copies = without_emptied(copies, line)
    warnings = require_one_cluster(copies)
    if line and line.earlier and not warnings:
        before = line.earlier[-1].last_copy.name
        warnings.append(f"the cluster was restored after {before!r}; 'latest' takes what came since")

    # One store may not have taken its note yet.
    suspect = [copy for copy in copies if copy.suspicion]
    copies = [
        next(
            (replace(copy, suspicion=other.suspicion) for other in suspect if same_snapshot(copy, other)),
            copy,
        )
        for copy in copies
    ]

    def standing(copy: Copy) -> tuple[bool, bool, bool]:
        return copy.created <= now + CLOCK_TOLERANCE, copy.suspicion is None, copy.quorum

    ordered = sorted(
        copies, key=lambda copy: (standing(copy), copy.created, copy.store == "local"), reverse=True
    )
    newest = max(copies, key=lambda copy: (copy.created, copy.suspicion is not None))
    if standing(newest) < standing(ordered[0]) and (newest.created > ordered[0].created or newest.suspicion):
        why = "was saved without quorum" if standing(newest)[0] else "is dated in the future"
        why = f"is suspect because {newest.suspicion.reason}" if newest.suspicion else why
        warnings.append(f"passing over {newest.name!r}, which {why}; name it to use it")
    attributed = {copy.name for copy in copies if _names_its_cluster(copy)}
    if attributed and ordered[0].name not in attributed:
        # As the first snapshot of a freshly installed k3s, beside the bucket of the cluster that was lost.
        warnings.append(f"{ordered[0].name!r} does not say which cluster it is from; check that it is yours")
    return ordered, warnings


def refuse_emptied(line: Lineage | None) -> None:
    """Raise if the newest copies are of a cluster that looks emptied."""
    if line and (lost := line.lost):
        raise UsageError(
            "the cluster looks emptied, so the snapshots are like those of 2 clusters, and 'latest' would be "
            "a guess",
            f"name one. The last from before: {lost.last_copy.name}. "
            f"The newest of the emptied cluster: {line.current.last_copy.name}. If the journal was on, "
            "--at-time with a time before the wipe also brings back the changes after that snapshot",
        )


def without_emptied(copies: Sequence[Copy], line: Lineage | None) -> list[Copy]:
    """Leave out the copies from the time between a wipe and the restore that ended it."""
    if not (line and line.current.uid):
        return list(copies)
    back = next((i for i, history in enumerate(line.earlier) if history.uid == line.current.uid), None)
    between = (
        [] if back is None else [h for h in line.earlier[back:] if h.uid not in (line.current.uid, None)]
    )
    emptied = {copy.location for history in between for copy in history.copies}
    return [copy for copy in copies if copy.location not in emptied]


def _names_its_cluster(copy: Copy) -> bool:
    return bool(copy.stated_uid or (copy.origin and copy.origin.etcd_cluster_id))


def require_one_cluster(copies: Sequence[Copy]) -> list[str]:
    """A restore changes etcd's id and keeps the UID. So does a clone, but it saves beside the original."""
    by_etcd: dict[str, list[Copy]] = defaultdict(list)
    by_uid: dict[str, list[Copy]] = defaultdict(list)
    for copy in sorted(copies, key=lambda copy: copy.created):
        if copy.origin and copy.origin.etcd_cluster_id:
            by_etcd[copy.origin.etcd_cluster_id].append(copy)
        if copy.stated_uid:
            by_uid[copy.stated_uid].append(copy)
    eras = list(by_etcd.values())
    one_lineage = all(any(copy.stated_uid for copy in era) for era in eras)
    in_turn = all(old[-1].created < new[0].created for old, new in itertools.pairwise(eras))
    if len(by_uid) > 1 or (len(eras) > 1 and not (one_lineage and in_turn)):
        rivals = by_uid if len(by_uid) > 1 else by_etcd
        choices = ", ".join(f"{group[-1].name} (cluster {key})" for key, group in list(rivals.items())[-10:])
        raise UsageError(
            f"the snapshots come from {len(rivals)} clusters, so 'latest' would be a guess",
            f"name one. The newest of each: {choices}",
        )
    if len(eras) > 1:
        return [
            f"the cluster was restored or cloned after {eras[-2][-1].name!r}; 'latest' takes what came since"
        ]
    return []
