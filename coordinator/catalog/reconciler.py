"""Finds where the catalog and the stores differ, and queues the repairs.

A listing may be stale, so nothing is changed on its word: the writer reads each copy and record again.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence

import structlog

from coordinator.catalog.config_map_entries import plan_patch
from coordinator.catalog.queue import Drop, Project, Sync, Work
from coordinator.catalog.snapshot_file import Record, agrees, record_of
from coordinator.catalog.writer import Catalog
from coordinator.config.repositories import StoreName
from coordinator.core.names import is_subdomain
from coordinator.core.times import now
from coordinator.kube.facts import ClusterFacts
from coordinator.repository.copies import Copy
from coordinator.repository.notes import list_with_notes
from coordinator.repository.repository import Repository

log = structlog.get_logger()

_CHUNK = 128  # Items queued at a time, so that a fresh save's record waits behind no more than this many.


class Reconciler:
    """Compares the whole catalog with the stores, to repair what crashes and other writers have left."""

    def __init__(self, catalog: Catalog, facts: ClusterFacts) -> None:
        self._catalog = catalog
        self._scope = catalog.scope
        self._facts = facts

    async def reconcile(self) -> int:
        """Compare once, wait for a first attempt at each repair, and return the number of differences.

        A store that cannot be listed keeps its records, and raises once the rest is done.
        """
        await self._facts.etcd_nodes()
        configmap = await self._catalog.api.read_configmap()
        records = await self._catalog.api.list_records()
        differences = 0

        async def check_catalog() -> None:
            nonlocal differences
            await self._enqueue([Drop(record) for record in self._scope.expired_failures(records)])
            patch = await asyncio.to_thread(
                plan_patch, configmap, records, None, self._scope.may_expire, now()
            )
            if patch:
                differences += len(patch.data)
                await self._enqueue([Project(everything=True)])

        async def check_store(store: Repository) -> None:
            nonlocal differences
            copies = list(filter(self._scope.kind_of, await list_with_notes(store)))
            gets_records = await self._scope.keeps_records_of(store.name)
            differing = await asyncio.to_thread(self._differences, store.name, copies, records, gets_records)
            differences += len(differing)
            await self._enqueue(differing)

        checks = [check_catalog(), *map(check_store, self._scope.stores.values())]
        for outcome in await asyncio.gather(*checks, return_exceptions=True):
            if outcome is not None:
                raise outcome
        (log.info if differences else log.debug)("reconciled", records=len(records), differences=differences)
        return differences

    def _differences(
        self, store: StoreName, copies: Sequence[Copy], records: Sequence[Record], gets_records: bool
    ) -> list[Sync]:
        """Return a `Sync` for each snapshot in `store` whose record seems missing, wrong or obsolete.

        `copies` and `records` are listings, and may be stale. `gets_records` is the result of
        `RecordScope.keeps_records_of` for the store.
        """
        kind = self._scope.kinds[store]
        by_name = {record.name: record for record in records}
        copy_by_name = {copy.name: copy for copy in copies}
        differing: dict[str, set[str]] = defaultdict(set)
        for copy in reversed(copies) if gets_records else ():  # The newest matter most.
            wanted = record_of(copy, self._catalog.api.distribution, kind)
            record = by_name.pop(wanted.name, None)
            if is_subdomain(wanted.name) and (
                record is None or record.terminating or not agrees(record, wanted)
            ):
                differing[copy.name].add(wanted.name)
        for record in by_name.values():
            its_copy = copy_by_name.get(record.snapshot_name)
            if record.store == kind and self._scope.is_obsolete(record, its_copy, gets_records):
                differing[record.snapshot_name].add(record.name)
        return [Sync(store, name, frozenset(names)) for name, names in differing.items()]

    async def _enqueue(self, work: Sequence[Work]) -> None:
        """Queue items and wait for their first attempts. What fails stays in the queue, which retries it."""
        for start in range(0, len(work), _CHUNK):
            await asyncio.gather(*map(self._catalog.queue.put, work[start : start + _CHUNK]))
