"""Cleans up after saves and deletes that were interrupted, as their pending records describe them.

They can leave a sidecar without its copy, or an unfinished multipart upload. An upload that races with a
delete can also leave a copy of the deleted snapshot. `replication` calls this for each record.
"""

from collections.abc import Awaitable, Callable
from datetime import timedelta

from coordinator.core.errors import PermanentError
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import Deletion, SnapshotId
from coordinator.repository.pending import Intent, directory_inode
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Origin
from coordinator.repository.storage import LocalStore

CLEANUP_TIMEOUT = timedelta(hours=24)  # After this, the hourly sweep finds the same leftovers by itself.

# Removes a copy from a store, with its record and its notes, unless it is held.
RemoveUnlessHeld = Callable[[Repository, Copy], Awaitable[None]]


async def clear_leftovers(store: Repository, intent: Intent) -> None:
    """Remove what the record's work left behind in a store. That is never a copy."""
    for name in intent.task.names.get(store.name, ()):
        await store.clear_remains(name, intent.task.round)


async def is_same_volume(intent: Intent, local: LocalStore) -> bool:
    """Whether the snapshot directory is the one in which the work began, and not an empty mount point."""
    if intent.task.directory_inode:
        return intent.task.directory_inode == await directory_inode(local)
    return await has_older_copies(intent, local)  # Newer ones prove nothing: saves go on in a mount point.


async def has_older_copies(intent: Intent, local: LocalStore) -> bool:
    """Whether the snapshot directory holds a copy from before the record's work began."""
    return any(copy.created < intent.began for copy in await local.list())


async def is_deleted(remote: Repository, intent: Intent) -> bool:
    """Whether a save's snapshot was deleted on purpose: by this node, or by one that left a marker."""
    return bool(await intent.withdrawn()) or await _is_marked(remote, intent, await _snapshot_id(intent))


async def undo_upload(remote: Repository, intent: Intent, remove: RemoveUnlessHeld) -> None:
    """Remove the copy that a save's upload made of a deleted snapshot, if it made one."""
    ours, copy = await _snapshot_id(intent), await remote.stat(intent.name_in(remote.name))
    if not (copy and copy.origin and ours.agrees_with(theirs := SnapshotId.of(copy.origin))):
        return
    # Clusters with one schedule have the same round ids, so a marker must name this very copy.
    in_doubt = copy.origin.trigger == "scheduled" and not ours.etcd_cluster_id
    if not in_doubt or await _is_marked(remote, intent, theirs):
        await remove(remote, copy)


async def _snapshot_id(intent: Intent) -> SnapshotId:
    """Return which snapshot a save made. If it left no trace, only its round is known."""
    if origin := Origin.from_metadata(intent.task.origin):
        return SnapshotId.of(origin)
    if (mark := await intent.withdrawal()) and mark.snapshot:
        return mark.snapshot
    return SnapshotId(round=intent.task.round)


async def _is_marked(remote: Repository, intent: Intent, snapshot: SnapshotId) -> bool:
    try:
        markers = await remote.notes.all(Deletion)
    except PermanentError:  # A key with put rights alone cannot see them, and must still upload.
        return False
    names = [name for group in intent.task.names.values() for name in group]
    return any(marker.covers(name, snapshot) for marker in markers.values() for name in names)
