"""The service: the HTTP API and the unattended work, from start to a clean stop."""

import asyncio
import contextlib
import gc
import logging
import socket
from collections.abc import AsyncIterator, Callable
from typing import get_args

import structlog
from aiohttp import web

from coordinator.api.access import Certificate, Tokens, certificate_of, require_token
from coordinator.api.connections import ConnectionPool, DropReason, connection_limit, listening_sockets
from coordinator.api.handlers import HANDLERS, PARTS
from coordinator.api.in_process import open_coordinator
from coordinator.api.middleware import RequestLimits, report_problems
from coordinator.api.peers import require_reachable
from coordinator.api.routes import MAX_BODY_BYTES
from coordinator.app.background_jobs import background_jobs
from coordinator.app.coordinator import Coordinator
from coordinator.app.service_lock import hold_state_directory
from coordinator.app.supervisor import Supervisor
from coordinator.config.settings import Settings
from coordinator.config.values import split_address
from coordinator.core.errors import UsageError, describe
from coordinator.core.memory import give_memory_back
from coordinator.core.streams import never_wait_for_stderr
from coordinator.core.tasks import background, on_stop_signal
from coordinator.restore.decryption import load_identities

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
            lost = coordinator.metrics.counter("lost_log_lines", "Log lines that stderr did not take.")
            never_wait_for_stderr(lost.inc)
            gc.freeze()  # What start-up made stays, so no collection need stop the loop to look at it.
            memory = coordinator.jobs.supervised("memory", lambda: _stay_small(coordinator.jobs))
            async with background(memory), background_jobs(coordinator):
                await signals.get()
            log.info("stopping", running_rounds=coordinator.rounds.running)
            async with asyncio.TaskGroup() as group:
                ends = [group.create_task(end) for end in (coordinator.rounds.drain(), signals.get())]
                grace = settings.shutdown_grace.total_seconds()
                await asyncio.wait(ends, timeout=grace, return_when=asyncio.FIRST_COMPLETED)
                for end in ends:
                    end.cancel()
            await coordinator.end_rounds()  # While callers can still be told how theirs ended.


async def _stay_small(jobs: Supervisor) -> None:
    while True:
        await asyncio.sleep(_GIVE_BACK_SECONDS)
        await asyncio.to_thread(give_memory_back)
        jobs.succeeded("memory")


@contextlib.asynccontextmanager
async def _listening(
    coordinator: Coordinator, private_socket: socket.socket, tls: Certificate | None
) -> AsyncIterator[None]:
    settings = coordinator.settings
    tokens = await asyncio.to_thread(Tokens, settings)
    if coordinator.rosters.per_node:
        await require_reachable(settings, coordinator.rosters)

    # Each listener has its own pool, so that callers from the network cannot keep commands out.
    on_drop = _drop_counter(coordinator)
    public = ConnectionPool(connection_limit(share=1 / 4), on_drop)
    private = ConnectionPool(connection_limit(share=1 / 8), on_drop)
    connections = coordinator.metrics.gauge("api_connections", "Open connections to the API.")
    connections.set_function(lambda: len(public) + len(private))

    middlewares = RequestLimits([public, private]).around(report_problems, require_token(tokens))
    app = web.Application(middlewares=middlewares, client_max_size=MAX_BODY_BYTES)
    app[PARTS] = coordinator
    app.add_routes(HANDLERS)
    # aiohttp logs a malformed request with a traceback and its bytes, which may hold a token.
    silent = logging.getLogger("aiohttp.server")
    silent.disabled = True
    # `read_body` unpacks a body, after the token was checked, and `RequestLimits` discards an unread one.
    runner = web.AppRunner(
        app, access_log=None, logger=silent, shutdown_timeout=1, auto_decompress=False, lingering_time=0
    )
    await runner.setup()
    assert runner.server
    async with contextlib.AsyncExitStack() as stack:
        for close in (private.close, public.close, runner.cleanup):  # They run in the reverse order.
            stack.push_async_callback(close)
        host, port = split_address(settings.api_listen)
        try:
            listeners = await stack.enter_async_context(listening_sockets(host, port))
        except (OSError, UnicodeError) as error:
            raise UsageError(
                f"api-listen: cannot listen on {settings.api_listen}: {describe(error)}", "pick another"
            ) from None
        await stack.enter_async_context(private.accepting([private_socket], runner.server))
        await stack.enter_async_context(
            public.accepting(listeners, runner.server, tls.context if tls else None)
        )
        address = f"[{host}]" if ":" in host else host
        log.info(
            "listening",
            url=f"{'https' if tls else 'http'}://{address}:{listeners[-1].getsockname()[1]}",
            node=settings.node,
            stores=",".join(coordinator.storage.stores),
            catalog="on" if coordinator.catalog else "off",
        )
        if tls:
            jobs, name = coordinator.jobs, "certificate"
            renewal = jobs.supervised(name, lambda: tls.follow(on_success=lambda: jobs.succeeded(name)))
            await stack.enter_async_context(background(renewal))
        yield


def _drop_counter(coordinator: Coordinator) -> Callable[[DropReason], None]:
    dropped = coordinator.metrics.counter(
        "api_dropped_connections", "Connections that the API closed to stay within its limits.", "reason"
    )
    for reason in get_args(DropReason):
        dropped.labels(reason)
    return lambda reason: dropped.labels(reason).inc()
