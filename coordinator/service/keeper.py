"""Pruning, deleting, holding and releasing, here and on the peers."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

import structlog

from coordinator.backup import holds
from coordinator.backup.delete import Deleter
from coordinator.backup.intents import Intents
from coordinator.backup.outcomes import Outcomes
from coordinator.backup.prune import Pruner
from coordinator.backup.removal import Remover
from coordinator.backup.roster import Roster, Rosters
from coordinator.config.settings import Settings
from coordinator.journal.overview import pinned_bases
from coordinator.model import names
from coordinator.model.durations import parse_duration
from coordinator.model.errors import NotFoundError, UsageError
from coordinator.model.names import StoreKind
from coordinator.model.reports import HoldRequest, PruneRequest, Report
from coordinator.model.rounds import Round
from coordinator.service.client import ApiClient
from coordinator.service.metrics import Metrics
from coordinator.service.peers import Peers
from coordinator.service.storage import Storage
from coordinator.stores.base import Store

log = structlog.get_logger()


class Keeper:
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
        self._has_catalog = outcomes.catalog is not None
        self._metrics = metrics
        self._peers = Peers(settings)
        remover = Remover(storage.stores, intents, outcomes.catalog, metrics.observe_removal)
        bases = partial(pinned_bases, retention=settings.journal_retention)
        self._pruner = Pruner(remover, outcomes, storage.policies, bases)
        self._deleter = Deleter(remover, intents, outcomes, settings.node)

    async def apply_retention(self, round_: Round) -> None:
        """After a scheduled round, in each store to which it gave a good copy."""
        if stores := round_.protected_stores:
            cluster = (await self._rosters.current()).cluster
            report = await self._pruner.prune(PruneRequest(scheduled=True), cluster, stores, round_.id)
            self._metrics.prune_errors.inc(len(report.errors))
            self._metrics.retention_warnings.set(len(report.warnings))
            for warning in report.warnings:
                log.warning("retention found something that needs a look", detail=warning)

    async def prune(self, request: PruneRequest) -> Report:
        roster = await self._rosters.current()
        stores = [store.kind for store in self._stores(request.fan_out)]
        theirs = request.model_copy(update={"fan_out": False})
        ours, peers = await asyncio.gather(
            self._pruner.prune(request, roster.cluster, stores),
            self._ask_peers(request.fan_out, lambda peer: peer.prune(theirs), roster),
        )
        self._metrics.prune_errors.inc(len(ours.errors))
        return Report.joined([ours, *peers])

    async def delete(self, name: str, store: StoreKind | None = None, fan_out: bool = True) -> Report:
        name = names.check_snapshot_name(name)
        if store and store not in self._storage.stores:
            raise UsageError("there is no S3 store to delete from; set etcd-s3-bucket")
        for_peer, has_peers = self._is_for_peer(fan_out), self._rosters.per_node and fan_out
        kinds = [store] if store else list(self._storage.stores)
        if refusal := await self._deleter.refusal(name, kinds, for_peer=for_peer):
            return self._answer(name, [refusal])
        # Peers first: a hold that only the copy's node knows of protects the S3 copy too.
        peers = await self._ask_peers(fan_out, lambda peer: peer.delete(name, store, False))
        if any(peer.refused for peer in peers):
            return self._answer(name, peers)
        ours = await self._deleter.delete(name, kinds, for_peer=for_peer, has_peers=has_peers)
        return self._answer(name, [ours, *peers])

    async def hold(self, name: str, request: HoldRequest) -> Report:
        theirs, stores = request.model_copy(update={"fan_out": False}), self._stores(request.fan_out)
        duration = parse_duration(request.duration) if request.duration else None

        async def hold(exact: str) -> list[Report]:
            peers = await self._ask_peers(request.fan_out, lambda peer: peer.hold(exact, theirs))
            expected = any(peer.copies for peer in peers)
            return [await holds.hold(stores, exact, duration, expected=expected), *peers]

        return await self._in_either_form(name, request.fan_out, hold)

    async def release(self, name: str, fan_out: bool = True) -> Report:
        async def release(exact: str) -> list[Report]:
            peers = await self._ask_peers(fan_out, lambda peer: peer.release(exact, False))
            return [await holds.release(self._stores(fan_out), exact, self._rosters.node), *peers]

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
            raise NotFoundError(f"there is no snapshot named {name!r}; 'coordinator ls' shows the names")
        return report

    def _stores(self, fan_out: bool) -> list[Store]:
        """S3 is shared, so it falls to the instance that was asked first."""
        return [self._storage.local] if self._is_for_peer(fan_out) else list(self._storage.stores.values())

    def _is_for_peer(self, fan_out: bool) -> bool:
        return self._rosters.per_node and not fan_out

    async def _ask_peers(
        self, fan_out: bool, ask: Callable[[ApiClient], Awaitable[Report]], roster: Roster | None = None
    ) -> list[Report]:
        if not (fan_out and self._rosters.per_node):
            return []
        return await self._peers.ask_all(roster or await self._rosters.current(), ask)
