"""A TCP proxy that can be cut. It runs in its own thread, so blocking and async tests can both use it."""

import asyncio
import socket
import struct
import threading
from urllib.parse import urlsplit


class TcpProxy:
    """Relays TCP connections to a URL's host and port: `with TcpProxy(rig.kube.url) as proxy:`.

    It listens on 127.0.0.1, which the rig's certificates name.
    """

    def __init__(self, target):
        parts = urlsplit(target if "://" in target else f"http://{target}")
        self.target = (parts.hostname, parts.port)
        self.connections = 0
        # Bound for the proxy's whole life, so that nobody takes the port while it is cut.
        self._reservation = _bound(0)
        self.port = self._reservation.getsockname()[1]
        self.endpoint = f"127.0.0.1:{self.port}"
        self.url = f"{parts.scheme}://{self.endpoint}"
        self._server = None
        self._handlers = set()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.restore()
        return self

    def __exit__(self, *exc_info):
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._reservation.close()

    def cut(self):
        """Reset open connections and refuse new ones."""
        asyncio.run_coroutine_threadsafe(self._cut(), self._loop).result(10)

    def restore(self):
        """Accept connections again."""
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result(10)

    async def _listen(self):
        if self._server is None:
            self._server = await asyncio.start_server(self._accept, sock=_bound(self.port))

    async def _cut(self):
        if self._server is not None:
            self._server.close()
            self._server = None
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    async def _accept(self, reader, writer):
        self.connections += 1
        self._handlers.add(asyncio.current_task())
        try:
            if self._server is None:
                raise ConnectionResetError
            await self._serve(reader, writer)
            writer.close()
        except (OSError, EOFError, asyncio.CancelledError):
            _reset(writer)
        finally:
            self._handlers.discard(asyncio.current_task())

    async def _serve(self, reader, writer):
        upstream_reader, upstream_writer = await asyncio.open_connection(*self.target)
        pumps = [
            asyncio.create_task(_pump(reader, upstream_writer)),
            asyncio.create_task(_pump(upstream_reader, writer)),
        ]
        try:
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
        finally:
            upstream_writer.close()
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)


async def _pump(reader, writer):
    while data := await reader.read(1 << 16):
        writer.write(data)
        await writer.drain()


def _bound(port):
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("127.0.0.1", port))
    return listener


def _reset(writer):
    if not writer.transport.is_closing():
        no_linger = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
    writer.transport.abort()
