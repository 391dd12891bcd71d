"""Keeps this host's recovery kit up to date in every store.

`refresh` reads the host, and `sync` brings one store up to date. `serve` runs each as a job of its own, so no
store waits for another, and no snapshot waits for any of them. A single command runs them beside its round.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence

import structlog

from coordinator.backup.kits.collector import KitCollector, SealedKit
from coordinator.backup.kits.replica import KitReplica
from coordinator.config.repositories import StoreName
from coordinator.core.errors import CoordinatorError, describe
from coordinator.core.timeouts import Timeouts
from coordinator.repository.asking import ask_each
from coordinator.repository.kit_needs import Need, is_sound, needed_kits
from coordinator.repository.kits import StoredKit
from coordinator.repository.ownership import Cluster
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage

log = structlog.get_logger()


class KitService:
    """Owns this host's present kit. Without `recovery-kit-to` it does nothing.

    `needs_in` lists the needs of a store's copies and journal.
    """

    def __init__(
        self,
        collector: KitCollector,
        storage: Storage,
        needs_in: Callable[[Repository], Awaitable[list[Need]]],
        timeouts: Timeouts,
    ) -> None:
        self.enabled = bool(collector.settings.recovery_kit_to)
        self.replicas = [KitReplica(store) for store in storage.stores.values()] if self.enabled else []
        self.present: SealedKit | None = None
        self.wake = asyncio.Event()  # Asks for a `refresh` soon.
        self.has_jobs = False  # Whether background jobs call `refresh` and `sync`.
        self._collector, self._storage = collector, storage
        self._needs_in, self._timeouts = needs_in, timeouts
        self._error = ""  # Why the host gave no kit the last time.
        self._refreshed = False
        self._round_began = False
        self._task: asyncio.Task[None] | None = None

    def failures(self) -> Mapping[StoreName, str]:
        """Return, for each store that is known to lack a kit of this host as it is now, why it does."""
        errors = {replica.store.name: self._error or replica.error for replica in self.replicas}
        return {store: error for store, error in errors.items() if error}

    def is_starting(self) -> bool:
        """Whether the service has yet to end its first attempt to store the kit."""
        return self.has_jobs and not self._error and not all(replica.tried for replica in self.replicas)

    def on_round(self) -> None:
        """Have the host and every store looked at, because a round begins. This does not wait."""
        self._round_began = True
        self.wake.set()
        if self.enabled and not self.has_jobs and (self._task is None or self._task.done()):
            self._task = asyncio.create_task(self._run_for_rounds())

    async def finish(self, *, wait: bool = True) -> None:
        """End what `on_round` has started. With `wait`, it first gets a few seconds."""
        if (task := self._task) is None:
            return
        try:
            await asyncio.wait([task], timeout=self._timeouts.kit_after_save if wait else 0)
        finally:
            if task.cancel():
                stores = ", ".join(replica.store.name for replica in self.replicas if not replica.tried)
                log.warning("the work on recovery kits is left undone", stores_without_kit=stores or "none")
                await asyncio.wait([task])

    async def refresh(self) -> bool:
        """Read the host, and wake the stores' jobs if they have work. Raises if the host gives no kit."""
        before, everywhere, self._round_began = self.present, self._round_began, False
        try:
            if before is None:
                await self._list_briefly()
            self.present = await self._collector.collect(before, self._listed(), self._storage.local.now())
            self._error = ""
        except Exception as error:
            self._error = _logged(error, self._error, "no recovery kit was made")
            raise
        finally:
            for replica in self.replicas:
                if everywhere or self.present != before or replica.has_moved or not self._refreshed:
                    replica.wake.set()
            self._refreshed = True
        return True

    async def sync(self, replica: KitReplica) -> bool:
        """Give one store the present kit, and then the other kits that are needed. Raises if it fails."""
        if not self._refreshed:
            return True
        before = replica.kits
        if present := self.present:
            try:
                await replica.store_present(present)
                replica.error = ""
            except Exception as error:
                if replica.holds(present.note.label):  # Only its check or its renewal has failed.
                    replica.error = ""
                else:
                    event = "the recovery kit was not stored"
                    replica.error = _logged(error, replica.error, event, store=replica.store.name)
                raise
            finally:
                replica.tried = True
        else:
            await replica.read_listing()
        if _labels(replica.kits) - _labels(before):
            for other in self.replicas:
                if other is not replica and _labels(replica.kits) - _labels(other.kits):
                    other.wake.set()
        if replica.kits is not None:
            await self._supply(replica)
        return True

    async def _supply(self, replica: KitReplica) -> None:
        """Copy, repair and renew the kits that a copy or journal in any store needs.

        So a store has them before a fill brings it the snapshots. The stores are listed for that only if this
        one lacks a kit that the present does not need.
        """
        cluster, now = self._collector.rosters.last_seen().cluster, replica.store.now()
        sources = _of_our_clusters([kit for kit in self._listed() if is_sound(kit)], cluster)
        uids = {kit.note.cluster_uid for kit in sources} - {""} | {cluster.uid}
        distinct = list({kit.label: kit for kit in sources}.values())

        def needed(needs: Sequence[Need], of: set[str]) -> set[str]:
            return {label for uid in of for label in needed_kits(distinct, needs, uid)}

        if not (lacking := replica.lacking(sources)):
            return
        needs = [Need.of_present(cluster, now)]
        first = lacking & needed(needs, {cluster.uid})
        errors = await replica.supply(first, sources)
        if rest := lacking - first:
            answers = await ask_each(self._storage.stores.values(), self._needs_in, lambda _: True)
            needs += [need for found in answers.results.values() for need in found]
            errors += await replica.supply(rest & await asyncio.to_thread(needed, needs, uids), sources)
        if errors:
            raise errors[0]

    def _listed(self) -> list[StoredKit]:
        return [kit for replica in self.replicas for kit in replica.kits or ()]

    async def _list_briefly(self) -> None:
        """List the stores, to find the kit from before this process. A slow store is not waited for."""

        async def read(replica: KitReplica) -> None:
            with contextlib.suppress(CoordinatorError, TimeoutError):  # Its own job reports it.
                async with asyncio.timeout(self._timeouts.kit_listing):
                    await replica.read_listing()

        await asyncio.gather(*map(read, self.replicas))

    async def _run_for_rounds(self) -> None:
        """Do the jobs' work once, and again if another round began meanwhile."""

        async def attempt(work: Awaitable[object], replica: KitReplica | None = None) -> None:
            try:
                await work
            except CoordinatorError as error:
                if replica and not replica.error:
                    log.warning("a recovery kit was not copied or renewed", error=str(error))
            except Exception:  # A snapshot must outlive a bug here.
                log.exception("unexpected error in the work on recovery kits")

        while self._round_began:
            await attempt(self.refresh())
            await asyncio.gather(*(attempt(self.sync(replica), replica) for replica in self.replicas))


def _of_our_clusters(kits: Sequence[StoredKit], cluster: Cluster) -> list[StoredKit]:
    """Leave out the kits of other clusters. Those that have run on this host count as ours."""
    ours = {kit.note.cluster_uid or kit.note.etcd_cluster_id for kit in kits if not kit.store.shared}
    ours |= {cluster.uid, cluster.etcd_id} - {""}
    return [kit for kit in kits if (kit.note.cluster_uid or kit.note.etcd_cluster_id) in ours]


def _labels(kits: Sequence[StoredKit] | None) -> set[str]:
    return {kit.label for kit in kits or () if is_sound(kit)}


def _logged(error: Exception, before: str, event: str, **fields: str) -> str:
    """Return the error's text, and log it unless it is the same as `before`."""
    if (text := describe(error)) != before:
        log.warning(event, error=text, **fields)
    return text
