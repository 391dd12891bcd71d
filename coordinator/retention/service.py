"""Pruning, deleting, holding and releasing, here and on the peers."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from coordinator.api.client import ApiClient
from coordinator.api.peers import Peers
from coordinator.backup.members.roster import Rosters
from coordinator.backup.models import Round
from coordinator.backup.outcomes import Outcomes
from coordinator.config.repositories import StoreName
from coordinator.config.settings import Settings
from coordinator.core import names
from coordinator.core.durations import parse_duration
from coordinator.core.errors import NotFoundError, UsageError
from coordinator.journal.overview import pinned_bases
from coordinator.repository.ownership import Cluster
from coordinator.repository.pending import Intents
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Origin
from coordinator.repository.storage import Storage
from coordinator.retention import holds
from coordinator.retention.counterparts import Counterparts
from coordinator.retention.delete import Deleter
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


class NamedOperations:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        rosters: Rosters,
        remover: Remover,
        intents: Intents,
        outcomes: Outcomes,
    ) -> None:
        self._storage = storage
        self._rosters = rosters
        self._has_catalog = outcomes.catalog is not None
        self._peers = Peers(settings)
        self._counterparts = Counterparts(storage.local, self._cluster)
        self._deleter = Deleter(remover, intents, outcomes, settings.node, self._counterparts)

    async def delete(self, name: str, store: StoreName | None = None, fan_out: bool = True) -> Report:
        name = names.check_snapshot_name(name)
        if store and store not in self._storage.stores:
            raise UsageError("there is no S3 store to delete from", "set etcd-s3-bucket")
        for_peer, has_peers = self._is_for_peer(fan_out), self._rosters.per_node and fan_out
        kinds = [store] if store else list(self._storage.stores)
        if refusal := await self._deleter.refusal(name, kinds, for_peer=for_peer):
            return self._answer(name, [refusal])
        # Peers first: a hold that only the copy's node knows of protects the S3 copy too.
        peers = await self._ask_peers(fan_out, lambda peer: peer.delete(name, store, False))
        if any(peer.refused for peer in peers):
            return self._answer(name, peers)
        ours = await self._deleter.delete(
            name, kinds, for_peer=for_peer, has_peers=has_peers, on_peers=Report.joined(peers)
        )
        return self._answer(name, [ours, *peers])

    async def hold(self, name: str, request: HoldRequest) -> Report:
        theirs, stores = request.model_copy(update={"fan_out": False}), self._stores(request.fan_out)
        duration = parse_duration(request.duration) if request.duration else None

        async def hold(exact: str) -> list[Report]:
            peers = await self._ask_peers(request.fan_out, lambda peer: peer.hold(exact, theirs))
            expected = any(copy.action == "held" for peer in peers for copy in peer.copies)
            named = await self._counterparts.named(exact, Report.joined(peers).snapshot)
            return [await holds.hold(stores, exact, duration, expected=expected, named=named), *peers]

        return await self._in_either_form(name, request.fan_out, hold)

    async def release(self, name: str, fan_out: bool = True) -> Report:
        async def release(exact: str) -> list[Report]:
            peers = await self._ask_peers(fan_out, lambda peer: peer.release(exact, False))
            named = await self._counterparts.named(exact, Report.joined(peers).snapshot)
            return [await holds.release(self._stores(fan_out), exact, self._rosters.node, named), *peers]

        return await self._in_either_form(name, fan_out, release)

    async def _in_either_form(
        self, name: str, fan_out: bool, act: Callable[[str], Awaitable[list[Report]]]
    ) -> Report:
        """`.zip` may be left out. A peer takes the name as given, so that all act on the same snapshot."""
        reports = await act(name := names.check_snapshot_name(name))
        if fan_out and not (names.is_compressed(name) or any(report.copies for report in reports)):
            zipped = await act(names.other_form(name))
            reports = zipped if any(report.copies for report in zipped) else reports
        return self._answer(name, reports)

    def _answer(self, name: str, reports: list[Report]) -> Report:
        # A hold or a refusal leaves no record to write.
        report = Report.joined([Report(catalog="published" if self._has_catalog else "off"), *reports])
        if not (report.copies or report.errors):
            raise NotFoundError(f"there is no snapshot named {name!r}", "'coordinator ls' shows the names")
        return report

    async def _cluster(self) -> Cluster:
        return (await self._rosters.current()).cluster

    def _stores(self, fan_out: bool) -> list[Repository]:
        """S3 is shared, so it falls to the instance that was asked first."""
        return [self._storage.local] if self._is_for_peer(fan_out) else list(self._storage.stores.values())

    def _is_for_peer(self, fan_out: bool) -> bool:
        return self._rosters.per_node and not fan_out

    async def _ask_peers(self, fan_out: bool, ask: Callable[[ApiClient], Awaitable[Report]]) -> list[Report]:
        if not (fan_out and self._rosters.per_node):
            return []
        return await self._peers.ask_all(await self._rosters.current(), ask)
