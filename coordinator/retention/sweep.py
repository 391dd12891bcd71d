"""Cleans a store of outdated notes, and of what interrupted saves and deletes left. It removes no copy."""

from datetime import timedelta

from coordinator.core.names import is_snapshot_name, time_in_name
from coordinator.core.times import to_milliseconds
from coordinator.repository.histories import HistoryStart
from coordinator.repository.kits import sweep_kit_notes
from coordinator.repository.note_types import (
    MARKER_LIFETIME,
    Deletion,
    Drill,
    Hold,
    KeyProof,
    Suspicion,
    label_of,
)
from coordinator.repository.repository import Repository, copies_of
from coordinator.retention.removal_announcements import sweep_announcements

LEFTOVER_LIFETIME = timedelta(hours=24)  # Longer than any upload that is still running.
_PROOF_RENEWAL = timedelta(hours=12)  # A lifecycle rule needs at least a day to expire an object.


async def sweep(store: Repository) -> None:
    """Remove a store's outdated notes, and what interrupted saves and deletes left over a day ago.

    Outdated are expired deletion markers and removal announcements, expired holds, drill results and old
    suspect notes whose copy is gone, and the start notes of histories that began before all remaining copies.
    So are the notes of recovery kits that are gone. No copy is removed.

    In an append-only store, lifecycle rules remove all that. They would also remove the key proofs, and the
    status would then doubt the keys, so those are written again.
    """
    if store.config.append_only:
        await store.notes.renew(KeyProof, store.now() - _PROOF_RENEWAL)
        await store.sweep(store.now() - LEFTOVER_LIFETIME)
        return
    for label, marker in (await store.notes.all(Deletion)).items():
        if marker.time is None or store.now() - marker.time > MARKER_LIFETIME:
            await store.notes.delete(Deletion, label)
    for label, hold in (await store.notes.all(Hold)).items():
        # While the copy exists, a clock that jumps ahead must not end its hold for good.
        if hold.applies(store.now()) or not is_snapshot_name(label) or await copies_of(store, label):
            continue
        # Read again, in case it was renewed since the listing.
        if await store.notes.get(Hold, label) == hold:
            await store.notes.delete(Hold, label)
    # Notes before copies, so that no copy is newer than the listing in which it seems to be missing.
    drilled, suspect = await store.notes.all(Drill), await store.notes.all(Suspicion)
    starts = await store.notes.all(HistoryStart)
    copies = await store.list() if drilled or suspect or starts else []
    stored = {label_of(copy.name) for copy in copies}
    for label in drilled.keys() - stored:
        await store.notes.delete(Drill, label)
    # A suspicion or a history's start can concern a copy whose upload still waits on another node.
    long_ago = store.now() - MARKER_LIFETIME
    for label in suspect.keys() - stored:
        if (time_in_name(label) or long_ago) <= long_ago:
            await store.notes.delete(Suspicion, label)
    oldest = min([long_ago, *(copy.created for copy in copies)])
    for label, start in starts.items():
        if copies and start.began < to_milliseconds(oldest - LEFTOVER_LIFETIME):
            await store.notes.delete(HistoryStart, label)
    await sweep_announcements(store)
    await sweep_kit_notes(store)
    await store.sweep(store.now() - LEFTOVER_LIFETIME)
