"""The catalog as the rest of the program sees it: hand it a copy or a failure, and go on."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from coordinator.catalog.config_map import Projector
from coordinator.catalog.kube_client import CatalogApi, Event
from coordinator.catalog.queue import (
    Announce,
    Drop,
    Expire,
    Fail,
    NotYetError,
    Project,
    Receipt,
    Sync,
    Work,
    WorkQueue,
    lane_of,
)
from coordinator.catalog.scope import RecordScope
from coordinator.catalog.snapshot_file import (
    DRILL_DEPTH,
    DRILL_DETAIL,
    DRILL_RESULT,
    DRILL_TIME,
    Record,
    agrees,
    corrected,
    name_of_record,
    record_of,
    record_of_failure,
)
from coordinator.config.repositories import StoreName
from coordinator.core.errors import PermanentError
from coordinator.core.models import CatalogState
from coordinator.core.names import configmap_key, snapshot_of
from coordinator.kube.errors import ConflictError, InvalidError
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.notes import stat_with_drill

PUBLISH_SECONDS = 15.0
PATCH_INTERVAL = 1.0  # Each patch stores the whole ConfigMap in etcd again.
GATHER_SECONDS = 2.0  # Unless somebody waits for it, a patch or a listing waits for more to do.


class Catalog:
    def __init__(self, api: CatalogApi, jurisdiction: RecordScope) -> None:
        self.api = api
        self.jurisdiction = jurisdiction
        self.overflowed = asyncio.Event()
        self.queue = WorkQueue(self._perform, self.overflowed.set)
        self._records = RecordWriter(api, jurisdiction, self._follow_up)
        self._projector = Projector(
            api, jurisdiction, lambda: self.queue.pause(lane_of(Project()), PATCH_INTERVAL)
        )

    def stored(self, copy: Copy) -> Receipt:
        return self.queue.put(Sync(copy.store, copy.name, frozenset({name_of_record(copy)}), copy))

    def failed(self, failure: Failure) -> Receipt:
        return self.queue.put(Fail(failure))

    def removed(self, copy: Copy) -> Receipt:
        return self.queue.put(Sync(copy.store, copy.name, frozenset({name_of_record(copy)}), removed=True))

    def changed(self, copy: Copy) -> Receipt:
        """It was drilled, or a removal failed and may have taken it all the same."""
        return self.queue.put(Sync(copy.store, copy.name, frozenset({name_of_record(copy)})))

    def warn(self, copy: Copy, reason: str, message: str) -> Receipt:
        return self.queue.put(Announce(Event(name_of_record(copy), "", reason, message, warning=True)))

    async def forget(
        self, snapshot: str, stores: Collection[StoreName], receipts: list[Receipt]
    ) -> list[Record]:
        """Remove the failure records of a snapshot that is no longer wanted, and give them."""
        failures = [
            record
            for record in await self.api.list_records()
            if snapshot_of(record.snapshot_name) == snapshot_of(snapshot)
            and record.failed
            and record.store in stores
            and not record.terminating
            and self.jurisdiction.covers(record)
        ]
        receipts += [self.queue.put(Drop(record)) for record in failures]
        return failures

    async def published(self, receipts: Iterable[Receipt]) -> bool:
        """Whether kubectl shows all of that work now. If not, it is still being retried."""
        with contextlib.suppress(TimeoutError):
            # Timed by progress, since a prune can bring thousands.
            written = all([await asyncio.wait_for(receipt, PUBLISH_SECONDS) for receipt in receipts])
            return await asyncio.wait_for(self.queue.put(Project()), PUBLISH_SECONDS) and written
        return False

    async def _perform(self, work: Work) -> None:
        match work:
            case Sync():
                await self._records.sync(work)
            case Fail():
                await self._records.fail(work.failure)
            case Project():
                await self._projector.project(work)
            case Announce():
                await self._records.announce(work.event)
            case Drop():
                await self._records.drop(work.record)
            case Expire():
                await self._records.expire()

    def _follow_up(self, work: Work) -> None:
        self.queue.put(work, delay=GATHER_SECONDS if isinstance(work, Project | Expire) else 0)


async def catalog_state(catalog: Catalog | None, receipts: Iterable[Receipt]) -> CatalogState:
    """Wait for queued catalog writes, and return the `catalog` field of a reply."""
    if catalog is None:
        return "off"
    return "published" if await catalog.published(receipts) else "pending"


_ATTEMPTS = 8


class RecordWriter:
    def __init__(
        self, api: CatalogApi, jurisdiction: RecordScope, follow_up: Callable[[Work], object]
    ) -> None:
        self._api = api
        self._jurisdiction = jurisdiction
        self._follow_up = follow_up

    async def sync(self, work: Sync) -> None:
        """Read the records, then the copy, and write. Only a look that finds nothing to write ends it.

        Whoever writes last therefore looks last, which is all the coordination that processes need.
        """
        names = set(work.records)
        for _ in range(_ATTEMPTS):
            found = await asyncio.gather(*map(self._api.get_record, names))
            records = {record.name: record for record in found if record}
            copy = await self._look(work)
            wanted = None
            if copy and await self._jurisdiction.keeps_records_of(copy.store):
                wanted = record_of(copy, self._api.distribution)
                names.add(wanted.name)
            wrote = True
            with contextlib.suppress(ConflictError):
                wrote = bool(wanted and await self._publish(wanted, records.pop(wanted.name, None)))
                for record in records.values():
                    if self._is_obsolete(record, copy, wanted):
                        await self.remove(record, announce=copy is None)
                        wrote = True
            if not wrote:
                # Also when nothing was written: an earlier try may have got as far as the record.
                if names:
                    self._follow_up(Project({configmap_key(work.store, work.name): frozenset(names)}))
                return
        raise NotYetError(f"the record of {work.name} keeps changing")

    async def fail(self, failure: Failure) -> None:
        """Record a failure, unless its name has a record: a success must never become a failure."""
        off_node = failure.copy.store == "local" and not await self._jurisdiction.keeps_records_of("local")
        if off_node and "s3" in self._jurisdiction.stores:
            return
        wanted = record_of_failure(failure, self._api.distribution)
        try:
            record: Record | None = await self._api.create_record(wanted)
        except ConflictError:
            record = await self._api.get_record(wanted.name)
        if record is None or record.terminating:
            raise NotYetError(f"{wanted.name} is being deleted")
        if record.failed:
            message = f"Failed to save snapshot {record.snapshot_name} on {record.node}: {record.error}"
            self._announce(record, "ETCDSnapshotFailed", message, warning=True)
        self._follow_up(Project.of(record))
        self._follow_up(Expire())

    async def drop(self, record: Record) -> None:
        with contextlib.suppress(ConflictError):  # It may have become a success; if not, it is found again.
            await self.remove(record, announce=False)

    async def expire(self) -> None:
        for record in self._jurisdiction.expired_failures(await self._api.list_records()):
            self._follow_up(Drop(record))

    async def announce(self, event: Event) -> None:
        """kubectl describe finds an Event by the record's UID, which not every sender knows."""
        if not event.record_uid and (record := await self._api.get_record(event.record_name)):
            event = replace(event, record_uid=record.meta["uid"])
        try:
            await self._api.emit(event)
        except PermanentError as error:  # Retried for ever, Events would crowd records out of the queue.
            raise InvalidError(str(error)) from None

    async def remove(self, record: Record, *, announce: bool) -> None:
        deleted = await self._api.delete_record(record)
        self._follow_up(Project.of(record))
        if deleted and announce and not record.meta.get("finalizers"):  # With its finalizer, k3s announces.
            self._announce(record, "ETCDSnapshotDeleted", f"Snapshot {record.snapshot_name} deleted")

    async def _look(self, work: Sync) -> Copy | None:
        try:
            return await stat_with_drill(self._jurisdiction.stores[work.store], work.name, work.just_stored)
        except PermanentError:
            if work.just_stored:  # A key with put rights alone still gets its records.
                return work.just_stored
            raise

    async def _publish(self, wanted: Record, record: Record | None) -> bool:
        if record is None:
            written = await self._api.create_record(wanted)
        elif record.terminating:
            self._follow_up(Project.of(record))
            raise NotYetError(f"{record.name} is being deleted, and comes back once it is gone")
        elif agrees(record, wanted) or self._is_anothers(record, wanted):
            return False
        else:
            written = await self._api.replace_record(corrected(record, wanted))
        if record is None or record.failed:
            message = f"Snapshot {wanted.snapshot_name} saved on {wanted.node}"
            self._announce(written, "ETCDSnapshotCreated", message)
        if _drill_of(wanted) != _drill_of(record) and (result := wanted.annotations.get(DRILL_RESULT)):
            _, depth, time = _drill_of(wanted)
            detail = wanted.annotations.get(DRILL_DETAIL)
            message = f"Snapshot {wanted.snapshot_name} was {result} at depth {depth} at {time}"
            reason = "ETCDSnapshotVerified" if result == "good" else "ETCDSnapshotVerifyFailed"
            self._announce(
                written, reason, f"{message}: {detail}" if detail else message, warning=result != "good"
            )
        return True

    def _is_anothers(self, record: Record, wanted: Record) -> bool:
        """The name leaves out the endpoint, so a twin of our bucket elsewhere makes the same one."""
        twin = (record.location, record.snapshot_name) == (wanted.location, wanted.snapshot_name)
        return record.store == "s3" and twin and not record.failed and not self._jurisdiction.covers(record)

    def _is_obsolete(self, record: Record, copy: Copy | None, wanted: Record | None) -> bool:
        if record.terminating:
            return False
        if copy is None:
            return self._jurisdiction.covers(record) and not record.failed
        return wanted is not None and (
            self._jurisdiction.covers(record) or self._jurisdiction.supersedes(copy, record)
        )

    def _announce(self, record: Record, reason: str, message: str, *, warning: bool = False) -> None:
        self._follow_up(Announce(Event(record.name, record.meta["uid"], reason, message, warning)))


def _drill_of(record: Record | None) -> list[str | None]:
    return [
        record.annotations.get(key) if record else None for key in (DRILL_RESULT, DRILL_DEPTH, DRILL_TIME)
    ]
