"""Reads where the API server is and how to log in, from a kubeconfig or the pod's service account."""

import asyncio
import contextlib
import math
import os
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kubernetes_asyncio import client, config
from kubernetes_asyncio.config import incluster_config

from coordinator.config.files import read_small_file
from coordinator.config.yamlfile import TooComplexError
from coordinator.core.errors import CoordinatorError, UsageError, describe
from coordinator.core.network import client_context
from coordinator.kube.exec_plugin import run_plugin
from coordinator.kube.kubeconfig import FILE_KEYS, current_entry, read_kubeconfig

# The port at which a pod on the host's network reaches the API server on loopback, without kube-proxy.
LOCAL_PORT_VARIABLE = "KUBERNETES_LOCAL_PORT"
_AUTH_PROVIDER_SECONDS = 30


@dataclass(frozen=True)
class KubeCredentials:
    server: str
    server_name: str | None  # The name that the server's certificate must hold, if not that in the URL.
    tls: ssl.SSLContext
    proxy: str | None = field(repr=False)
    authorization: str | None = field(repr=False)
    expires: float  # Unix time.
    files: Sequence[str]
    stamps: Sequence[object]
    local_port: int | None = None

    def are_outdated(self) -> bool:
        """Whether they have expired, or a file that they came from has changed. Blocking."""
        return time.time() >= self.expires or _stamps(self.files) != self.stamps


async def load_credentials(kubeconfig: Path | None) -> KubeCredentials:
    """Without a kubeconfig, the pod's service account is used. Raises UsageError."""
    try:
        if kubeconfig:
            return await _from_kubeconfig(kubeconfig)
        return await asyncio.to_thread(_from_service_account)
    except Exception as error:
        # The parser's text can quote the file, and so its keys.
        safe = isinstance(error, OSError | config.ConfigException | TooComplexError | CoordinatorError)
        reason = describe(error) if safe else "it is not a valid kubeconfig"
        source = kubeconfig or "the pod's service account"
        raise UsageError(
            f"kubeconfig: cannot use {source}: {reason}", "fix it, or set catalog to off"
        ) from None


async def _from_kubeconfig(path: Path) -> KubeCredentials:
    # Each file is stamped before it is read, so that a change in between is not missed.
    files = str(path).split(os.pathsep)
    stamps = await asyncio.to_thread(_stamps, files)
    document = await asyncio.to_thread(read_kubeconfig, path)
    cluster, user = current_entry(document, "cluster"), current_entry(document, "user")
    named = [entry[key] for entry in (cluster, user) for key in FILE_KEYS if entry.get(key)]
    files += named
    stamps += await asyncio.to_thread(_stamps, named)
    expires = math.inf
    if plugin := user.pop("exec", None):
        issued, expires = await run_plugin(plugin)
        user |= issued
    elif user.get("tokenFile"):
        user["token"] = await asyncio.to_thread(_token_in_file, user)

    def load() -> KubeCredentials:
        configuration = client.Configuration()
        # The library's coroutine reads and writes files, and may call an identity provider.
        loading = config.load_kube_config_from_dict(document, client_configuration=configuration)
        asyncio.run(asyncio.wait_for(loading, _AUTH_PROVIDER_SECONDS))
        return _credentials(configuration, expires, files, stamps)

    return await asyncio.to_thread(load)


def _token_in_file(user: dict[str, Any]) -> str:
    """As in client-go, the file comes first, and a token in the kubeconfig itself is the fallback."""
    try:
        if token := read_small_file(Path(user["tokenFile"])).decode().strip():
            return token
        problem = "it is empty"
    except OSError as error:
        problem = describe(error)
    if not user.get("token"):
        raise UsageError(f"cannot read its tokenFile {user['tokenFile']}: {problem}")
    return str(user["token"])


def _from_service_account() -> KubeCredentials:
    files = [incluster_config.SERVICE_TOKEN_FILENAME, incluster_config.SERVICE_CERT_FILENAME]
    stamps, configuration = _stamps(files), client.Configuration()
    config.load_incluster_config(client_configuration=configuration, try_refresh_token=False)
    return replace(_credentials(configuration, math.inf, files, stamps), local_port=_local_port())


def _local_port() -> int | None:
    if not (text := os.environ.get(LOCAL_PORT_VARIABLE, "").strip()):
        return None
    if not (text.isdecimal() and len(text) <= 5 and int(text) < 1 << 16):
        raise UsageError(f"{LOCAL_PORT_VARIABLE} must be a port number like 6443, or 0 for none")
    return int(text) or None


def _credentials(
    configuration: Any, expires: float, files: list[str], stamps: list[object]
) -> KubeCredentials:
    tls = client_context(configuration.ssl_ca_cert)
    if configuration.cert_file:
        tls.load_cert_chain(configuration.cert_file, configuration.key_file, password="")
    if not configuration.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    authorization = configuration.api_key.get("BearerToken", "").strip()
    if not authorization.isprintable():
        raise UsageError("its token holds a line break or a control character")
    return KubeCredentials(
        server=configuration.host,
        server_name=configuration.tls_server_name,
        tls=tls,
        proxy=configuration.proxy,
        authorization=authorization or None,
        expires=expires,
        files=files,
        stamps=stamps,
    )


def _stamps(files: Sequence[str]) -> list[object]:
    stamps: list[object] = []
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(file))
            stamps.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return stamps
