"""The catalog as the rest of the program sees it: hand it a copy or a failure, and go on."""

import asyncio
import contextlib
from collections.abc import Collection, Iterable

from coordinator.catalog.config_map import Projector
from coordinator.catalog.kube_client import CatalogApi, Event
from coordinator.catalog.queue import Receipt, WorkQueue
from coordinator.catalog.records import RecordWriter
from coordinator.catalog.scope import RecordScope
from coordinator.catalog.snapshot_file import Record, name_of_record
from coordinator.catalog.work import Announce, Drop, Expire, Fail, Project, Sync, Work, lane_of
from coordinator.config.repositories import StoreName
from coordinator.core.models import CatalogState
from coordinator.core.names import snapshot_of
from coordinator.repository.copies import Copy, Failure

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
