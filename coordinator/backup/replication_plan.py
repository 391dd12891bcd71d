"""Decides which local copies to upload to a remote store, and why. Pure: `replication` reads and acts.

A remote wants two kinds of copy:

1. One whose save was addressed to it, and that has not arrived. A pending record says so. See `plan_pending`.
2. A scheduled one that it lacks and that its retention policy would keep. This is the *backfill*, which needs
   no record, so it also works after the state directory was lost. See `plan_backfill`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from coordinator.config.repositories import RepositoryConfig, title
from coordinator.core.names import snapshot_of, without_time
from coordinator.core.times import CLOCK_TOLERANCE
from coordinator.repository.copies import Copy, oldest_first, same_snapshot
from coordinator.repository.histories import HistoryStart, lineage
from coordinator.repository.note_types import MARKER_LIFETIME, Deletion, Removal, SnapshotId
from coordinator.repository.ownership import Cluster, why_not_ours
from coordinator.repository.pending_records import Mark, Task
from coordinator.repository.sidecars import Origin

MISSING_TIMEOUT: timedelta = MARKER_LIFETIME  # Any later, the upload could bring a deleted snapshot back.


@dataclass(frozen=True)
class Step:
    """What to do about one snapshot's upload to one remote."""

    action: Literal["upload", "wait", "give-up", "skip"]
    reason: str  # A clause that can follow "because".
    source: Copy | None = None  # The local copy, if it is there.
    origin: Origin | None = None

    @property
    def is_pending(self) -> bool:
        """Whether the upload is still expected to happen."""
        return self.action in ("upload", "wait")


@dataclass(frozen=True)
class DiskState:
    """What the snapshot directory shows about the local copy of a pending upload."""

    directory: Path
    copy: Copy | None  # The local copy that has the record's name.
    removal: Mark | None  # Left by a prune or delete that removed the local copy.
    same_volume: bool  # Whether the directory is the one in which the save began.
    has_older_copies: bool  # Whether the directory holds copies from before the save.


def plan_pending(task: Task, disk: DiskState, stores: Collection[str], now: datetime) -> Step:
    """Decide whether an upload that a save left unfinished is made now, waits, is given up, or is skipped.

    `task` is the content of its pending record. It waits while its local copy may be on a volume that is not
    mounted. It is given up if that copy is gone, or if its remote is no longer among `stores`, the names of
    the configured stores. It is skipped if the save never made a local copy.
    """
    step = _by_local_copy(task, disk, now)
    if step.is_pending and task.remote not in stores:
        return replace(step, action="give-up", reason=f"{title(task.remote)} was turned off")
    return step


def _by_local_copy(task: Task, disk: DiskState, now: datetime) -> Step:
    copy, directory = disk.copy, disk.directory
    if copy and not copy.origin:
        # The sidecar may have been swept while the copy's volume was away. The upload checks the hash.
        copy = replace(copy, metadata=task.origin)
    if copy and task.was_saved_as(copy):
        return Step("upload", "its save was addressed to this store", copy, copy.origin)
    origin = Origin.from_metadata(task.origin)
    if mark := disk.removal:
        reason = "its local copy was removed" + (f" ({mark.reason})" if mark.reason else "")
        return Step("give-up", reason, origin=Origin.from_metadata(mark.origin) or origin)
    if disk.same_volume and not origin:
        return Step("skip", "its save failed before it had a local copy")
    if disk.same_volume and disk.has_older_copies:
        return Step("give-up", f"its local copy is gone from {directory}", origin=origin)
    if task.missing_since and now - task.missing_since > MISSING_TIMEOUT:
        reason = f"its local copy has been missing from {directory} for {MISSING_TIMEOUT.days} days"
        return Step("give-up", reason, origin=origin)
    return Step("wait", "its local copy may be on a volume that is not mounted", origin=origin)


@dataclass(frozen=True)
class Inventory:
    """What the local store and one remote hold, and all else that the backfill depends on."""

    config: RepositoryConfig  # The remote's.
    now: datetime
    cluster: Cluster
    own_nodes: Collection[str]  # Those whose members this instance saves.
    local: Sequence[Copy]  # With their notes.
    remote: Sequence[Copy]
    # A younger copy may be one that a process is still uploading without a pending record.
    min_age: timedelta = timedelta(0)
    records: Sequence[Task] = ()  # The pending records, but for those of other remotes.
    markers: Collection[Deletion] = ()  # The remote's.
    removals: Collection[Removal] = ()  # Of both stores.
    starts: Sequence[HistoryStart] = ()  # Of both stores.
    busy: Collection[str] = ()  # Names of copies whose round still runs, or whose suspicion is not yet noted.
    excluded: Collection[str] = ()  # Names of uploads that were given up, called off or already backfilled.


