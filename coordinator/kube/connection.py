"""HTTP connections to the API server with one set of credentials, and failover between its addresses."""

from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from coordinator.core.network import either_loopback
from coordinator.kube.credentials import KubeCredentials
from coordinator.kube.documents import Reply

LOOPBACK_PORTS = (6443, 6444)  # The second is k3s's own load balancer.
SERVICE_NAME = "kubernetes.default.svc"  # Every API server's certificate holds it; kubeadm's lacks 127.0.0.1.
_UNAVAILABLE = (502, 503, 504)


@dataclass(frozen=True)
class _Address:
    url: str
    server_name: str | None


class ApiConnection:
    """HTTP connections to the API server, with failover between its addresses.

    Each request goes to the first address that accepts a connection, and an address that fails moves to the
    end of the list. In a pod on the host's network, the node's own API server is tried before the address of
    the `kubernetes` Service.
    """

    def __init__(self, credentials: KubeCredentials, connect_timeout: float) -> None:
        self.credentials = credentials
        direct = not credentials.proxy
        urls = either_loopback(credentials.server, LOOPBACK_PORTS if direct else ())
        configured, local = [_Address(url, credentials.server_name) for url in urls], []
        if port := credentials.local_port:
            local = [
                _Address(url, SERVICE_NAME) for url in either_loopback(f"https://127.0.0.1:{port}", [port])
            ]
        self._addresses, self._in_order_to_report = local + configured, configured + local
        self._users = 0
        self._retired = False
        headers = {"Accept": "application/json", "User-Agent": "etcd-snapshot-coordinator"}
        if credentials.authorization:
            headers["Authorization"] = credentials.authorization
        # The session ignores the proxy variables, which are meant for S3.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=credentials.tls),
            headers=headers,
            read_bufsize=2 << 20,
            timeout=aiohttp.ClientTimeout(sock_connect=connect_timeout if local else None),
        )

    async def send(
        self, method: str, path: str, query: Mapping[str, str], content: bytes | None, content_type: str
    ) -> Reply:
        """Send one request. Raises aiohttp's errors, and leaves the deadline to the caller."""
        self._users += 1
        try:
            failures: dict[_Address, aiohttp.ClientError] = {}
            for address in tuple(self._addresses):
                healthy = False
                try:
                    async with self._session.request(
                        method,
                        address.url + path,
                        params=query,
                        data=content,
                        headers={"Content-Type": content_type},
                        proxy=self.credentials.proxy,
                        server_hostname=address.server_name,
                        allow_redirects=False,
                    ) as response:
                        reply = Reply(response.status, response.headers, await response.read())
                    healthy = reply.status not in _UNAVAILABLE
                    return reply
                except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
                    failures[address] = error  # Nothing was sent, so the next address may get the request.
                finally:
                    # This also covers a server that hangs until the caller's deadline.
                    if not healthy:
                        self._addresses.sort(key=address.__eq__)
            # A refused certificate says more than a closed port. Otherwise, name the configured address.
            ordered = [failures[address] for address in self._in_order_to_report]
            raise next((error for error in ordered if isinstance(error, aiohttp.ClientSSLError)), ordered[0])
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
