"""Keeps what a plan uses in the stores until each host has applied it."""

from coordinator.journal.range_holds import hold_range
from coordinator.journal.segment_store import SegmentStore
from coordinator.journal.windows import revision_of
from coordinator.recover.planning.point import LoadedPoint
from coordinator.repository.asking import ask_each
from coordinator.repository.copies import Copy, same_snapshot
from coordinator.repository.repository import Repository
from coordinator.restore.holds import HOLD_TIME, RestoreHolds
from coordinator.restore.sources import RestoreSource, Stores, time_of


async def copies_elsewhere(source: RestoreSource, stores: Stores) -> list[Copy]:
    """Return the copies of the source's snapshot in the other stores that answer. Their names can differ."""
    if (used := source.copy) is None:
        return []
    others = (store for store in stores.values() if store is not source.store)
    answers = await ask_each(others, lambda store: store.list(), lambda _: True)
    return [copy for listed in answers.results.values() for copy in listed if same_snapshot(used, copy)]


async def hold_point(point: LoadedPoint, stores: Stores, holds: RestoreHolds) -> tuple[list[str], list[str]]:
    """Hold the snapshot and the journal's range for a week. Return what is held, and warnings on the rest."""
    if time_of(stores):
        return [], [
            "old versions cannot be held. Apply the plan before the bucket's lifecycle rules remove them."
        ]
    held = await holds.extend(point.loaded.source)
    refused = set(holds.refused)
    window, journal = point.loaded.window, point.loaded.journal
    if window and journal and point.copy:
        # From the base's last change on, which a restore compares with the journal's.
        first, last = revision_of(point.copy), point.summary.revision

        async def hold(store: Repository) -> bool:
            segments = await SegmentStore(store).segments()
            reaching = (one.stretch for one in segments if one.after <= last <= one.last)
            timelines = {one for one in reaching if one.etcd_id == window.span.stretch.etcd_id}
            for timeline in timelines:
                await hold_range(store, timeline, first, last, HOLD_TIME)
            return bool(timelines)

        answers = await ask_each(stores.values(), hold)
        refused |= answers.errors.keys()
        places = (stores[name].location("") for name, found in answers.results.items() if found)
        held = [*(f"revisions {first} to {last} of the journal in {place}" for place in places), *held]
    return held, [
        f"nothing could be held in {stores[name].location('')}, as when a key may only read. If a "
        "coordinator still prunes there, it may remove what the plan uses, so apply it soon."
        for name in sorted(refused)
    ]
