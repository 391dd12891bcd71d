"""Accepting HTTP connections within limits on their number, their time and their bytes.

asyncio's own server accepts every caller, so silent ones could use up the file descriptors that saves
need. Here each accepted socket counts from before its TLS handshake until it is closed.
"""

import asyncio
import contextlib
import errno
import json
import resource
import socket
import ssl
import time
from asyncio.sslproto import SSLProtocol
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Literal, cast

import structlog
from aiohttp import web

from coordinator.api.routes import MAX_BODY_BYTES, PROBLEM_TYPE, problem_document
from coordinator.core.errors import describe
from coordinator.core.tasks import background, wait_for_event

log = structlog.get_logger()

DropReason = Literal["limit", "timeout", "idle", "oversized"]

MAX_CONNECTIONS = 256
HEADER_SECONDS = 10  # For the TLS handshake and a request's headers together.
IDLE_SECONDS = 40  # Longer than the 15 s for which our own client reuses a connection.
# A connection that has received this much gets no further request. That bounds what pipelining can queue.
REUSE_BYTES = 16 << 10
MAX_HEADER_BYTES = 32 << 10  # Headers up to this size are never refused for their sum.
_MAX_INPUT_BYTES = REUSE_BYTES + MAX_HEADER_BYTES + MAX_BODY_BYTES
# Reads are small, so that a request starts before its body can be taken for oversized headers.
_READ_BYTES = 8 << 10
_TLS_BUFFER_BYTES = 32 << 10
# How long a connection is safe from being dropped for a new one: time to send a request or read a reply.
_GRACE_SECONDS = 1
_AUTHORISED_GRACE_SECONDS = 5
_BACKLOG = 1024
_RETRY_SECONDS = 0.1


def connection_limit(share: float) -> int:
    """Return how many connections fit in that share of the process's limit on open files."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files == resource.RLIM_INFINITY:
        return MAX_CONNECTIONS
    return max(4, min(MAX_CONNECTIONS, int(files * share)))


@contextlib.asynccontextmanager
async def listening_sockets(host: str, port: int) -> AsyncIterator[list[socket.socket]]:
    """Listen on every address of the host."""
    found = await asyncio.get_running_loop().getaddrinfo(
        host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    with contextlib.ExitStack() as stack:
        sockets, refusals = [], []
        for family, _, _, _, address in dict.fromkeys(found):
            try:
                sockets.append(stack.enter_context(socket.create_server(address, family=family)))
            except OSError as error:
                if error.errno not in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL):  # As without IPv6.
                    raise
                refusals.append(error)
        if not sockets:
            raise refusals[0]
        yield sockets


class _SmallTls(SSLProtocol):
    """asyncio's TLS layer with smaller buffers. By default, a connection can hold almost 1 MiB."""

    max_size = _TLS_BUFFER_BYTES

    def __init__(self, above: "Connection", context: ssl.SSLContext, on_closed: Callable[[], None]) -> None:
        no_waiter: Any = None
        super().__init__(asyncio.get_running_loop(), above, context, no_waiter, server_side=True)
        self._on_closed = on_closed

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self._on_closed()  # The protocol above is not told of a handshake that failed.


