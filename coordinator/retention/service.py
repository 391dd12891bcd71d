"""The entry point of retention: prune, delete, hold and release, on this node and on its peers.

With scope node, each etcd node runs an instance, and only that instance can reach the node's disk. The
instance that a user asks works on its own disk and on the shared stores. It passes the request on to its
peers with `fan_out` off, and each of them then works only on its own disk.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import structlog

from coordinator.catalog.writer import Catalog, with_records
from coordinator.config.repositories import StoreName, require_store
from coordinator.core import names
from coordinator.core.durations import parse_duration
from coordinator.core.errors import CoordinatorError, NotFoundError
from coordinator.repository.copies import sqlite_names
from coordinator.repository.ownership import Cluster
from coordinator.repository.pending import Intents
from coordinator.repository.repository import Repository
from coordinator.repository.sidecars import Origin
from coordinator.repository.storage import Storage
from coordinator.retention import holds
from coordinator.retention.delete import Deleter
from coordinator.retention.full_disk import plan_room
from coordinator.retention.kits import KitPruner
from coordinator.retention.models import HoldRequest, PruneRequest, Report, RetentionOperations, Verdict
from coordinator.retention.name_lookup import NameLookup
from coordinator.retention.policy import plan
from coordinator.retention.prune import JournalBases, Planner, Pruner
from coordinator.retention.removal import Remover

log = structlog.get_logger()

PeerCall = Callable[[RetentionOperations], Awaitable[Report]]


class MemberList(Protocol):
    """The cluster's members at one moment, of which retention reads only the cluster's identity."""

    @property
    def cluster(self) -> Cluster: ...


class MemberDiscovery(Protocol):
    """Tells retention which cluster it works for, and on which node."""

    node: str
    per_node: bool  # Whether each etcd node runs an instance of its own (scope node).

    async def current(self) -> MemberList:
        """Ask etcd and Kubernetes now. What does not answer is reported as it was last seen."""

    def last_seen(self) -> MemberList:
        """Return the last answer without waiting for a new one."""

    async def confirmed(self, cluster: Cluster) -> Cluster:
        """Add the revision and UID from a member with quorum, if one answers at once."""


class SavedRound(Protocol):
    """A scheduled round whose copies are stored, so that older ones may go."""

    id: str

    @property
    def protected_stores(self) -> Collection[StoreName]:
        """The stores that got at least one good copy."""


@dataclass(frozen=True)
class RetentionMetrics:
    """The callbacks through which retention updates its metrics."""

    observe_removal: Callable[[Verdict], None]
    add_prune_errors: Callable[[int], None]
    set_warning_count: Callable[[int], None]


class RetentionService:
    """Removes copies by policy or on request, and sets and releases the holds that prevent that."""

    def __init__(
        self,
        storage: Storage,
        members: MemberDiscovery,
        intents: Intents,
        catalog: Catalog | None,
        metrics: RetentionMetrics,
        *,
        ask_peers: Callable[[Any, PeerCall], Awaitable[list[Report]]],
        journal_bases: JournalBases,
        flush_suspect_notes: Callable[[StoreName], Awaitable[None]],
        kits: KitPruner | None = None,
    ) -> None:
        """Build the service from the stores and from callbacks into other packages.

        `ask_peers(members, call)` runs `call` against the coordinator on every other node, and returns their
        reports. `members` is a result of `MemberDiscovery.current`. `journal_bases` returns the copies in a
        store that the journal needs as base snapshots, as reasons by name. `flush_suspect_notes` writes a
        store's queued suspect notes or raises, so that no suspect copy counts as good in a prune.
        Without `kits`, no recovery kit is ever removed.
        """
        self._storage = storage
        self._members = members
        self._catalog = catalog
        self._metrics = metrics
        self._call_peers = ask_peers
        self.kits = kits
        self._warnings: dict[StoreName, list[str]] = {}
        self._making_room = asyncio.Lock()
        # Each is told what a hold or a release did on this node. None may block or raise.
        self.after_hold: list[Callable[[list[Verdict]], None]] = []
        self.remover = Remover(storage.stores, intents, catalog, metrics.observe_removal)
        self._pruner = Pruner(self.remover, catalog, journal_bases, members.confirmed, flush_suspect_notes)
        self._lookup = NameLookup(storage.local, self._cluster)
        self._deleter = Deleter(self.remover, intents, catalog, members.node, self._lookup)

    async def apply_retention(
        self, round_: SavedRound, only: StoreName | None = None, decide: Planner = plan
    ) -> list[str]:
        """Prune after a scheduled round, in each store that got a good copy, or `only` in that one.

        `decide` makes each store's plan. Returns the errors of the stores that could not be pruned.
        """
        stores = {store for store in round_.protected_stores if only in (None, store)}
        if not stores:
            return []
        report = await self._pruner.prune(
            PruneRequest(scheduled=True), await self._cluster(), stores, round_.id, decide
        )
        self._metrics.add_prune_errors(len(report.errors))
        if self.kits:  # In a job of its own, since it asks every store.
            self.kits.due.set()
        self._warnings |= dict.fromkeys(stores, report.warnings)
        self._metrics.set_warning_count(len({w for found in self._warnings.values() for w in found}))
        for warning in report.warnings:
            log.warning("retention found something that needs a look", detail=warning)
        return report.errors

    async def make_room(self, coming: Origin, shortage: Callable[[], Awaitable[int]]) -> None:
        """Free space on the local disk for a copy that does not fit, as `full_disk.plan_room` allows.

        `coming` describes that copy, and `shortage` measures how many bytes are missing.
        """
        async with self._making_room:
            decide = partial(plan_room, coming=coming, short=await shortage())
            cluster, stores = self._members.last_seen().cluster, [self._storage.local.name]
            await self._pruner.prune(PruneRequest(scheduled=True), cluster, stores, coming.round, decide)

    async def prune(self, request: PruneRequest) -> Report:
        """Apply retention now, because a user or a peer asks for it."""
        members = await self._members.current()
        stores = [store.name for store in self._stores(request.fan_out)]
        forwarded = request.model_copy(update={"fan_out": False})
        ours, peers = await asyncio.gather(
            self._pruner.prune(request, members.cluster, stores),
            self._ask_peers(request.fan_out, lambda peer: peer.prune(forwarded), members),
        )
        reports = [ours, *peers]
        if self.kits:
            going = {c.location for one in reports for c in one.copies if c.action == "would-remove"}
            kits = await self.kits.prune(self._stores(request.fan_out), dry_run=request.dry_run, going=going)
            reports[0] = ours = Report.joined([ours, kits])
        self._metrics.add_prune_errors(len(ours.errors))
        return Report.joined(reports)

    async def delete(self, name: str, store: StoreName | None = None, fan_out: bool = True) -> Report:
        """Delete a snapshot from one store or from all. If it is held, nothing is deleted."""
        name = names.check_snapshot_name(name)
        require_store(store, self._storage.stores)
        for_peer, has_peers = self._is_for_peer(fan_out), self._members.per_node and fan_out
        if refusal := await self._deleter.refusal(name, store, for_peer=for_peer):
            return self._reply(name, [refusal])
        # Peers first: a hold that only the copy's node knows of protects the shared copies too.
        peers = await self._ask_peers(fan_out, lambda peer: peer.delete(name, store, False))
        if any(peer.refused for peer in peers):
            return self._reply(name, peers)
        ours = await self._deleter.delete(
            name, store, for_peer=for_peer, has_peers=has_peers, on_peers=Report.joined(peers)
        )
        return self._reply(name, [ours, *peers])

    async def hold(self, name: str, request: HoldRequest) -> Report:
        """Protect a snapshot's copies against all removal, for a time or until they are released."""
        forwarded, stores = request.model_copy(update={"fan_out": False}), self._stores(request.fan_out)
        duration = parse_duration(request.duration) if request.duration else None

        async def hold(exact: str) -> list[Report]:
            peers = await self._ask_peers(request.fan_out, lambda peer: peer.hold(exact, forwarded))
            expected = any(copy.action == "held" for peer in peers for copy in peer.copies)
            named = await self._lookup.named(exact, Report.joined(peers).snapshot)
            ours = await holds.hold(stores, exact, duration, expected=expected, named=named)
            return [self._observed(ours), *peers]

        return await self._with_or_without_suffixes(name, request.fan_out, hold)

    async def release(self, name: str, fan_out: bool = True) -> Report:
        """End the holds on a snapshot's copies."""

        async def release(exact: str) -> list[Report]:
            peers = await self._ask_peers(fan_out, lambda peer: peer.release(exact, False))
            named = await self._lookup.named(exact, Report.joined(peers).snapshot)
            ours = await holds.release(self._stores(fan_out), exact, self._members.node, named)
            return [self._observed(ours), *peers]

        return await self._with_or_without_suffixes(name, fan_out, release)

    def _observed(self, report: Report) -> Report:
        for observe in self.after_hold:
            observe(report.copies)
        return report

    async def _with_or_without_suffixes(
        self, name: str, fan_out: bool, act: Callable[[str], Awaitable[list[Report]]]
    ) -> Report:
        """Run `act` on the name as given and, if that finds no copy, again with `.zip` or `.sqlite` added.

        A forwarded request (`fan_out` false) gets no second try. The coordinator that the user asked chooses
        the name, so that all nodes act on the same snapshot.
        """
        name = names.check_snapshot_name(name)
        if not fan_out:
            return self._reply(name, await act(name))
        zipped = [] if names.is_compressed(name) else [names.with_zip_suffix(name)]
        fuller_names = [*zipped, *sqlite_names(name)]
        # A first try would wait for any store that hangs.
        if (here := await self._first_here([name, *fuller_names])) != name:
            return self._reply(name, await act(here))
        reports = await act(name)
        has_failed = any(report.errors for report in reports)
        for fuller in zipped if has_failed else fuller_names:
            if not any(report.copies for report in reports):
                others = await act(fuller)
                reports = others if any(report.copies for report in others) else reports
        return self._reply(name, reports)

    async def _first_here(self, forms: list[str]) -> str:
        """Return the first of these names that this node's disk has a copy of, or else the very first."""
        with contextlib.suppress(CoordinatorError):  # The work on the local store reports it.
            for form in forms:
                if await self._storage.local.stat(form):
                    return form
        return forms[0]

    def _reply(self, name: str, reports: list[Report]) -> Report:
        """Join the nodes' reports. Raises `NotFoundError` if none of them knows the name."""
        # A hold or a refusal leaves no record to write.
        report = Report.joined(
            [Report(catalog="published" if with_records(self._catalog) else "off"), *reports]
        )
        if not (report.copies or report.errors):
            raise NotFoundError(f"there is no snapshot named {name!r}", "'coordinator ls' shows the names")
        return report

    async def _cluster(self) -> Cluster:
        return (await self._members.current()).cluster

    def _stores(self, fan_out: bool) -> list[Repository]:
        """Return the stores to work on: all of them, or only the local one for a forwarded request.

        The coordinator that forwarded the request handles the shared stores.
        """
        return [self._storage.local] if self._is_for_peer(fan_out) else list(self._storage.stores.values())

    def _is_for_peer(self, fan_out: bool) -> bool:
        """Whether the request was forwarded by the coordinator on another node: scope node, `fan_out` off."""
        return self._members.per_node and not fan_out

    async def _ask_peers(
        self, fan_out: bool, call: PeerCall, members: MemberList | None = None
    ) -> list[Report]:
        if not (fan_out and self._members.per_node):
            return []
        return await self._call_peers(members or await self._members.current(), call)
