"""Writes the catalog. `Catalog` queues what the program reports, and `RecordWriter` changes the records.

Other processes write the same records, and no lock is shared. So a record is changed or removed only in the
version that was read, and after each write the record and its copy are read again.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace

from coordinator.catalog.config_map import ConfigMapWriter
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
    group_of,
)
from coordinator.catalog.scope import RecordScope
from coordinator.catalog.snapshot_file import (
    DRILL_RESULT,
    Record,
    agrees,
    corrected,
    name_of_record,
    new_drill_result,
    record_of,
    record_of_failure,
)
from coordinator.config.repositories import StoreName
from coordinator.core.errors import PermanentError
from coordinator.core.models import CatalogState
from coordinator.core.names import configmap_key, snapshot_of
from coordinator.core.times import format_time
from coordinator.kube.errors import ConflictError, InvalidError
from coordinator.repository.copies import Copy, Failure
from coordinator.repository.notes import stat_with_drill

PUBLISH_SECONDS = 15.0  # How long a reply waits for each catalog write.
PATCH_INTERVAL = 1.0  # Each patch stores the whole ConfigMap in etcd again.
GATHER_SECONDS = 2.0  # Unless somebody waits for it, a patch or a listing waits for more to do.
_ATTEMPTS = 8


class Catalog:
    """The catalog as the rest of the program sees it: report a copy or a failure, and go on.

    No report blocks. Each returns a receipt, for `published`. Of the reports about a copy that gets no
    record, failures and warnings become Events, and the rest are ignored. `overflowed` is set when the
    queue has dropped an item, and asks for a reconcile.
    """

    def __init__(self, api: CatalogApi, scope: RecordScope, on_error: Callable[[], object]) -> None:
        self.api = api
        self.scope = scope
        self.overflowed = asyncio.Event()
        self.queue = WorkQueue(self._perform, self.overflowed.set, on_error)
        self._records = RecordWriter(api, scope, self._follow_up)
        self._config_map = ConfigMapWriter(
            api, scope, lambda: self.queue.pause(group_of(Project()), PATCH_INTERVAL)
        )

    @property
    def has_records(self) -> bool:
        """Whether any copy gets a record. If not, only Events are written."""
        return bool(self.scope.kinds)

    def stored(self, copy: Copy) -> Receipt:
        """Create the record of a new copy."""
        return self._put(copy, lambda record: Sync(copy.store, copy.name, frozenset({record}), copy))

    def failed(self, failure: Failure) -> Receipt:
        """Queue the writing of a failed save's record. Pass the receipt to `published` to wait for that."""
        copy = failure.copy
        message = f"Failed to save snapshot {copy.name} in {copy.store}: {failure.message}"
        self._warn_without_record(copy, "ETCDSnapshotFailed", message)
        return self._put(copy, lambda _: Fail(failure))

    def removed(self, copy: Copy) -> Receipt:
        """Remove the record of a copy that is gone."""
        return self._put(copy, lambda record: Sync(copy.store, copy.name, frozenset({record}), removed=True))

    def changed(self, copy: Copy) -> Receipt:
        """Update a copy's record, after a drill, or after a failed removal that may have taken effect.

        If it gets no record, a `copy.drill` that is not good gives an Event, as it would on a record.
        """
        if (drill := copy.drill) and drill.result != "good":
            found = f"was {drill.result} at depth {drill.depth} at {format_time(drill.time)}: {drill.detail}"
            message = f"Snapshot {copy.name} in {copy.store} {found}"
            self._warn_without_record(copy, "ETCDSnapshotVerifyFailed", message)
        return self._put(copy, lambda record: Sync(copy.store, copy.name, frozenset({record})))

    def warn(self, copy: Copy, reason: str, message: str) -> Receipt:
        """Create a warning Event on a copy's record, or on this Node if it gets no record."""
        self._warn_without_record(copy, reason, f"{message} (store {copy.store})")
        return self._put(copy, lambda record: Announce(Event(record, "", reason, message, warning=True)))

    async def forget(
        self, snapshot: str, stores: Collection[StoreName], receipts: list[Receipt]
    ) -> list[tuple[StoreName, Record]]:
        """Queue the removal of the records of failed saves of `snapshot` in `stores`.

        The receipts for `published` are appended to `receipts`. Returns each record with the name of its
        store.
        """
        if not self.has_records:
            return []
        failures = [
            (store, record)
            for record in await self.api.list_records()
            if snapshot_of(record.snapshot_name) == snapshot_of(snapshot)
            and record.failed
            and not record.terminating
            and self.scope.owns(record)
            and (store := self.scope.store_by_kind[record.store].name) in stores
        ]
        receipts += [self.queue.put(Drop(record)) for _, record in failures]
        return failures

    async def published(self, receipts: Iterable[Receipt]) -> bool:
        """Wait for queued writes and their ConfigMap entries, and return whether kubectl shows them all.

        If not, they are still being retried.
        """
        with contextlib.suppress(TimeoutError):
            # Timed by progress, since a prune can bring thousands.
            written = all([await asyncio.wait_for(receipt, PUBLISH_SECONDS) for receipt in receipts])
            return await asyncio.wait_for(self.queue.put(Project()), PUBLISH_SECONDS) and written
        return False

    def _warn_without_record(self, copy: Copy, reason: str, message: str) -> None:
        """If the copy gets no record, queue a warning Event on this Node. No reply waits for it."""
        if not self.scope.kind_of(copy):
            node = self.api.node
            self.queue.put(Announce(Event(node, node, reason, message, warning=True, kind="Node")))

    def _put(self, copy: Copy, work_on: Callable[[str], Work]) -> Receipt:
        """Queue `work_on(name)`, where `name` is that of the copy's record, and return the receipt.

        If the copy gets no record, nothing is queued and the receipt is already done.
        """
        if kind := self.scope.kind_of(copy):
            return self.queue.put(work_on(name_of_record(copy, kind)))
        nothing_to_do = Receipt()
        nothing_to_do.set_result(True)
        return nothing_to_do

    async def _perform(self, work: Work) -> None:
        match work:
            case Sync():
                await self._records.sync(work)
            case Fail():
                await self._records.fail(work.failure)
            case Project():
                await self._config_map.sync(work)
            case Announce():
                await self._records.emit(work.event)
            case Drop():
                await self._records.drop(work.record)
            case Expire():
                await self._records.expire()

    def _follow_up(self, work: Work) -> None:
        self.queue.put(work, delay=GATHER_SECONDS if isinstance(work, Project | Expire) else 0)


