"""Decides whether an unfinished save still owes S3 a copy. It changes nothing."""

from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Literal

from coordinator.core.times import now
from coordinator.repository.copies import Copy
from coordinator.repository.note_types import MARKER_LIFETIME
from coordinator.repository.pending import Intent, directory_inode
from coordinator.repository.sidecars import Origin
from coordinator.repository.storage import LocalStore

MISSING_TIMEOUT: timedelta = MARKER_LIFETIME  # Any later, the upload could bring a deleted snapshot back.


@dataclass(frozen=True)
class UploadState:
    # "missing": the local copy may be on a volume that is not mounted. "lost": the upload must be given up.
    kind: Literal["none", "ready", "missing", "lost"]
    source: Copy | None = None
    origin: Origin | None = None
    why: str = ""  # For a lost upload: a clause that can follow "because".

    @property
    def waits(self) -> bool:
        return self.kind in ("ready", "missing")


async def upload_state(intent: Intent, local: LocalStore, *, has_s3: bool) -> UploadState:
    task = intent.task
    if not task.is_upload or task.given_up or await intent.withdrawn():
        return UploadState("none")
    state = await _by_local_copy(intent, local)
    if state.waits and not has_s3:
        return UploadState("lost", state.source, state.origin, "S3 was turned off")
    return state


async def _by_local_copy(intent: Intent, local: LocalStore) -> UploadState:
    task, name = intent.task, intent.name_in("local")
    copy = await local.stat(name)
    if copy and not copy.origin:
        # The sidecar may have been swept while the copy's volume was away. The upload checks the hash.
        copy = replace(copy, metadata=task.origin)
    if copy and task.was_saved_as(copy):
        return UploadState("ready", copy, copy.origin)
    origin = Origin.from_metadata(task.origin)
    if mark := await intent.removal():
        why = "its local copy was removed" + (f" ({mark.reason})" if mark.reason else "")
        return UploadState("lost", None, Origin.from_metadata(mark.origin) or origin, why)
    if await is_same_volume(intent, local):
        if not origin:  # The save failed before it had a local copy.
            return UploadState("none")
        if any(other.created < intent.began for other in await local.list()):
            return UploadState("lost", None, origin, f"its local copy is gone from {local.directory}")
    if task.missing_since and now() - task.missing_since > MISSING_TIMEOUT:
        why = f"its local copy has been missing from {local.directory} for {MISSING_TIMEOUT.days} days"
        return UploadState("lost", None, origin, why)
    return UploadState("missing", None, origin)


async def is_same_volume(intent: Intent, local: LocalStore) -> bool:
    """Whether the snapshot directory is the one in which the work began, and not an empty mount point.

    New copies prove nothing, since saves go on in the mount point.
    """
    if intent.task.directory_inode:
        return intent.task.directory_inode == await directory_inode(local)
    return any(copy.created < intent.began for copy in await local.list())
