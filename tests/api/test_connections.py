"""Callers that are silent, slow, many or large cannot stop the service or make it grow."""

import asyncio
import contextlib
import gzip
import json
import resource
import select
import socket
import ssl
import zlib
from collections import Counter

import pytest
from aiohttp import web
from pydantic import BaseModel
from structlog.testing import capture_logs

from coordinator.api.connections import Connection, ConnectionPool, listening_sockets
from coordinator.api.handlers import read_body
from coordinator.api.middleware import RequestLimits, report_problems
from coordinator.rig import network
from coordinator.rig.certificates import Authority
from tests.support import wait_until
from tests.support.metrics import metric
from tests.support.resource_limits import limited, open_files, peak_memory
from tests.support.services import coordinator_on, hyphenated, local_copies

MIB = 1 << 20
HEALTH = b"GET /healthz HTTP/1.1\r\nHost: x\r\n\r\n"


class Service:
    """A running coordinator with a limit on open files, with or without TLS."""

    def __init__(self, etcd, directory, *, tls=False, files=1024, **settings):
        self.process = process = coordinator_on(etcd, directory, **settings)
        self.host, _, port = process.settings["api-listen"].partition(":")
        self.port, self.tls = int(port), None
        if tls:
            identity = Authority(directory / "tls").issue("api", self.host)
            process.settings |= {"api-tls-cert": identity.cert, "api-tls-key": identity.key}
            self.tls = ssl.create_default_context(cafile=identity.ca)
        self.url = f"{'https' if tls else 'http'}://{self.host}:{port}"
        command = limited(process.command(), NOFILE=files)
        process.command = lambda: command
        process.ready = lambda: network.answers(f"{self.url}/readyz", self.tls)

    def request(self, method, path, body=None, **headers):
        headers = {"Authorization": f"Bearer {self.process.token}"} | hyphenated(headers)
        return network.request(method, self.url + path, body, headers=headers, tls=self.tls, timeout=60)

    def metric(self, name, **labels):
        return metric(self.request("GET", "/metrics").text, name, **labels)

    def connect(self):
        return socket.create_connection((self.host, self.port), timeout=60)

    def head(self, *headers, token=True, line="POST /v1/prune"):
        authorization = [f"Authorization: Bearer {self.process.token}"] if token else []
        return "\r\n".join([f"{line} HTTP/1.1", "Host: x", *authorization, *headers, "", ""]).encode()

    async def send(self, content):
        """The status of the first reply, or None if the connection was dropped before it."""
        writer = None
        try:
            reader, writer = await asyncio.open_connection(self.host, self.port, ssl=self.tls)
            reply = asyncio.create_task(reader.readline())
            with contextlib.suppress(OSError):
                for start in range(0, len(content), 64 << 10):
                    if writer.is_closing():
                        break
                    writer.write(content[start : start + (64 << 10)])
                    await writer.drain()
            line = await reply
            return int(line.split()[1]) if line else None
        except OSError:
            return None
        finally:
            if writer:
                writer.transport.abort()


@pytest.fixture
def start(make_etcd, tmp_path):
    """Starts a service. The test itself may open many files meanwhile."""
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(before[0], 2048), before[1]))
    with contextlib.ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, before)

        def started(**options):
            service = Service(make_etcd(size=1), tmp_path, **options)
            stack.enter_context(service.process)
            return service

        yield started


def read_to_end(connection):
    content = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(MIB):
            content += chunk
    return content


@pytest.mark.endurance
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_more_silent_connections_than_open_files_stop_neither_saves_nor_callers(start, tls):
    service = start(tls=tls, etcd_snapshot_schedule_cron="@every 1s", etcd_snapshot_retention=0)
    process = service.process
    with contextlib.ExitStack() as held:
        most_files = 0
        for _ in range(1100):
            held.enter_context(service.connect())
            most_files = max(most_files, open_files(process.pid))
        assert service.request("GET", "/healthz").status == 200
        assert service.request("POST", "/v1/snapshots", {"name": "asked"}).status == 201
        assert process.run("save", "--name", "command").returncode == 0
        copies = len(local_copies(process, "etcd-snapshot"))
        wait_until(lambda: len(local_copies(process, "etcd-snapshot")) >= copies + 2)
        assert most_files < 400
        assert service.metric("api_dropped_connections_total", reason="limit") > 0
        assert service.metric("api_dropped_connections_total") >= 1100 - 256
        assert service.metric("snapshot_failures_total") == 0
        assert process.stop() == 0
    assert "Traceback" not in process.log


@pytest.mark.endurance
def test_a_running_request_outlasts_a_flood_and_too_many_leave_room_for_probes(start):
    service = start(files=128)  # 32 connections, of which 28 may run requests.
    unfinished = service.head("Connection: close", "Content-Length: 2") + b"{"
    with contextlib.ExitStack() as held:
        waiting = [held.enter_context(service.connect()) for _ in range(32)]
        for connection in waiting:
            connection.sendall(unfinished)
        wait_until(lambda: len(select.select(waiting, [], [], 0)[0]) >= 4)  # Their 429.
        for _ in range(8):
            held.enter_context(service.connect())
        assert service.request("GET", "/healthz").status == 200
        for connection in waiting:
            with contextlib.suppress(OSError):
                connection.sendall(b"}")
        assert Counter(read_to_end(connection)[9:12] for connection in waiting) == {b"200": 28, b"429": 4}


