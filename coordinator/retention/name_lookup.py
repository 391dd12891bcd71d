"""Finds the S3 copies of the snapshot that a user means by a name.

The S3 copy of that name may be another cluster's, and this snapshot's own may have taken a later second.
"""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from coordinator.core import names
from coordinator.core.errors import CoordinatorError
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.note_types import SnapshotId
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository, copies_of

_RENAME_SPAN = timedelta(seconds=70)  # How far an upload moves on in search of a free second.


@dataclass(frozen=True)
class FoundCopies:
    own: list[Copy] = field(default_factory=list)
    others: list[Copy] = field(default_factory=list)  # They have the name, and are not known to be it.


class NameLookup:
    def __init__(self, local: Repository, cluster: Callable[[], Awaitable[Cluster]] | None = None) -> None:
        self.local = local
        self._cluster = cluster

    async def named(self, name: str, on_peer: SnapshotId | None = None) -> "NamedSnapshot":
        """The snapshot that the local copy of this name is, here or else on a peer."""
        copy = None
        with contextlib.suppress(CoordinatorError):  # The work on the local store reports it.
            copy = await self.local.stat(names.snapshot_of(name))
        known = SnapshotId.of(copy.origin) if copy and copy.origin else on_peer
        return NamedSnapshot(name, copy, known, self)

    async def cluster(self) -> SnapshotId:
        """This cluster's ids. They are empty if etcd does not answer."""
        cluster = await self._cluster() if self._cluster else Cluster()
        return SnapshotId(etcd_cluster_id=cluster.etcd_id, cluster_uid=cluster.uid)


@dataclass(frozen=True)
class NamedSnapshot:
    name: str
    local_copy: Copy | None
    id: SnapshotId | None
    _counterparts: NameLookup

    def matches(self, copy: Copy) -> bool:
        """Whether the sidecars say that a copy is of this snapshot."""
        if self.local_copy:
            return same_snapshot(self.local_copy, copy)
        return bool(self.id and copy.origin and self.id.agrees_with(SnapshotId.of(copy.origin)))

    async def to_delete(self, s3: Repository) -> FoundCopies:
        """When in doubt, a copy is not this snapshot's."""
        named = await copies_of(s3, self.name)
        if self.local_copy or self.id:
            return await self._by_sidecar(s3, named)
        if all(_cluster_of(copy) == SnapshotId() for copy in named):
            return FoundCopies(named)
        return await self._by_cluster(named, await s3.list())

    async def to_hold(self, s3: Repository) -> FoundCopies:
        """When in doubt, the copy of that name is this snapshot's."""
        named = await copies_of(s3, self.name)
        if self.id:
            found = await self._by_sidecar(s3, named)
            unknown = [copy for copy in found.others if not copy.origin]
            return found if found.own else FoundCopies(unknown, [c for c in found.others if c.origin])
        if not self.local_copy and any(copy.origin for copy in named):
            listed = await s3.list()
            if self._displaced(named[0], listed) and (found := await self._by_cluster(named, listed)).own:
                return found
        return FoundCopies(named)

    async def _by_sidecar(self, s3: Repository, named: list[Copy]) -> FoundCopies:
        own = list(filter(self.matches, named))
        if not own and self.id:
            own = [copy for copy in await s3.list() if _in_series(copy, self.name) and self.matches(copy)]
        return FoundCopies(own, [copy for copy in named if copy not in own])

    async def _by_cluster(self, named: list[Copy], listed: Sequence[Copy]) -> FoundCopies:
        """Judge by the cluster's ids, since the local copy is gone."""
        cluster, on_disk = await self._counterparts.cluster(), await self._counterparts.local.list()
        series = [copy for copy in listed if _in_series(copy, self.name)]
        ours = {cluster, *(_cluster_of(copy) for copy in on_disk if copy.origin)} - {SnapshotId()}

        def is_ours(copy: Copy) -> bool:
            theirs = _cluster_of(copy)
            if any(theirs.agrees_with(one) for one in ours):
                return True
            if ours and not (theirs.cluster_uid and theirs.cluster_uid == cluster.cluster_uid):
                return False
            # From before a restore, or asked on a machine that knows no cluster.
            return not _saved_beside_another(theirs, [*series, *on_disk])

        if own := list(filter(is_ours, named)):
            return FoundCopies(own, [copy for copy in named if copy not in own])
        renamed = [
            copy
            for copy in self._displaced(named[0], series)
            # A local copy of it would show that its first name was not the one that was given.
            if is_ours(copy) and not any(same_snapshot(copy, local) for local in on_disk)
        ]
        return FoundCopies(renamed if len(renamed) == 1 else [], named)

    def _displaced(self, holder: Copy, listed: Sequence[Copy]) -> list[Copy]:
        """Other clusters' copies that were begun in time for the name of `holder`, and got a later one."""

        def was_in_time(copy: Copy) -> bool:
            if copy.origin and copy.origin.read_ended:
                return copy.origin.read_ended // 1000 <= holder.created.timestamp()
            return bool(copy.origin and holder.origin and copy.origin.round == holder.origin.round)

        return [
            copy
            for copy in listed
            if _in_series(copy, self.name)
            and holder.created < copy.created <= holder.created + _RENAME_SPAN
            and not _cluster_of(copy).agrees_with(_cluster_of(holder))
            and was_in_time(copy)
        ]


def _in_series(copy: Copy, name: str) -> bool:
    """Whether a copy's name differs from this one only in its time and its encryption."""
    return names.with_time(names.snapshot_of(copy.name), 0) == names.with_time(names.snapshot_of(name), 0)


def _cluster_of(copy: Copy) -> SnapshotId:
    etcd_id = copy.origin.etcd_cluster_id if copy.origin else ""
    return SnapshotId(etcd_cluster_id=etcd_id, cluster_uid=copy.stated_uid)


def _saved_beside_another(cluster: SnapshotId, copies: Sequence[Copy]) -> bool:
    """Whether another cluster saved during the time in which this one did."""
    times = [copy.created for copy in copies if _cluster_of(copy) == cluster]
    others = [copy.created for copy in copies if not _cluster_of(copy).agrees_with(cluster)]
    if not (times and others):
        return False
    return min(others) <= max(times) + _RENAME_SPAN and min(times) <= max(others) + _RENAME_SPAN
