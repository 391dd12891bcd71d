"""Loopback addresses that no other rig uses, and a blocking HTTP client."""

import http.client
import json
import secrets
import socket
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from email.message import Message
from typing import Any
from urllib.parse import urlsplit


class Subnet:
    """A random 127.x.y.0/24 that no other rig on this machine uses until it is closed."""

    def __init__(self) -> None:
        self._claim = socket.socket(socket.AF_UNIX)
        self._ports: set[int] = set()
        while True:
            self.prefix = f"127.{1 + secrets.randbelow(254)}.{secrets.randbelow(256)}"
            try:
                # An abstract socket is a lock that leaves no file and ends with its process.
                self._claim.bind(f"\0coordinator-rig-{self.prefix}")
            except OSError:
                continue
            return

    def host(self, number: int) -> str:
        return f"{self.prefix}.{number}"

    def port(self) -> int:
        """Return a free port, never the same twice. The usual ports may be taken by a server on 0.0.0.0."""
        while True:
            with socket.socket() as probe:
                probe.bind((self.host(1), 0))
                port: int = probe.getsockname()[1]
            if port not in self._ports:
                self._ports.add(port)
                return port

    def close(self) -> None:
        self._claim.close()


@dataclass(frozen=True)
class HttpReply:
    """An HTTP response that has been read to its end."""

    status: int
    headers: Message
    body: bytes

    @property
    def text(self) -> str:
        return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.body)


def request(
    method: str,
    url: str,
    body: Any = None,
    *,
    headers: Mapping[str, str] | None = None,
    tls: ssl.SSLContext | None = None,
    timeout: float = 30,
) -> HttpReply:
    """Send one HTTP request, through no proxy. An error status is returned, not raised.

    A body that is not bytes is sent as JSON.
    """
    parts = urlsplit(url)
    if body is not None and not isinstance(body, bytes):
        body, headers = json.dumps(body).encode(), {"Content-Type": "application/json", **(headers or {})}
    connection = (
        http.client.HTTPSConnection(parts.netloc, timeout=timeout, context=tls)
        if parts.scheme == "https"
        else http.client.HTTPConnection(parts.netloc, timeout=timeout)
    )
    try:
        target = parts.path + (f"?{parts.query}" if parts.query else "")
        connection.request(method, target, body, dict(headers or {}))
        response = connection.getresponse()
        return HttpReply(response.status, response.headers, response.read())
    finally:
        connection.close()


def answers(url: str, tls: ssl.SSLContext | None = None) -> bool:
    """Return whether a GET of the URL gives 200 right now."""
    try:
        return request("GET", url, tls=tls, timeout=3).status == 200
    except (OSError, http.client.HTTPException):
        return False
