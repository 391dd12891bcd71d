"""Sorts the ledger's entries and the stored copies by cluster, since several may share a folder.

A restore keeps the UID of kube-system and may change etcd's cluster id. So two etcd ids under one UID are one
cluster if the second began after the first had stopped. If they ran side by side, one is a clone.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import NamedTuple

from coordinator.repository.copies import Copy
from coordinator.repository.ledger_entries import Entry, cluster_of


class Written(NamedTuple):
    """An entry, with its time and the tag of its writer."""

    time: datetime
    writer: str
    entry: Entry


@dataclass
class ClusterRecords:
    """One cluster's entries, oldest first, and its copies. `first` and `last` are the times of rounds."""

    uid: str = ""
    etcd_ids: list[str] = field(default_factory=list)
    first: datetime | None = None
    last: datetime | None = None
    writers: set[str] = field(default_factory=set)
    entries: list[Written] = field(default_factory=list)
    copies: list[Copy] = field(default_factory=list)

    def has(self, uid: str, etcd_id: str) -> bool:
        """Whether one of these ids is the cluster's, and none differs. An empty id is not known."""
        known = [uid == self.uid] if uid and self.uid else []
        known += [etcd_id in self.etcd_ids] if etcd_id and self.etcd_ids else []
        return bool(known) and all(known)

    def distance(self, time: datetime) -> timedelta:
        """Return how far a time lies outside the span of its rounds."""
        return max((self.first or time) - time, time - (self.last or time), timedelta(0))


def by_cluster(entries: Sequence[Written], copies: Iterable[Copy], writer: str) -> list[ClusterRecords]:
    """Group entries, which are sorted by time. Those of `writer` come first, then the most recently saved."""
    clusters = _identify(entries)
    nameless = ClusterRecords()
    for one in entries:
        uid, etcd_id = one.entry.cluster_uid, one.entry.etcd_cluster_id
        if uid or etcd_id:
            if not (fitting := [cluster for cluster in clusters if cluster.has(uid, etcd_id)]):
                fitting = [cluster for cluster in clusters if uid and cluster.uid == uid]
            if not fitting:
                clusters += (fitting := [ClusterRecords(uid, [etcd_id] if etcd_id else [])])
        else:  # As for a round that failed before etcd had ever answered its process.
            fitting = [cluster for cluster in clusters if one.writer in cluster.writers]
            if not fitting and len(clusters) == 1 and one.entry.kind != "round":
                fitting = clusters
        min(fitting or [nameless], key=lambda cluster: cluster.distance(one.time)).entries.append(one)
    for copy in copies:
        ids = cluster_of(copy).values()
        if fitting := [cluster for cluster in clusters if cluster.has(*ids)]:
            min(fitting, key=lambda cluster: cluster.distance(copy.created)).copies.append(copy)
    clusters.sort(key=lambda one: (writer in one.writers, one.last.timestamp() if one.last else 0))
    return [*reversed(clusters), nameless]


def _identify(entries: Sequence[Written]) -> list[ClusterRecords]:
    """Find the clusters that the rounds name."""
    runs: dict[tuple[str, str], ClusterRecords] = {}
    for time, writer, entry in entries:
        if entry.kind == "round" and (etcd_id := entry.etcd_cluster_id):
            run = runs.setdefault(
                (entry.cluster_uid, etcd_id), ClusterRecords(entry.cluster_uid, [etcd_id], time)
            )
            run.last = time
            run.writers.add(writer)
    clusters: list[ClusterRecords] = []
    for run in sorted(runs.values(), key=lambda run: not run.uid):
        if earlier := next((cluster for cluster in clusters if _continues(cluster, run)), None):
            assert earlier.first and earlier.last and run.first and run.last
            earlier.first, earlier.last = min(earlier.first, run.first), max(earlier.last, run.last)
            earlier.etcd_ids = list(dict.fromkeys([*earlier.etcd_ids, *run.etcd_ids]))
            earlier.writers |= run.writers
        else:
            clusters.append(run)
    return clusters


def _continues(cluster: ClusterRecords, run: ClusterRecords) -> bool:
    assert cluster.last and run.first
    if not run.uid:  # Its UID could not be read. Clusters that were set up alike can have one etcd id.
        return run.etcd_ids[0] in cluster.etcd_ids and bool(run.writers & cluster.writers)
    return run.uid == cluster.uid and run.first > cluster.last