def with_records(catalog: Catalog | None) -> Catalog | None:
    """Return the catalog if copies get records in it, and None if there is none or it takes only Events."""
    return catalog if catalog and catalog.has_records else None


async def catalog_state(catalog: Catalog | None, receipts: Iterable[Receipt]) -> CatalogState:
    """Wait for queued catalog writes, and return the `catalog` field of a reply."""
    if (catalog := with_records(catalog)) is None:
        return "off"
    return "published" if await catalog.published(receipts) else "pending"


class RecordWriter:
    """Carries out the queue's items for ETCDSnapshotFiles and Events. `follow_up` queues further items."""

    def __init__(self, api: CatalogApi, scope: RecordScope, follow_up: Callable[[Work], object]) -> None:
        self._api = api
        self._scope = scope
        self._follow_up = follow_up

    async def sync(self, work: Sync) -> None:
        """Create, correct or remove the records of one snapshot in one store, to match the stored copy.

        Each pass reads the records, then looks up the copy, and then writes. Passes repeat until one finds
        nothing to write. So the process that writes last also checks last, and processes need no lock.
        """
        names, kind = set(work.records), self._scope.kinds[work.store]
        for _ in range(_ATTEMPTS):
            found = await asyncio.gather(*map(self._api.get_record, names))
            records = {record.name: record for record in found if record}
            copy = await self._read_copy(work)
            copy = copy if copy and self._scope.kind_of(copy) else None
            wanted = None
            if copy and await self._scope.keeps_records_of(copy.store):
                wanted = record_of(copy, self._api.distribution, kind)
                names.add(wanted.name)
            wrote = True
            with contextlib.suppress(ConflictError):
                wrote = bool(wanted and await self._publish(wanted, records.pop(wanted.name, None)))
                for record in records.values():
                    if self._scope.is_obsolete(record, copy, wanted is not None):
                        await self.remove(record, with_event=copy is None)
                        wrote = True
            if not wrote:
                # Also when nothing was written: an earlier try may have got as far as the record.
                if names:
                    self._follow_up(Project({configmap_key(kind, work.name): frozenset(names)}))
                return
        raise NotYetError(f"the record of {work.name} keeps changing")

    async def fail(self, failure: Failure) -> None:
        """Create the record of a failed save, and queue its Event.

        An existing record of that name is left as it is, since a success must never become a failure.
        """
        store = failure.copy.store
        # Off the etcd nodes, a local failure is recorded only if no other record could show the save.
        if not await self._scope.keeps_records_of(store) and "s3" in self._scope.store_by_kind:
            return
        wanted = record_of_failure(failure, self._api.distribution, self._scope.kinds[store])
        try:
            record: Record | None = await self._api.create_record(wanted)
        except ConflictError:
            record = await self._api.get_record(wanted.name)
        if record is None or record.terminating:
            raise NotYetError(f"{wanted.name} is being deleted")
        if record.failed:
            message = f"Failed to save snapshot {record.snapshot_name} on {record.node}: {record.error}"
            self._queue_event(record, "ETCDSnapshotFailed", message, warning=True)
        self._follow_up(Project.of(record))
        self._follow_up(Expire())

    async def drop(self, record: Record) -> None:
        """Remove a failure record, unless it has changed."""
        with contextlib.suppress(ConflictError):  # It may have become a success; if not, it is found again.
            await self.remove(record, with_event=False)

    async def expire(self) -> None:
        """Queue the removal of the failure records that are too old or too many."""
        for record in self._scope.expired_failures(await self._api.list_records()):
            self._follow_up(Drop(record))

    async def emit(self, event: Event) -> None:
        """Create an Event. kubectl describe finds it by the record's UID, which is looked up if need be."""
        if not event.record_uid and (record := await self._api.get_record(event.record_name)):
            event = replace(event, record_uid=record.meta["uid"])
        try:
            await self._api.emit(event)
        except PermanentError as error:  # Retried for ever, Events would crowd records out of the queue.
            raise InvalidError(error.cause, error.remedy) from error

    async def remove(self, record: Record, *, with_event: bool) -> None:
        """Delete this version of a record, and queue the removal of its ConfigMap entry."""
        deleted = await self._api.delete_record(record)
        self._follow_up(Project.of(record))
        if deleted and with_event and not record.meta.get("finalizers"):  # With its finalizer, k3s does it.
            self._queue_event(record, "ETCDSnapshotDeleted", f"Snapshot {record.snapshot_name} deleted")

    async def _read_copy(self, work: Sync) -> Copy | None:
        try:
            return await stat_with_drill(self._scope.stores[work.store], work.name, work.just_stored)
        except PermanentError:
            if work.just_stored:  # Credentials that may only upload still get their records.
                return work.just_stored
            raise

    async def _publish(self, wanted: Record, record: Record | None) -> bool:
        """Create or correct a record, with its Events. Returns whether anything was written."""
        if record is None:
            written = await self._api.create_record(wanted)
        elif record.terminating:
            self._follow_up(Project.of(record))
            raise NotYetError(f"{record.name} is being deleted, and comes back once it is gone")
        elif agrees(record, wanted) or self._is_of_another_endpoint(record, wanted):
            return False
        else:
            written = await self._api.replace_record(corrected(record, wanted))
        if record is None or record.failed:
            message = f"Snapshot {wanted.snapshot_name} saved on {wanted.node}"
            self._queue_event(written, "ETCDSnapshotCreated", message)
        if message := new_drill_result(wanted, record):
            good = wanted.annotations[DRILL_RESULT] == "good"
            reason = "ETCDSnapshotVerified" if good else "ETCDSnapshotVerifyFailed"
            self._queue_event(written, reason, message, warning=not good)
        return True

    def _is_of_another_endpoint(self, record: Record, wanted: Record) -> bool:
        """Whether `record` describes another S3 server's copy that has the same bucket, folder and name.

        A record's name does not depend on the endpoint, so it then collides with that of `wanted`.
        """
        same_url = (record.location, record.snapshot_name) == (wanted.location, wanted.snapshot_name)
        return record.store == "s3" and same_url and not record.failed and not self._scope.owns(record)

    def _queue_event(self, record: Record, reason: str, message: str, *, warning: bool = False) -> None:
        self._follow_up(Announce(Event(record.name, record.meta["uid"], reason, message, warning)))