class Connection(asyncio.BufferedProtocol):
    """Passes one caller's bytes to aiohttp, and drops the caller when it takes too long."""

    def __init__(self, pool: "ConnectionPool", accepted: socket.socket, http: web.RequestHandler) -> None:
        self.pool = pool
        self.http = http
        self.authorised = False
        self.dropped = False
        self.received = 0
        self._socket = accepted
        self._tcp: asyncio.Transport | None = None
        self._transport: asyncio.Transport | None = None  # The same, or the TLS layer above it.
        self._closed = asyncio.Event()
        self._no_request = asyncio.Event()
        self._discarding = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_reason: DropReason | None = None
        self._wait_for_request(HEADER_SECONDS, "timeout")

    @property
    def droppable_at(self) -> float | None:
        """The monotonic time from which the pool may drop this idle connection to make room for a new one.

        It is None while a request runs, and once the connection has been dropped.
        """
        if self.dropped or not self._no_request.is_set():
            return None
        return self._waiting_since + (_AUTHORISED_GRACE_SECONDS if self.authorised else _GRACE_SECONDS)

    async def run(self, tls: ssl.SSLContext | None) -> None:
        """Return once the socket is closed and its last request has ended."""
        loop = asyncio.get_running_loop()
        protocol = _SmallTls(self, tls, self._closed.set) if tls else self
        try:
            with contextlib.suppress(OSError):  # The caller has gone already.
                self._tcp, _ = await loop.connect_accepted_socket(lambda: protocol, self._socket)
                if self.dropped:
                    self.drop()
                await self._closed.wait()
                await self._no_request.wait()
        finally:
            self._cancel_timer()
            self._tcp = None  # It refers back to this object, and the collector runs seldom.

    @contextlib.contextmanager
    def running_request(self) -> Iterator[None]:
        """Keep the connection from being dropped while a handler works."""
        self._cancel_timer()
        self._no_request.clear()
        try:
            yield
        finally:
            self._wait_for_request(IDLE_SECONDS, "idle")

    async def discard_until_closed(self) -> None:
        """Discard what the caller still sends, until it closes the connection.

        Closing at once would reset the connection before the caller has read the reply.
        """
        self._finish_sending()
        await self._closed.wait()

    def drop(self, reason: DropReason | None = None) -> None:
        """Close the connection at once. If a reason is given, the metrics count the drop."""
        if self._closed.is_set():
            return
        if reason and not self.dropped:
            self.pool.on_drop(reason)
        self.dropped = True
        if self._tcp:
            self._tcp.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._waiting_since = time.monotonic()  # A TLS handshake may have used up the grace period.
        if limit_buffer := getattr(transport, "set_read_buffer_limits", None):
            limit_buffer(high=_TLS_BUFFER_BYTES)
        self.http.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tcp = self._transport = None
        self._closed.set()
        self._cancel_timer()
        self.http.connection_lost(exc)

    def pause_writing(self) -> None:
        self.http.pause_writing()

    def resume_writing(self) -> None:
        self.http.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.pool.buffer if self._discarding else self.pool.buffer[:_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if self._discarding:
            return
        if self._timer_reason == "idle":
            self._start_timer(HEADER_SECONDS, "timeout")
        self.received += nbytes
        self.http.data_received(bytes(self.pool.buffer[:nbytes]))
        if self.received > _MAX_INPUT_BYTES:
            self._discarding = True
            if self._no_request.is_set():
                self._refuse_headers()

    def _refuse_headers(self) -> None:
        self.pool.on_drop("oversized")
        self.http.close()
        detail = f"the headers are larger than {MAX_HEADER_BYTES >> 10} KiB; send fewer or shorter ones"
        body = json.dumps(problem_document(431, detail))
        if self._transport and not self._transport.is_closing():
            self._transport.write(
                f"HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Type: {PROBLEM_TYPE}\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()
            )
        self._finish_sending()

    def _finish_sending(self) -> None:
        self._discarding = True
        if self._transport and not self._transport.is_closing():
            self._start_timer(HEADER_SECONDS, "timeout")
            self._transport.resume_reading()
            if self._transport.can_write_eof():
                with contextlib.suppress(OSError):
                    self._transport.write_eof()

    def _wait_for_request(self, seconds: float, reason: DropReason) -> None:
        self._waiting_since = time.monotonic()
        self._no_request.set()
        self._start_timer(seconds, reason)

    def _start_timer(self, seconds: float, reason: DropReason) -> None:
        self._cancel_timer()
        if not self._closed.is_set():
            self._timer = asyncio.get_running_loop().call_later(seconds, self.drop, reason)
            self._timer_reason = reason

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self._timer_reason = None


class ConnectionPool:
    """Holds at most `limit` connections. When full, a new one replaces the oldest idle one."""

    def __init__(self, limit: int, on_drop: Callable[[DropReason], object]) -> None:
        self.limit = limit
        self.on_drop = on_drop
        self.authorised_requests = asyncio.Semaphore(self.busy_limit)
        self.buffer = memoryview(bytearray(256 << 10))  # Shared, since each read is passed on at once.
        self._open: dict[object, Connection] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._one_closed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._open)

    @property
    def busy_limit(self) -> int:
        """How many connections may be busy or kept for reuse. The rest stay free for new callers."""
        return self.limit - max(1, self.limit // 8)

    def connection_of(self, request: web.BaseRequest) -> Connection | None:
        return self._open.get(request.protocol)

    @contextlib.asynccontextmanager
    async def accepting(
        self, listeners: Sequence[socket.socket], server: web.Server, tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        """Accept callers during the block. Their connections stay open until `close`."""
        for listener in listeners:
            listener.setblocking(False)
            listener.listen(_BACKLOG)
        async with background(*(self._accept(listener, server, tls) for listener in listeners)):
            yield

    async def close(self) -> None:
        """Drop every connection, and give running requests a second to end."""
        for connection in self._open.values():
            connection.drop()
        if self._tasks:
            _, late = await asyncio.wait(self._tasks, timeout=1)
            for task in late:
                task.cancel()

    async def _accept(self, listener: socket.socket, server: web.Server, tls: ssl.SSLContext | None) -> None:
        failing = False
        while True:
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:
                if not failing:
                    log.warning("cannot accept a connection; retrying", error=describe(error))
                failing = True
                self._drop_oldest()
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            failing = False
            try:
                await self._make_room()
            except asyncio.CancelledError:
                accepted.close()
                raise
            connection = Connection(self, accepted, server())
            self._open[connection.http] = connection
            task = asyncio.create_task(self._run(connection, tls))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _run(self, connection: Connection, tls: ssl.SSLContext | None) -> None:
        try:
            await connection.run(tls)
        finally:
            del self._open[connection.http]
            self._one_closed.set()

    async def _make_room(self) -> None:
        while len(self._open) >= self.limit:
            self._one_closed.clear()
            self._drop_oldest()
            await wait_for_event(self._one_closed, _RETRY_SECONDS)

    def _drop_oldest(self) -> None:
        now = time.monotonic()
        due = {each: at for each in self._open.values() if (at := each.droppable_at) and at <= now}
        if due:
            min(due, key=due.__getitem__).drop("limit")
