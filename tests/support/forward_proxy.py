"""An HTTP forward proxy that relays to one server only, whatever host a client names."""

import asyncio
import base64

from tests.support.tcp_proxy import TcpProxy


class ForwardProxy(TcpProxy):
    """Relays each proxy request to `target`, and keeps the request lines."""

    def __init__(self, target, login=None):
        super().__init__(target)
        self.lines = []  # The first request line of each connection.
        self._login = login

    async def _serve(self, reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        self.lines.append(head.partition(b"\r\n")[0].decode())
        if self._login and base64.b64encode(self._login.encode()) not in head:
            writer.write(b"HTTP/1.1 407 Login Required\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")
            return
        tunnel = head.startswith(b"CONNECT ")
        if tunnel:
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        replayed = asyncio.StreamReader()
        replayed.feed_data(b"" if tunnel else head)
        await super()._serve(_Chained(replayed, reader), writer)


class _Chained:
    def __init__(self, first, rest):
        first.feed_eof()
        self._readers = first, rest

    async def read(self, size):
        return await self._readers[0].read(size) or await self._readers[1].read(size)
