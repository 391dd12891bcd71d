"""The service: the HTTP API and the unattended work, from start to a clean stop."""

import asyncio
import contextlib
import gc
import logging
import socket
from collections.abc import AsyncIterator

import structlog
from aiohttp import web

from coordinator.config.settings import Settings
from coordinator.config.values import split_address
from coordinator.model.errors import UsageError, describe
from coordinator.recovery.identities import load_identities
from coordinator.runtime.memory import give_memory_back
from coordinator.runtime.tasks import background, on_stop_signal
from coordinator.service.core import Coordinator, open_coordinator
from coordinator.service.credentials import Certificate, Tokens, certificate_of
from coordinator.service.peers import require_reachable
from coordinator.service.presence import hold_state_directory
from coordinator.service.unattended import unattended
from coordinator.web.access import require_token
from coordinator.web.problems import MAX_BODY_BYTES, report_problems
from coordinator.web.routes import COORDINATOR, routes

log = structlog.get_logger()

_GIVE_BACK_SECONDS = 60


async def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. A second signal abandons running rounds at once."""
    tls = certificate_of(settings)
    if settings.identity_file:
        load_identities(settings.identity_file)  # A bad one should stop the start, not spoil the drills.
    signals: asyncio.Queue[None] = asyncio.Queue(2)
    with (
        on_stop_signal(lambda: None if signals.full() else signals.put_nowait(None)),
        hold_state_directory(settings) as private_socket,
    ):
        async with (
            open_coordinator(settings, serving=True) as coordinator,
            _listening(coordinator, private_socket, tls),
        ):
            gc.freeze()  # What start-up made stays, so no collection need stop the loop to look at it.
            async with unattended(coordinator), background(_stay_small()):
                await signals.get()
            log.info("stopping", running_rounds=coordinator.rounds.running)
            async with asyncio.TaskGroup() as group:
                ends = [group.create_task(end) for end in (coordinator.rounds.drain(), signals.get())]
                grace = settings.shutdown_grace.total_seconds()
                await asyncio.wait(ends, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
                for end in ends:
                    end.cancel()
            await coordinator.end_rounds()  # While callers can still be told how theirs ended.


async def _stay_small() -> None:
    while True:
        await asyncio.sleep(_GIVE_BACK_SECONDS)
        await asyncio.to_thread(give_memory_back)


@contextlib.asynccontextmanager
async def _listening(
    coordinator: Coordinator, private_socket: socket.socket, tls: Certificate | None
) -> AsyncIterator[None]:
    settings = coordinator.settings
    tokens = await asyncio.to_thread(Tokens, settings)
    if coordinator.rosters.per_node:
        await require_reachable(settings, coordinator.rosters)

    app = web.Application(
        middlewares=[report_problems, require_token(tokens)], client_max_size=MAX_BODY_BYTES
    )
    app[COORDINATOR] = coordinator
    app.add_routes(routes)
    # aiohttp logs a malformed request with a traceback and its bytes, which may hold a token.
    silent = logging.getLogger("aiohttp.server")
    silent.disabled = True
    runner = web.AppRunner(app, access_log=None, logger=silent, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, private_socket).start()
        host, port = split_address(settings.api_listen)
        try:
            await web.TCPSite(runner, host, port, ssl_context=tls.context if tls else None).start()
        except OSError as error:
            raise UsageError(
                f"api-listen: cannot listen on {settings.api_listen}: {describe(error)}; pick another"
            ) from None
        address = f"[{host}]" if ":" in host else host
        log.info(
            "listening",
            url=f"{'https' if tls else 'http'}://{address}:{runner.addresses[-1][1]}",
            node=settings.node,
            stores=",".join(coordinator.storage.stores),
            catalog="on" if coordinator.catalog else "off",
        )
        async with background(*([tls.follow()] if tls else [])):
            yield
    finally:
        await runner.cleanup()
