"""The metrics that say how each store is configured and protected, so that alerts can tell stores apart."""

import asyncio
from collections.abc import Callable, Collection, Mapping
from functools import partial

from coordinator.config.repositories import StoreName
from coordinator.repository.repository import Repository
from coordinator.status.metrics import Metrics
from coordinator.status.service import StatusService
from coordinator.status.store_reader import Reading, StoreReader

POLL_SECONDS = 60.0  # For one store's answer to a background job.


class StoreGauges:
    """Exports each store's settings from the start, and polls how the remote ones protect their copies.

    `pending_uploads` returns the number of uploads that wait for each remote store.
    """

    def __init__(
        self,
        stores: Collection[Repository],
        reader: StoreReader,
        metrics: Metrics,
        pending_uploads: Callable[[], Mapping[StoreName, int]],
    ) -> None:
        self._remotes, self._reader = [store for store in stores if store.shared], reader
        gauge = metrics.gauge
        required = gauge("store_required", "1 if the store is required, else 0.", "store")
        append_only = gauge("store_append_only", "1 if the store is append-only, else 0.", "store")
        pending = gauge("store_pending_uploads", "Number of local copies that wait for the store.", "store")
        self._versioned = gauge("store_versioned", "1 if the store is known to keep old versions.", "store")
        self._locked = gauge("store_locked", "1 if the store is known to lock new copies.", "store")
        self._hidden = gauge(
            "store_hidden_copies", "Number of copies that somebody else has overwritten or deleted.", "store"
        )
        self._exported: set[tuple[object, StoreName]] = set()

        def waiting(name: StoreName) -> int:
            return pending_uploads().get(name, 0)

        for store in stores:
            metrics.expect_store(store.config)
            required.labels(store.name).set(store.config.required)
            append_only.labels(store.name).set(store.config.append_only)
        for store in self._remotes:
            pending.labels(store.name).set_function(partial(waiting, store.name))

    async def measure(self) -> dict[StoreName, Reading]:
        """Ask all remote stores at once, and return their answers. One that gives none keeps its values."""
        readings = await asyncio.gather(*map(self._measure, self._remotes))
        return {store.name: reading for store, reading in zip(self._remotes, readings, strict=True)}

    async def _measure(self, store: Repository) -> Reading:
        # A whole reading, so that the slower answers are at hand when the status is asked for.
        reading = await self._reader.read(store, POLL_SECONDS)
        self._export(store, reading)
        return reading

    def _export(self, store: Repository, reading: Reading) -> None:
        if reading.searched:
            hidden = reading.facts.hidden
            self._hidden.labels(store.name).set(hidden.count if hidden and hidden.sure else 0)
        if not (reading.told_protection and (protection := reading.facts.protection)):
            return
        for gauge, value in ((self._versioned, protection.versioned), (self._locked, protection.locked)):
            # A series that began at 0 after each restart would look like a loss of protection.
            if value is not None or (gauge, store.name) in self._exported:
                self._exported.add((gauge, store.name))
                gauge.labels(store.name).set(bool(value))


class RebuildGauges:
    """Exports whether each remote store would rebuild the cluster, from the readings of `StoreGauges`."""

    def __init__(self, status: StatusService, stores: StoreGauges, metrics: Metrics) -> None:
        self._status, self._stores = status, stores
        self._can = metrics.gauge(
            "store_can_rebuild", "1 if the store and the age key are known to rebuild the cluster.", "store"
        )
        self._problems = metrics.gauge(
            "store_kit_problems", "Number of problems with the recovery kits in the store.", "store"
        )
        for store in status.storage.remotes:
            self._can.labels(store.name)
            self._problems.labels(store.name)

    async def measure(self) -> bool:
        """Set these gauges and those of `StoreGauges`. Returns False, to be run again soon, after a start."""
        kit = self._status.own_kit()
        for name, found in (await self._status.judge_rebuilds(await self._stores.measure(), kit)).items():
            self._can.labels(name).set(found.answer == "yes")
            self._problems.labels(name).set(sum(gap.level == "problem" for gap in found.gaps))
        return not kit.is_starting