# Applies the remote's retention policy to some copies, and returns by name why each kept one stays.
RetentionPolicy = Callable[[Sequence[Copy], Inventory], Mapping[str, str]]


def plan_backfill(state: Inventory, kept_by_policy: RetentionPolicy) -> list[Step]:
    """Return an "upload" or "skip" step for each local copy that the remote lacks, newest first.

    Only good scheduled copies of this cluster's present history are uploaded, and only if the remote's
    retention would keep them, which `kept_by_policy` works out. A copy is skipped whenever the upload might
    duplicate another, or bring back a snapshot that was deleted on purpose.
    """
    by_round = defaultdict(list)
    for copy in state.remote:
        by_round[copy.origin.round if copy.origin else ""].append(copy)
    lacking = [
        copy
        for copy in reversed(oldest_first(state.local))
        if not (copy.origin and any(same_snapshot(copy, other) for other in by_round[copy.origin.round]))
    ]
    # All good copies compete, even those that are not uploaded now: any of them may yet arrive, and retention
    # would then remove what it displaces. Their names are made unique, since the policy answers by name.
    uploaded = {
        copy.name: replace(copy, store=state.config.name, name=f"new/{copy.name}", drill=None)
        for copy in lacking
        if is_backfill_candidate(copy)
    }
    kept = kept_by_policy([*state.remote, *uploaded.values()], state)
    line = lineage([*state.remote, *state.local], state.now, state.cluster, state.starts)
    present = {copy.name for copy in line.current.copies if not copy.shared} if line else set()
    unidentified = {snapshot_of(copy.name) for copy in by_round[""]}

    def why_not(copy: Copy) -> str | None:
        if not (copy.origin and copy.name in uploaded):
            return "it is not a good scheduled copy of ours"
        if not state.cluster.revision:
            return "no member with quorum has confirmed the present history"
        if copy.taken_from not in state.own_nodes:
            return "this instance does not save its node"
        if why_not_ours(uploaded[copy.name], copy.taken_from, state.cluster) or copy.name not in present:
            return "it is not of this cluster's present history"
        if copy.name in unidentified:
            return "a copy without a sidecar has its name, and may be the same snapshot"
        if uploaded[copy.name].name not in kept:
            return "retention would remove it again"
        return _why_left_alone(copy, SnapshotId.of(copy.origin), state)

    return [
        Step("skip", reason, copy, copy.origin)
        if (reason := why_not(copy))
        else Step("upload", f"retention keeps it as {kept[uploaded[copy.name].name]}", copy, copy.origin)
        for copy in lacking
    ]


def is_backfill_candidate(copy: Copy) -> bool:
    """Whether a local copy may be backfilled: a good copy from a scheduled round, and no journal base.

    Good means saved with quorum, and neither damaged nor suspect.
    """
    origin = copy.origin
    return bool(origin and origin.trigger == "scheduled" and not origin.is_journal_base and copy.trusted)


def _why_left_alone(copy: Copy, snapshot: SnapshotId, state: Inventory) -> str | None:
    """Return why a copy must not be uploaded although the remote's policy wants it."""
    if copy.name in state.busy or state.now - copy.created < state.min_age:
        return "its save may still be running"
    if any(task.mentions(copy.name) for task in state.records):
        return "a pending record covers it"
    if any(note.applies(state.now) and copy.name in note.names for note in state.removals):
        return "it is being removed"
    if copy.name in state.excluded:
        return "its upload was given up, called off, or made once already"
    if state.now - copy.created > MARKER_LIFETIME - CLOCK_TOLERANCE:
        return "it is so old that the marker of its deletion may have expired"
    series = without_time(copy.name)
    for marker in state.markers:
        # The deleted copy may have had a later second in its name.
        renamed = [one for one, id_ in marker.snapshots.items() if id_.round and without_time(one) == series]
        if any(marker.covers(name, snapshot) for name in (copy.name, *renamed)):
            return "it was deleted on purpose"
    return None
