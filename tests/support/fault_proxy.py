"""An HTTP proxy with switchable faults, in front of S3 or any other plain-HTTP server.

    with FaultProxy(minio.url) as proxy:          # Point the client at proxy.endpoint or proxy.url.
        proxy.answer(503, "SlowDown", when=lambda r: r.method == "PUT", times=2)
        hold = proxy.hold(when=lambda r: "uploadId" in r.query, response=True)
        ...
        wait_until(lambda: hold.hits)
        hold.release()

Requests pass unchanged, Host included, so signatures hold. The oldest matching fault applies.

The ledger is written in the background, at moments that no test chooses. So its requests are listed apart, in
`ledger_requests`. Lasting faults apply to them, but they count as no `hits` and use up no `times`.
"""

import asyncio
import re
import threading
from dataclasses import dataclass, field, replace
from urllib.parse import parse_qsl, unquote, urlsplit

from coordinator.repository.ledger_entries import PREFIX as LEDGER_PREFIX
from tests.support.tcp_proxy import TcpProxy

BLOCK = 1 << 16
_SNAPSHOT = re.compile(r"-\d{9,11}(\.zip)?(\.age)?$")


@dataclass
class Request:
    """An HTTP request as the proxy saw it."""

    method: str
    path: str  # Decoded, without the query.
    query: dict[str, str]
    headers: dict[str, str]  # Names in lower case.
    status: int | None = None  # Until there is an answer.


@dataclass
class Fault:
    """One active fault. `hits` counts the requests that it has applied to."""

    kind: str
    when: object = None
    times: int | None = None
    response: bool = False
    status: int = 0
    code: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    seconds: float = 0
    bytes_per_second: float | None = None
    offset: int = 0
    in_transit: bool = False
    hits: int = 0  # Requests that have reached the fault.
    _claimed: int = 0
    _released: threading.Event = field(default_factory=threading.Event)

    def release(self):
        """End the fault, and let what it holds go on."""
        self._released.set()

    def claims(self, request):
        spent = self._released.is_set() or self._claimed == self.times
        if spent or (self.when and not self.when(request)):
            return False
        self._claimed += 1
        return True

    async def strike(self):
        self.hits += 1
        if self.kind == "reset":
            raise ConnectionResetError
        await asyncio.sleep(self.seconds)
        while self.kind in ("hold", "stall") and not self._released.is_set():
            await asyncio.sleep(0.01)


