"""The parts, put together from the settings. `serve` runs one of these; other commands, one for a moment."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial

import structlog

from coordinator.app.peer_client import PeerClient
from coordinator.app.round_wiring import build_backup
from coordinator.app.settings_reload import SettingsReloader
from coordinator.app.supervisor import Supervisor
from coordinator.backup.members.roster import Rosters
from coordinator.backup.models import Round, SaveRequest
from coordinator.backup.round_log import RoundLog
from coordinator.catalog.kube_client import CatalogApi
from coordinator.catalog.reconciler import Reconciler
from coordinator.catalog.scope import RecordScope
from coordinator.catalog.writer import Catalog
from coordinator.config.settings import Settings
from coordinator.core.errors import UsageError
from coordinator.core.scheduler import Clock
from coordinator.core.tasks import background
from coordinator.core.timeouts import Timeouts
from coordinator.datastores.etcd.cluster import EtcdCluster
from coordinator.journal.segment_store import pinned_bases
from coordinator.journal.service import JournalService
from coordinator.kube.api import KubeApi, open_api
from coordinator.kube.facts import ClusterFacts
from coordinator.repository.pending import Intents
from coordinator.repository.repository import Repository
from coordinator.repository.storage import Storage, open_storage
from coordinator.retention.service import RetentionMetrics, RetentionService
from coordinator.status.heartbeat import Heartbeat
from coordinator.status.key_proof import key_reasons
from coordinator.status.listing import Listing, list_snapshots
from coordinator.status.metrics import Metrics
from coordinator.status.service import ReasonSource, StatusService

log = structlog.get_logger()

ABANDON_SECONDS = 8.0  # Longer than an upload may take to abort, so that its failure gets a record.
FLUSH_SECONDS = 5.0


class Coordinator:
    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        kube: KubeApi | None,
        peers: PeerClient,
        history: RoundLog,
        timeouts: Timeouts,
        clock: Clock,
        *,
        serving: bool,
    ) -> None:
        self.settings, self.timeouts, self.clock = settings, timeouts, clock
        self.storage, self.peers = storage, peers
        self.metrics = Metrics()
        self.jobs = Supervisor(self.metrics)
        loop = asyncio.get_running_loop()
        self.metrics.tasks.set_function(lambda: len(asyncio.all_tasks(loop)))
        self.etcd = EtcdCluster.of(settings, timeouts)
        self.facts: ClusterFacts | None = None
        self.catalog: Catalog | None = None
        self.reconciler: Reconciler | None = None
        if kube:
            self.facts = ClusterFacts(kube, settings.distribution)
            api = CatalogApi(kube, settings.distribution, settings.node)
            scope = RecordScope(storage.stores, settings.node, self.facts)
            self.catalog = Catalog(api, scope, self.metrics.catalog_errors.inc)
            self.reconciler = Reconciler(self.catalog, self.facts)
            queue = self.catalog.queue
            self.metrics.queue_depth.set_function(lambda: queue.depth)
        self.rosters = Rosters(self.etcd, self.facts, settings.node, per_node=settings.scope == "node")
        self.intents = Intents(settings.state_directory, storage.local)
        self.keeper = RetentionService(
            storage,
            self.rosters,
            self.intents,
            self.catalog,
            RetentionMetrics(
                self.metrics.observe_removal,
                self.metrics.prune_errors.inc,
                self.metrics.retention_warnings.set,
            ),
            ask_peers=peers.ask_all,
            journal_bases=partial(pinned_bases, retention=settings.journal_retention),
            flush_suspect_notes=lambda store: self.rounds.notes.flush(store),
        )
        self.heartbeat = Heartbeat(
            settings,
            self.metrics.heartbeat_failures.inc,
            supervise=partial(self.jobs.supervised, "heartbeat"),
            report_success=partial(self.jobs.succeeded, "heartbeat"),
            report_error=partial(self.jobs.failed, "heartbeat"),
            timeouts=timeouts,
        )
        self.rotation = SettingsReloader(settings, storage, self.jobs)
        self.rounds, self.late = build_backup(
            settings,
            storage,
            self.etcd,
            self.rosters,
            self.intents,
            self.catalog,
            self.metrics,
            peers,
            self.keeper,
            history,
            timeouts,
            reload_settings=self.rotation.refresh,
            heartbeat=self.heartbeat.after,
            serving=serving,
        )
        self.metrics.pending_uploads.set_function(lambda: self.late.pending_uploads)
        self.metrics.running_rounds.set_function(lambda: self.rounds.running)
        # A part that can know of something in the way of a restore adds its source of status reasons here.
        reason_sources: list[ReasonSource] = [
            *(partial(key_reasons, store) for store in storage.stores.values()),
            self.late.reasons,
            self.rotation.reasons,
            self.rounds.members.reasons,
            self.rounds.notes.reasons,
        ]
        self.status = StatusService(
            settings,
            storage,
            self.rosters,
            self.rounds,
            self.late,
            reason_sources,
            self.jobs.reasons,
            timeouts,
            clock,
        )
        self.journal = JournalService(
            settings=settings,
            storage=storage,
            etcd=self.etcd,
            rosters=self.rosters,
            rounds=self.rounds,
            metrics=self.metrics,
            timeouts=timeouts,
            clock=clock,
            known_suspects=self.rounds.members.known_suspects,
            apply_retention=self.keeper.apply_retention,
            pending_uploads=lambda: self.late.pending_uploads,
            peer_can_write=peers.can_write_journal,
            present_lineage=self.status.present_lineage,
            reported=self.jobs.reported,
            clear_errors=self.jobs.succeeded,
        )

    async def start_round(self, request: SaveRequest, key: str = "") -> Round:
        return await self.rounds.start(request, key=key)

    async def get_round(self, round_id: str, wait: float) -> Round:
        return await self.rounds.get(round_id, wait)

    async def listing(self) -> Listing:
        return await list_snapshots(self.storage, self.settings.distribution)

    def abandon(self) -> None:
        """End running saves now. They report their failure and leave nothing behind."""
        self.rounds.abandon()

    async def end_rounds(self) -> None:
        self.abandon()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.rounds.drain(), ABANDON_SECONDS)
        await self.rounds.cancel()

    async def finish(self) -> None:
        """Abandon what still runs, and write what the catalog is owed."""
        await self.end_rounds()
        if self.catalog:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.catalog.queue.flush(), FLUSH_SECONDS)
            if unwritten := self.catalog.queue.depth:
                log.warning(
                    "catalog writes are left undone; 'serve' records copies when it starts", count=unwritten
                )


@contextlib.asynccontextmanager
async def assemble(
    settings: Settings,
    peers: PeerClient,
    *,
    serving: bool,
    make_state: bool,
    timeouts: Timeouts,
    clock: Clock,
    extra: Sequence[Repository] = (),
) -> AsyncIterator[Coordinator]:
    """Bad settings raise here. Servers that are down do not: nothing is asked of them yet."""
    async with contextlib.AsyncExitStack() as stack:
        storage = await stack.enter_async_context(open_storage(settings, make_state=make_state, extra=extra))
        kube = None
        if settings.catalog == "on" and not settings.has_catalog:
            raise UsageError("catalog is on, but there are no Kubernetes credentials", "set kubeconfig")
        if settings.has_catalog:
            kube = await stack.enter_async_context(open_api(settings.kubeconfig, timeouts))
        history = RoundLog(settings.state_directory / "rounds" if serving else None)
        await history.load()
        coordinator = Coordinator(settings, storage, kube, peers, history, timeouts, clock, serving=serving)
        await coordinator.etcd.credentials()
        await asyncio.to_thread(settings.secret, "token")
        supervised = coordinator.jobs.supervised
        if coordinator.catalog:
            await stack.enter_async_context(background(supervised("catalog", coordinator.catalog.queue.run)))
        await stack.enter_async_context(coordinator.heartbeat.running())
        if serving:
            await stack.enter_async_context(background(supervised("rotation", coordinator.rotation.run)))
        stack.push_async_callback(coordinator.finish)
        yield coordinator
