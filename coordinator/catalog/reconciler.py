"""Finding where the catalog and the stores differ. Listings only raise suspicions; the writer checks each."""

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

_CHUNK = 128  # A fresh save's record waits behind no more than this many.


class Reconciler:
    def __init__(self, catalog: Catalog, facts: ClusterFacts) -> None:
        self._catalog = catalog
        self._jurisdiction = catalog.jurisdiction
        self._facts = facts

    async def reconcile(self) -> int:
        """One pass; gives the number of differences that it found.

        A store that cannot be listed keeps its records, and raises once the rest is done.
        """
        await self._facts.etcd_nodes()
        configmap = await self._catalog.api.read_configmap()
        records = await self._catalog.api.list_records()
        differences = 0

        async def check_catalog() -> None:
            nonlocal differences
            await self._hand_over([Drop(record) for record in self._jurisdiction.expired_failures(records)])
            patch = await asyncio.to_thread(
                plan_patch, configmap, records, None, self._jurisdiction.tends, now()
            )
            if patch:
                differences += len(patch.data)
                await self._hand_over([Project(everything=True)])

        async def check_store(store: Repository) -> None:
            nonlocal differences
            copies = await list_with_notes(store)
            adopting = await self._jurisdiction.keeps_records_of(store.name)
            suspects = await asyncio.to_thread(self._suspects, store.name, copies, records, adopting)
            differences += len(suspects)
            await self._hand_over(suspects)

        checks = [check_catalog(), *map(check_store, self._jurisdiction.stores.values())]
        for outcome in await asyncio.gather(*checks, return_exceptions=True):
            if outcome is not None:
                raise outcome
        (log.info if differences else log.debug)("reconciled", records=len(records), differences=differences)
        return differences

    def _suspects(
        self, store: StoreName, copies: Sequence[Copy], records: Sequence[Record], adopting: bool
    ) -> list[Sync]:
        by_name = {record.name: record for record in records}
        copy_by_name = {copy.name: copy for copy in copies}
        suspects: dict[str, set[str]] = defaultdict(set)
        for copy in reversed(copies) if adopting else ():  # The newest matter most.
            wanted = record_of(copy, self._catalog.api.distribution)
            record = by_name.pop(wanted.name, None)
            if is_subdomain(wanted.name) and (
                record is None or record.terminating or not agrees(record, wanted)
            ):
                suspects[copy.name].add(wanted.name)
        for record in by_name.values():
            if record.store != store or record.terminating:
                continue
            if (copy_of_it := copy_by_name.get(record.snapshot_name)) is None:
                suspect = not record.failed and self._jurisdiction.covers(record)
            else:
                ours = self._jurisdiction.covers(record) or self._jurisdiction.supersedes(copy_of_it, record)
                suspect = adopting and ours
            if suspect:
                suspects[record.snapshot_name].add(record.name)
        return [Sync(store, name, frozenset(names)) for name, names in suspects.items()]

    async def _hand_over(self, work: Sequence[Work]) -> None:
        """What fails here stays in the queue, which retries it."""
        for start in range(0, len(work), _CHUNK):
            await asyncio.gather(*map(self._catalog.queue.put, work[start : start + _CHUNK]))
