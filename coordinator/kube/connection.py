"""HTTP connections to the API server, with one set of credentials."""

from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from coordinator.kube.credentials import KubeCredentials
from coordinator.runtime.loopback import either_loopback

LOOPBACK_PORTS = (6443, 6444)  # The second is k3s's own load balancer.


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    content: bytes


class Connection:
    def __init__(self, credentials: KubeCredentials) -> None:
        self.credentials = credentials
        direct = not credentials.proxy
        self._servers = either_loopback(credentials.server, LOOPBACK_PORTS if direct else ())
        self._users = 0
        self._retired = False
        headers = {"Accept": "application/json", "User-Agent": "etcd-snapshot-coordinator"}
        if credentials.authorization:
            headers["Authorization"] = credentials.authorization
        # It ignores the proxy variables, which are meant for S3.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=credentials.tls), headers=headers, read_bufsize=2 << 20
        )

    async def send(
        self, method: str, path: str, query: Mapping[str, str], content: bytes | None, content_type: str
    ) -> Reply:
        """Raises aiohttp's errors. The caller sets the deadline."""
        self._users += 1
        try:
            unreachable: list[aiohttp.ClientConnectorError] = []
            for server in tuple(self._servers):
                try:
                    async with self._session.request(
                        method,
                        server + path,
                        params=query,
                        data=content,
                        headers={"Content-Type": content_type},
                        proxy=self.credentials.proxy,
                        server_hostname=self.credentials.server_name,
                        allow_redirects=False,
                    ) as response:
                        self._servers.sort(key=server.__ne__)  # The one that answers goes first.
                        return Reply(response.status, response.headers, await response.read())
                except aiohttp.ClientSSLError:
                    raise
                except aiohttp.ClientConnectorError as error:  # Nothing was sent.
                    unreachable.append(error)
            raise unreachable[0]
        finally:
            self._users -= 1
            await self._close_if_done()

    async def retire(self) -> None:
        """Close as soon as no request is in flight."""
        self._retired = True
        await self._close_if_done()

    async def _close_if_done(self) -> None:
        if self._retired and not self._users:
            await self._session.close()
