"""Pruning, deleting, holding and releasing, here and on the peers."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from coordinator.api.peers import Peers
from coordinator.backup.members.roster import Rosters
from coordinator.backup.models import Round
from coordinator.backup.outcomes import Outcomes
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.journal.overview import pinned_bases
from coordinator.repository.pending import Intents
from coordinator.repository.sidecars import Origin
from coordinator.repository.storage import Storage
from coordinator.retention.by_name import NamedOperations
from coordinator.retention.full_disk import plan_room
from coordinator.retention.models import HoldRequest, PruneRequest, Report
from coordinator.retention.prune import Pruner
from coordinator.retention.removal import Remover
from coordinator.status.metrics import Metrics

log = structlog.get_logger()


class RetentionService:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        rosters: Rosters,
        intents: Intents,
        outcomes: Outcomes,
        metrics: Metrics,
    ) -> None:
        self._storage = storage
        self._rosters = rosters
        self._metrics = metrics
        self._peers = Peers(settings)
        self._warnings: dict[StoreName, list[str]] = {}
        self._making_room = asyncio.Lock()
        remover = Remover(storage.stores, intents, outcomes.catalog, metrics.observe_removal)
        bases = partial(pinned_bases, retention=settings.journal_retention)
        self.pruner = Pruner(remover, outcomes, bases, rosters.confirmed)
        self._named = NamedOperations(settings, storage, rosters, remover, intents, outcomes)

    async def apply_retention(self, round_: Round, only: StoreName | None = None) -> list[str]:
        """Prune after a scheduled round, in each store that got a good copy, or `only` in that one.

        Gives the errors of the stores that could not be pruned.
        """
        stores = {store for store in round_.protected_stores if only in (None, store)}
        if not stores:
            return []
        cluster = (await self._rosters.current()).cluster
        report = await self.pruner.prune(PruneRequest(scheduled=True), cluster, stores, round_.id)
        self._metrics.prune_errors.inc(len(report.errors))
        self._warnings |= dict.fromkeys(stores, report.warnings)
        self._metrics.retention_warnings.set(len({w for found in self._warnings.values() for w in found}))
        for warning in report.warnings:
            log.warning("retention found something that needs a look", detail=warning)
        return report.errors

    async def make_room(self, coming: Origin, shortage: Callable[[], Awaitable[int]]) -> None:
        """Remove from the local disk what retention would remove anyway, for a copy that does not fit."""
        async with self._making_room:
            decide = partial(plan_room, coming=coming, short=await shortage())
            cluster = self._rosters.last_seen().cluster
            await self.pruner.prune(PruneRequest(scheduled=True), cluster, ["local"], coming.round, decide)

    async def prune(self, request: PruneRequest) -> Report:
        roster = await self._rosters.current()
        for_peer = self._rosters.per_node and not request.fan_out
        # S3 is shared, so it falls to the instance that was asked first.
        stores: list[StoreName] = ["local"] if for_peer else list(self._storage.stores)
        theirs = request.model_copy(update={"fan_out": False})

        async def ask_peers() -> list[Report]:
            if not (request.fan_out and self._rosters.per_node):
                return []
            return await self._peers.ask_all(roster, lambda peer: peer.prune(theirs))

        ours, peers = await asyncio.gather(self.pruner.prune(request, roster.cluster, stores), ask_peers())
        self._metrics.prune_errors.inc(len(ours.errors))
        return Report.joined([ours, *peers])

    async def delete(self, name: str, store: StoreName | None = None, fan_out: bool = True) -> Report:
        return await self._named.delete(name, store, fan_out)

    async def hold(self, name: str, request: HoldRequest) -> Report:
        return await self._named.hold(name, request)

    async def release(self, name: str, fan_out: bool = True) -> Report:
        return await self._named.release(name, fan_out)
