"""Opens what a coordinator needs, builds it, and runs the jobs that even a single command has."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import partial

from coordinator.app.coordinator import Coordinator
from coordinator.app.gate_wiring import attach_gate
from coordinator.app.ledger_wiring import recording
from coordinator.app.notification_wiring import notifying
from coordinator.app.peer_client import PeerClient
from coordinator.app.settings_reload import RELOAD_JOB
from coordinator.backup.round_log import RoundLog
from coordinator.config.settings import Settings
from coordinator.core.errors import UsageError
from coordinator.core.scheduler import Clock
from coordinator.core.tasks import background
from coordinator.core.timeouts import Timeouts
from coordinator.kube.api import open_api
from coordinator.repository.repository import Repository
from coordinator.repository.storage import open_storage


@contextlib.asynccontextmanager
async def assemble(
    settings: Settings,
    peers: PeerClient,
    serving: bool,
    make_state: bool,
    timeouts: Timeouts,
    clock: Clock,
    extra: Sequence[Repository],
) -> AsyncIterator[Coordinator]:
    """Open the stores and the Kubernetes client, and yield a `Coordinator` that uses them.

    During the block it runs the jobs that even a single command needs: the catalog's writer, the heartbeat,
    the ledger and the notifications. `peers` calls the coordinators on other nodes.
    `api.in_process.open_coordinator` explains the other options.
    """
    async with contextlib.AsyncExitStack() as stack:
        storage = await stack.enter_async_context(open_storage(settings, make_state=make_state, extra=extra))
        kube = None
        if settings.catalog == "on" and not settings.has_catalog:
            raise UsageError("catalog is on, but there are no Kubernetes credentials", "set kubeconfig")
        if settings.has_catalog:
            kube = await stack.enter_async_context(open_api(settings.kubeconfig, timeouts))
        round_log = RoundLog(settings.state_directory / "rounds" if serving else None)
        await round_log.load()
        coordinator = Coordinator(settings, storage, kube, peers, round_log, timeouts, clock, serving=serving)
        # Read the credentials now, so that unusable ones stop the start.
        if not (serving and await coordinator.watch.start()):
            await coordinator.datastore.check_settings()
        await asyncio.to_thread(settings.secret, "token")
        supervised = coordinator.supervisor.supervised
        if coordinator.catalog:
            await stack.enter_async_context(background(supervised("catalog", coordinator.catalog.queue.run)))
        await stack.enter_async_context(coordinator.heartbeat.running())
        await stack.enter_async_context(recording(coordinator, serving=serving))
        await stack.enter_async_context(notifying(coordinator, serving=serving))
        attach_gate(coordinator)
        if serving:
            reload = partial(coordinator.reloader.run, also=coordinator.watch.look)
            await stack.enter_async_context(background(supervised(RELOAD_JOB, reload)))
        stack.push_async_callback(coordinator.finish)
        yield coordinator