class FaultProxy(TcpProxy):
    """Relays HTTP requests to one server, and injects faults.

    A fault applies to requests for which `when(request)` is true (default: all), at most `times` times.
    """

    def __init__(self, target):
        super().__init__(target)
        self.requests, self.ledger_requests = [], []
        self._faults = []
        self._cdn = False

    def refuse(self):
        """Refuse connections until `clear`."""
        self.cut()

    def answer(self, status, code="InternalError", when=None, *, times=None, response=False, headers=None):
        """Answer with an S3 error. With `response`, the server carries the request out first."""
        return self._add(Fault("answer", when, times, response, status, code, headers or {}))

    def reset(self, when=None, *, times=None, response=False):
        """Reset the connection. With `response`, the server carries the request out first."""
        return self._add(Fault("reset", when, times, response))

    def hold(self, when=None, *, times=None, response=False):
        """Keep the request, or with `response` its answer, until `release`."""
        return self._add(Fault("hold", when, times, response))

    def stall(self, when=None, *, times=None):
        """Neither read the body nor answer, until `release`."""
        return self._add(Fault("stall", when, times))

    def slow(self, seconds=0, when=None, *, times=None, bytes_per_second=None):
        """Delay the request, and limit the rate of its body and of the answer's."""
        return self._add(Fault("slow", when, times, seconds=seconds, bytes_per_second=bytes_per_second))

    def flip(self, when=None, *, times=None, offset=9000, in_transit=False):
        """Flip one bit in what is read. Default: in every read of a snapshot, but not of sidecars or notes.

        `offset` counts from the object's start, so a ranged read gets the same wrong byte. With `in_transit`
        it counts from the start of each answer. Only answers that were changed count as hits.
        """
        return self._add(Fault("flip", when or reads_snapshot, times, offset=offset, in_transit=in_transit))

    def act_as_cdn(self):
        """For names that end in .zip, turn HEAD into GET and drop Range and If-Match, as caches do."""
        self._cdn = True

    def clear(self):
        """End every fault."""
        for fault in self._faults:
            fault.release()
        self._faults = []
        self._cdn = False
        self.restore()

    def _add(self, fault):
        self._faults.append(fault)
        return fault

    async def _serve(self, reader, writer):
        while True:
            head, line, headers = await _read_head(reader)
            method, target, _ = line.split(" ")
            url = urlsplit(target)
            request = Request(method, unquote(url.path), dict(parse_qsl(url.query, True)), headers)
            if LEDGER_PREFIX in request.path + request.query.get("prefix", ""):
                self.ledger_requests.append(request)
                faults = [replace(fault) for fault in self._faults if fault.times is None]
            else:
                self.requests.append(request)
                faults = self._faults
            fault = next((fault for fault in faults if fault.claims(request)), None)
            if not await self._exchange(request, head, fault, reader, writer):
                return

    async def _exchange(self, request, head, fault, reader, writer):
        """Returns whether the connection can carry another request."""
        rate = fault.bytes_per_second if fault else None
        stalls = fault is not None and fault.kind == "stall"
        if stalls:
            await fault.strike()
        if request.headers.get("expect", "").lower() == "100-continue":
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await _read_body(reader, request.headers, rate)
        flips = fault is not None and fault.kind == "flip"
        if fault and not fault.response and not stalls and not flips:
            await fault.strike()
        if fault and fault.kind == "answer" and not fault.response:
            status, answer, reusable = _error(request, fault)
        elif self._cdn and request.method in ("GET", "HEAD") and request.path.endswith(".zip"):
            status, answer, reusable = await self._forward_as_cdn(request, head)
        else:
            status, answer, reusable = await self._forward(request, head + body)
        if fault and fault.response:
            await fault.strike()
            if fault.kind == "answer":
                status, answer, reusable = _error(request, fault)
        if flips and status in (200, 206):
            answer = _flipped(answer, fault)
        request.status = status
        for offset in range(0, len(answer), BLOCK):
            block = answer[offset : offset + BLOCK]
            await _pace(block, rate)
            writer.write(block)
            await writer.drain()
        return reusable and request.headers.get("connection", "").lower() != "close"

    async def _forward_as_cdn(self, request, head):
        head = re.sub(rb"(?im)^(range|if-match):.*\n", b"", b"GET " + head.partition(b" ")[2])
        status, answer, reusable = await self._forward(replace(request, method="GET"), head)
        if request.method == "HEAD":
            answer = answer[: answer.index(b"\r\n\r\n") + 4]
        return status, answer, reusable

    async def _forward(self, request, raw):
        reader, writer = await asyncio.open_connection(*self.target)
        try:
            writer.write(raw)
            status = 100
            while status < 200:
                head, line, headers = await _read_head(reader)
                status = int(line.split(" ")[1])
            reusable = headers.get("connection", "").lower() != "close"
            if request.method == "HEAD" or status in (204, 304):
                return status, head, reusable
            if "content-length" in headers or "transfer-encoding" in headers:
                return status, head + await _read_body(reader, headers, None), reusable
            return status, head + await reader.read(), False
        finally:
            writer.transport.abort()


def reads_snapshot(request):
    return (
        request.method == "GET" and "/.metadata/" not in request.path and bool(_SNAPSHOT.search(request.path))
    )


def _flipped(answer, fault):
    head, separator, body = answer.partition(b"\r\n\r\n")
    ranged = re.search(rb"content-range: bytes (\d+)-", head, re.IGNORECASE)
    at = fault.offset - (int(ranged[1]) if ranged and not fault.in_transit else 0)
    if not 0 <= at < len(body):
        return answer
    fault.hits += 1
    return head + separator + body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :]


def _error(request, fault):
    body = f"<Error><Code>{fault.code}</Code><Message>Injected fault</Message></Error>"
    head = f"HTTP/1.1 {fault.status} Fault\r\nContent-Type: application/xml\r\nContent-Length: {len(body)}"
    head += "".join(f"\r\n{name}: {value}" for name, value in fault.headers.items())
    return fault.status, f"{head}\r\n\r\n{'' if request.method == 'HEAD' else body}".encode(), True


async def _read_head(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    line, *fields = head.decode("latin-1").strip().split("\r\n")
    pairs = (text.partition(":") for text in fields)
    return head, line, {name.lower(): value.strip() for name, _, value in pairs}


async def _read_body(reader, headers, rate):
    """The body as it was sent, chunk framing included."""
    if "chunked" not in headers.get("transfer-encoding", ""):
        return await _read(reader, int(headers.get("content-length", 0)), rate)
    body = bytearray()
    while True:
        body += (line := await reader.readuntil(b"\r\n"))
        if not (size := int(line.partition(b";")[0], 16)):
            break
        body += await _read(reader, size + 2, rate)
    while line != b"\r\n":  # Trailers.
        body += (line := await reader.readuntil(b"\r\n"))
    return bytes(body)


async def _read(reader, size, rate):
    data = bytearray()
    while len(data) < size:
        data += (block := await reader.readexactly(min(BLOCK, size - len(data))))
        await _pace(block, rate)
    return bytes(data)


async def _pace(block, rate):
    if rate:
        await asyncio.sleep(len(block) / rate)
