"""Requests to the API server, as plain JSON, each with a timeout and errors of our own."""

import asyncio
import contextlib
import json
import math
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import aiohttp

from coordinator.core.errors import NotFoundError, PermanentError, UsageError
from coordinator.core.http_failures import retry_after
from coordinator.kube.connection import ApiConnection
from coordinator.kube.credentials import load_credentials
from coordinator.kube.documents import Document, Reply
from coordinator.kube.errors import ApiUnreachableError, refusal, unreachable

TIMEOUT_SECONDS = 10.0  # For a request, with its waits and repeats.
ROTATION_SECONDS = 1.0  # How often, at most, the credentials' files are looked at.
RENEWAL_SECONDS = 5.0  # How often, at most, a 401 makes the credentials be read again.
MERGE_PATCH = "application/merge-patch+json"
_PAGE_SIZE = 500
_MIN_PAUSE = 0.25
_LOOK_SECONDS = 2.0


class KubeApi:
    def __init__(self, kubeconfig: Path | None) -> None:
        """Without a kubeconfig, the pod's service account is used."""
        self._kubeconfig = kubeconfig
        self._connection: ApiConnection | None = None
        self._renewal: asyncio.Task[None] | None = None
        self._renewal_error: UsageError | None = None  # From the last attempt to read the credentials again.
        self._next_look = self._next_forced_renewal = 0.0

    async def connect(self) -> None:
        """Read the credentials. Nothing is sent yet."""
        new = ApiConnection(await load_credentials(self._kubeconfig))
        old, self._connection, self._renewal_error = self._connection, new, None
        if old:
            await old.retire()

    async def close(self) -> None:
        if self._renewal:
            self._renewal.cancel()
            await asyncio.wait([self._renewal])
        if self._connection:
            await self._connection.retire()

    async def request(
        self,
        method: str,
        path: str,
        body: Document | bytes | None = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Document:
        step, in_pod = f"{method} {path}", not self._kubeconfig
        content = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            reply = await self._send(method, path, query or {}, content, content_type)
        except (aiohttp.ClientError, OSError) as error:
            if isinstance(error, TimeoutError) and self._renewal and not self._renewal.done():
                raise ApiUnreachableError(
                    f"{step}: renewing the credentials takes over {TIMEOUT_SECONDS:g} s",
                    "check the exec plugin and the files in kubeconfig",
                ) from None
            raise unreachable(step, error, in_pod=in_pod) from None
        document = _decode(reply.content)
        if reply.status == 401 and self._renewal_error:
            raise PermanentError(
                f"{step}: HTTP 401, and renewing the credentials failed: {self._renewal_error.cause}",
                self._renewal_error.remedy,
            )
        if reply.status >= 300 or "kind" not in document:
            raise refusal(step, reply, document, in_pod=in_pod)
        return document

    async def _send(
        self, method: str, path: str, query: Mapping[str, str], content: bytes | None, content_type: str
    ) -> Reply:
        """Send the request, and again after a 401 or 429, which say that it was not carried out."""
        loop = asyncio.get_running_loop()
        deadline, renewed = loop.time() + TIMEOUT_SECONDS, False
        async with asyncio.timeout_at(deadline):
            if time.monotonic() >= self._next_look:
                # While the credentials are valid, a file on a hung disk must not stop the request.
                valid = self._connection and time.time() < self._connection.credentials.expires
                await asyncio.wait([self._renew(force=False)], timeout=_LOOK_SECONDS if valid else None)
            while True:
                used = self._connection
                assert used is not None, "connect() comes first"
                reply = await used.send(method, path, query, content, content_type)
                if reply.status == 401 and not renewed:
                    renewed = True
                    await self._renew_after_refusal(used)
                    if self._connection is not used:
                        continue
                elif reply.status == 429:
                    asked = retry_after(reply.headers.get("Retry-After"))
                    pause = 1 if asked is None else max(asked, _MIN_PAUSE)
                    if loop.time() + pause < deadline - TIMEOUT_SECONDS / 10:  # The answer needs time too.
                        await asyncio.sleep(pause)
                        continue
                return reply

    async def _renew_after_refusal(self, refused: ApiConnection) -> None:
        if self._renewal:
            await asyncio.shield(self._renewal)
        if self._connection is refused:
            await asyncio.shield(self._renew(force=time.monotonic() >= self._next_forced_renewal))

    def _renew(self, *, force: bool) -> asyncio.Task[None]:
        """All requests share one renewal, which goes on when they give up: a plugin may be slow."""
        if self._renewal is None or self._renewal.done():
            if force:
                self._next_forced_renewal = time.monotonic() + RENEWAL_SECONDS
            self._next_look = math.inf
            self._renewal = asyncio.create_task(self._read_credentials_again(force))
        return self._renewal

    async def _read_credentials_again(self, force: bool) -> None:
        assert self._connection is not None, "connect() comes first"
        try:
            if force or await asyncio.to_thread(self._connection.credentials.are_outdated):
                await self.connect()
        except UsageError as error:  # A file may be half written. The old credentials stay in use.
            self._renewal_error = error
        finally:
            self._next_look = time.monotonic() + ROTATION_SECONDS

    async def get(self, path: str) -> Document | None:
        try:
            return await self.request("GET", path)
        except NotFoundError:
            return None

    async def list(self, path: str, label_selector: str = "") -> list[Document]:
        """A consistent read, in pages so that no one answer holds up the loop."""
        items: list[Document] = []
        query = {"limit": str(_PAGE_SIZE), "labelSelector": label_selector}
        while True:
            page = await self.request("GET", path, query=query)
            items += page.get("items") or []
            if not (token := page["metadata"].get("continue")):
                return items
            query["continue"] = token


@contextlib.asynccontextmanager
async def open_api(kubeconfig: Path | None) -> AsyncIterator[KubeApi]:
    api = KubeApi(kubeconfig)
    try:
        await api.connect()
        yield api
    finally:
        await api.close()


def _decode(content: bytes) -> Document:
    """A proxy may answer in the API server's place, with any text."""
    with contextlib.suppress(ValueError):
        if isinstance(document := json.loads(content), dict):
            return document
    return {}