@pytest.mark.endurance
def test_silent_slow_and_idle_connections_are_closed(start):
    service = start()
    with service.connect() as silent, service.connect() as slow, service.connect() as idle:
        for connection in (slow, idle):
            connection.sendall(HEALTH)
            reply = b""
            while not reply.endswith(b"ok\n"):
                reply += connection.recv(1000)
        slow.sendall(b"GET /healthz HTTP/1.1\r\nSlow: ")

        def is_closed_while_it_drips():
            with contextlib.suppress(OSError):
                slow.sendall(b"x")
                return False
            return True

        wait_until(is_closed_while_it_drips, interval=0.5)
        assert read_to_end(silent) == b""
        assert service.metric("api_dropped_connections_total", reason="timeout") == 2
        assert read_to_end(idle) == b""
        assert service.metric("api_dropped_connections_total", reason="idle") == 1


@pytest.mark.parametrize("turns", range(6))
async def test_a_caller_that_is_dropped_as_its_request_starts_is_no_unexpected_error(monkeypatch, turns):
    """The drop comes that many turns of the event loop after the headers, and before the body has ended."""

    def drop_after(connection, left):
        if left:
            asyncio.get_running_loop().call_soon(drop_after, connection, left - 1)
        else:
            connection.drop("limit")

    def receive_and_drop(connection, size, receive=Connection.buffer_updated):
        receive(connection, size)
        drop_after(connection, turns)

    @web.middleware
    async def any_token(request, handler):
        return await handler(request)

    @web.middleware
    async def watch(request, handler):
        replies.put_nowait(response := await handler(request))
        return response

    async def handler(request):
        await read_body(request, BaseModel)

    monkeypatch.setattr(Connection, "buffer_updated", receive_and_drop)
    pool, replies = ConnectionPool(4, lambda reason: None), asyncio.Queue()
    app = web.Application(middlewares=[watch, *RequestLimits([pool]).around(report_problems, any_token)])
    app.router.add_post("/", handler)
    runner = web.AppRunner(app)
    await runner.setup()
    async with listening_sockets("127.0.0.1", 0) as listeners, pool.accepting(listeners, runner.server):
        with socket.create_connection(listeners[0].getsockname()) as caller, capture_logs() as logs:
            caller.sendall(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\n{")
            reply = await replies.get()
    await pool.close()
    await runner.cleanup()
    assert (reply.status, logs) == (400, [])


def large_requests(service):
    """Requests of about 1 MiB on the wire or unpacked, and the replies that each may get."""
    body = b" " * MIB
    chunks = (b"4000\r\n" + body[:0x4000] + b"\r\n") * 64 + b"0\r\n\r\n"
    bomb = gzip.compress(body * 60)
    packed = ("Content-Encoding: gzip", f"Content-Length: {len(bomb)}")
    padding = [f"X-{number}: {'x' * 8000}" for number in range(120)]
    return {
        "length": (service.head(f"Content-Length: {MIB}") + body, {413}),
        "length, no token": (service.head(f"Content-Length: {MIB}", token=False) + body, {413}),
        "chunked": (service.head("Transfer-Encoding: chunked") + chunks, {413, 429}),
        "chunked, no token": (service.head("Transfer-Encoding: chunked", token=False) + chunks, {401}),
        "packed": (service.head(*packed) + bomb, {413, 429}),
        "packed, no token": (service.head(*packed, token=False) + bomb, {401}),
        "headers": (service.head(*padding, token=False), {431}),
        "pipelined": (service.head(*padding[:4], token=False) * 32, {401}),
    }


@pytest.mark.endurance
@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
async def test_500_callers_of_a_mebibyte_are_refused_in_little_memory(start, tls):
    service = start(tls=tls)
    before = peak_memory(service.process.pid)
    requests = large_requests(service)
    for kind in ("length", "chunked", "headers") if tls else ("length", "length", *requests):
        content, expected = requests[kind]
        allowed = 160 if kind in ("headers", "pipelined") else 80  # Unfinished headers wait in memory.
        statuses = set()
        # A slow caller is dropped for a newcomer, or after 10 s. On a busy machine this one process can
        # take longer than that for 500 TLS callers. Then none is answered, and the volley proves nothing.
        async with asyncio.timeout(120):
            while not statuses:
                statuses = set(await asyncio.gather(*(service.send(content) for _ in range(500)))) - {None}
                assert peak_memory(service.process.pid) - before < allowed, kind
        assert statuses <= expected, kind
    assert service.request("POST", "/v1/snapshots").status == 201
    assert "Traceback" not in service.process.log


@pytest.mark.endurance
async def test_large_requests_get_their_refusal_and_ordinary_ones_their_answer(start):
    service = start()
    for kind, (content, expected) in large_requests(service).items():
        assert await service.send(content) == min(expected), kind
    # This client reads only once it has sent everything.
    assert "64 KiB" in service.request("POST", "/v1/prune", b" " * 20 * MIB).json()["detail"]

    options = json.dumps({"dry_run": True}).encode().ljust(64 << 10)
    padding = {f"X_{number}": "x" * 8000 for number in range(4)}
    assert service.request("POST", "/v1/prune", options, **padding).status == 200
    for encoding, packed in (
        ("gzip", gzip.compress(options)),
        ("deflate", zlib.compress(options)),
        ("deflate", zlib.compress(options, wbits=-15)),
    ):
        assert service.request("POST", "/v1/prune", packed, Content_Encoding=encoding).status == 200
        assert service.request("POST", "/v1/prune", packed[:-5], Content_Encoding=encoding).status == 400

    with service.connect() as connection:
        connection.sendall(HEALTH * 50 + service.head("Connection: close", line="GET /healthz"))
        assert read_to_end(connection).count(b"200 OK") == 51
