"""Finds the copies of the snapshot that a user means by a name.

On a node's own disk, the name is enough. In a shared store, the copy of that name may be another cluster's,
and this snapshot's own copy may have been stored under a later second because its name was taken.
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
    """What one store holds for a snapshot's name."""

    own: list[Copy]  # The snapshot's copies, under any name.
    others: list[Copy] = field(default_factory=list)  # With its name, but not known to be its copies.


class NameLookup:
    """Tells which snapshot a name stands for, by the local copy of that name."""

    def __init__(self, local: Repository, cluster: Callable[[], Awaitable[Cluster]]) -> None:
        self.local = local
        self._cluster = cluster

    async def named(self, name: str, on_peer: SnapshotId | None = None) -> "NamedSnapshot":
        """Work out which snapshot `name` means, since snapshots of different clusters can share a name.

        The sidecar of this node's local copy decides. Without one, `on_peer` does: the id that another node
        read from its own local copy. Without either, the result's `id` is None.
        """
        copy = None
        with contextlib.suppress(CoordinatorError):  # The work on the local store reports it.
            copy = await self.local.stat(names.snapshot_of(name))
        known = SnapshotId.of(copy.origin) if copy and copy.origin else on_peer
        return NamedSnapshot(name, copy, known, self)

    async def cluster(self) -> SnapshotId:
        """Return this cluster's ids. They are empty if etcd does not answer."""
        cluster = await self._cluster()
        return SnapshotId(etcd_cluster_id=cluster.etcd_id, cluster_uid=cluster.uid)


@dataclass(frozen=True)
class NamedSnapshot:
    """The snapshot that a name stands for, whose copies can be looked up in a shared store."""

    name: str
    local_copy: Copy | None
    id: SnapshotId | None  # From the sidecar of the local copy, here or on a peer.
    _lookup: NameLookup

    def matches(self, copy: Copy) -> bool:
        """Whether the sidecars say that a copy is of this snapshot."""
        if self.local_copy:
            return same_snapshot(self.local_copy, copy)
        return bool(self.id and copy.origin and self.id.agrees_with(SnapshotId.of(copy.origin)))

    async def to_delete(self, store: Repository) -> FoundCopies:
        """Find this snapshot's copies in a shared store, for a delete.

        A copy with the right name that cannot be tied to this snapshot or cluster goes into `others`, so it
        is not deleted. The name alone counts only if no local copy is known and no copy of that name states a
        cluster.
        """
        named = await copies_of(store, self.name)
        if self.local_copy or self.id:
            return await self._by_sidecar(store, named)
        if all(_cluster_of(copy) == SnapshotId() for copy in named):
            return FoundCopies(named)
        return await self._by_cluster(named, await store.list())

    async def to_hold(self, store: Repository) -> FoundCopies:
        """Find this snapshot's copies in a shared store, for a hold or a release.

        This is more lenient than `to_delete`, since a needless hold does little harm: if no copy is known to
        be this snapshot's, one with the right name and no sidecar counts as `own`.
        """
        named = await copies_of(store, self.name)
        if self.id:
            found = await self._by_sidecar(store, named)
            unknown = [copy for copy in found.others if not copy.origin]
            return found if found.own else FoundCopies(unknown, [c for c in found.others if c.origin])
        if not self.local_copy and any(copy.origin for copy in named):
            listed = await store.list()
            if (
                self._renamed_because_of(named[0], listed)
                and (found := await self._by_cluster(named, listed)).own
            ):
                return found
        return FoundCopies(named)

    async def _by_sidecar(self, store: Repository, named: list[Copy]) -> FoundCopies:
        """Tell the copies apart by comparing their sidecars with that of the local copy."""
        own = list(filter(self.matches, named))
        if not own and self.id:
            own = [copy for copy in await store.list() if _in_series(copy, self.name) and self.matches(copy)]
        return FoundCopies(own, [copy for copy in named if copy not in own])

    async def _by_cluster(self, named: list[Copy], listed: Sequence[Copy]) -> FoundCopies:
        """Tell the copies apart by the cluster's ids, for a snapshot whose local copy is gone."""
        cluster, on_disk = await self._lookup.cluster(), await self._lookup.local.list()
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
            for copy in self._renamed_because_of(named[0], series)
            # A local copy of it would show that its first name was not the one that was given.
            if is_ours(copy) and not any(same_snapshot(copy, local) for local in on_disk)
        ]
        return FoundCopies(renamed if len(renamed) == 1 else [], named)

    def _renamed_because_of(self, holder: Copy, listed: Sequence[Copy]) -> list[Copy]:
        """Return the copies in `listed` whose upload may have been renamed because `holder` had the name.

        An upload that finds its name taken moves on to the next free second. So these are copies of another
        cluster than `holder`'s that are named up to `_RENAME_SPAN` later, although they were taken no later
        than the second in `holder`'s name.
        """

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
    """Whether a copy's name differs from `name` only in its time and its encryption."""
    return names.with_time(names.snapshot_of(copy.name), 0) == names.with_time(names.snapshot_of(name), 0)


def _cluster_of(copy: Copy) -> SnapshotId:
    etcd_id = copy.origin.etcd_cluster_id if copy.origin else ""
    return SnapshotId(etcd_cluster_id=etcd_id, cluster_uid=copy.stated_uid)


def _saved_beside_another(cluster: SnapshotId, copies: Sequence[Copy]) -> bool:
    """Whether another cluster saved some of `copies` during the time in which `cluster` did."""
    times = [copy.created for copy in copies if _cluster_of(copy) == cluster]
    others = [copy.created for copy in copies if not _cluster_of(copy).agrees_with(cluster)]
    if not (times and others):
        return False
    return min(others) <= max(times) + _RENAME_SPAN and min(times) <= max(others) + _RENAME_SPAN
