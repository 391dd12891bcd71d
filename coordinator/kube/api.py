"""Requests to the API server, as plain JSON, each with a timeout and errors of our own."""

import asyncio
import contextlib
import json
import math
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp
from kubernetes_asyncio import client, config

from coordinator.config.bounded_yaml import TooComplexError
from coordinator.kube.kubeconfig import read_kubeconfig
from coordinator.model.errors import (
    CoordinatorError,
    NotFoundError,
    PermanentError,
    TransientError,
    UsageError,
    describe,
)
from coordinator.model.records import Document

TIMEOUT_SECONDS = 10.0
ROTATION_SECONDS = 1.0  # How often, at most, the credentials' files are looked at.
MERGE_PATCH = "application/merge-patch+json"
_PAGE_SIZE = 500


class ConflictError(TransientError):
    """The object exists already, or has changed since it was read."""


class InvalidError(PermanentError):
    """The API server will never accept this object."""


class UnreachableError(TransientError):
    """The API server does not answer."""


class KubeApi:
    def __init__(self, kubeconfig: Path | None) -> None:
        """Without a kubeconfig, the pod's service account is used."""
        self._kubeconfig = kubeconfig
        self._client: Any = None
        self._files: list[str | Path] = []
        self._stamps: list[object] = []
        self._next_look = 0.0
        self._users: Counter[Any] = Counter()

    async def connect(self) -> None:
        """Read the credentials. Nothing is sent yet."""
        configuration = client.Configuration()
        configuration.trust_env = False  # Proxy variables are meant for S3.
        configuration.disable_strict_ssl_verification = True  # Older clusters' CAs fail Python 3.13's rules.
        try:
            if self._kubeconfig:
                document = await asyncio.to_thread(read_kubeconfig, self._kubeconfig)
                await config.load_kube_config_from_dict(document, client_configuration=configuration)
            else:
                config.load_incluster_config(client_configuration=configuration)
            named = (
                self._kubeconfig,
                configuration.ssl_ca_cert,
                configuration.cert_file,
                configuration.key_file,
            )
            files = [file for file in named if file]
            stamps = await asyncio.to_thread(_stamps, files)
            self._client, self._files, self._stamps = client.ApiClient(configuration), files, stamps
        except Exception as error:
            # The parser's text can quote the file, and so its keys.
            safe = isinstance(error, OSError | config.ConfigException | TooComplexError)
            reason = describe(error) if safe else "it is not a valid kubeconfig"
            source = self._kubeconfig or "the pod's service account"
            raise UsageError(
                f"kubeconfig: cannot use {source}: {reason}; fix it, or set catalog to off"
            ) from None

    async def close(self) -> None:
        if self._client:
            await self._client.close()

    @contextlib.asynccontextmanager
    async def _current_client(self) -> AsyncIterator[Any]:
        """A replaced client is closed by the last request that uses it."""
        await self._follow_rotation()
        used = self._client
        self._users[used] += 1
        try:
            yield used
        finally:
            self._users[used] -= 1
            await self._close_if_replaced(used)

    async def _follow_rotation(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = math.inf  # One look at a time.
        try:
            if await asyncio.to_thread(_stamps, self._files) != self._stamps:
                old = self._client
                with contextlib.suppress(UsageError):  # Half written, perhaps. The next look tries again.
                    await self.connect()
                await self._close_if_replaced(old)
        finally:
            self._next_look = time.monotonic() + ROTATION_SECONDS

    async def _close_if_replaced(self, used: Any) -> None:
        if used is not self._client and not self._users[used]:
            del self._users[used]
            await used.close()

    async def request(
        self,
        method: str,
        path: str,
        body: Document | bytes | None = None,
        *,
        query: Mapping[str, str] | None = None,
        content_type: str = "application/json",
    ) -> Document:
        step = f"{method} {path}"
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS), self._current_client() as current:
                response = await current.call_api(
                    path,
                    method,
                    query_params=list((query or {}).items()),
                    header_params={"Accept": "application/json", "Content-Type": content_type},
                    body=body,
                    auth_settings=["BearerToken"],
                    _preload_content=False,
                )
                async with response:
                    content = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise UnreachableError(f"{step}: {describe(error)}; check that the API server runs") from None
        document = _decode(content)
        if response.status >= 300:
            raise _translate(response.status, f"{step}: {document.get('message') or response.reason}")
        if "kind" not in document:
            raise TransientError(
                f"{step}: the answer is not Kubernetes' JSON; check the server in kubeconfig"
            )
        return document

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
    return {"message": content[:200].decode(errors="replace")}


def _stamps(files: Sequence[str | Path]) -> list[object]:
    stamps: list[object] = []
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(file)
            stamps.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return stamps


def _translate(status: int, message: str) -> CoordinatorError:
    message = " ".join(message.split())[:500]
    match status:
        case 404:
            return NotFoundError(message)
        case 409:
            return ConflictError(message)
        case 400 | 413 | 422:
            return InvalidError(message)
        case 401:
            return PermanentError(f"{message}; renew the credentials in kubeconfig")
        case 403:
            return PermanentError(f"{message}; grant that permission")
        case _:
            return TransientError(f"{message} (HTTP {status})")
