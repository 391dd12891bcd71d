"""Reads where the API server is and how to log in, from a kubeconfig or the pod's service account.

This is the only module that uses the Kubernetes library, and it keeps two jobs from it. The library would
read a kubeconfig of any size whole, on the event loop. And its runner for credential plugins has no deadline,
and cannot end a plugin that hangs.
"""

import asyncio
import base64
import contextlib
import errno
import json
import math
import os
import ssl
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml
from kubernetes_asyncio import client, config
from kubernetes_asyncio.config import incluster_config

from coordinator.config.files import read_small_file, require_small_file
from coordinator.config.yamlfile import TooComplexError, line_of, load_yaml
from coordinator.core.errors import CoordinatorError, PermanentError, UsageError, describe
from coordinator.core.network import client_context

# The port at which a pod on the host's network reaches the API server on loopback, without kube-proxy.
LOCAL_PORT_VARIABLE = "KUBERNETES_LOCAL_PORT"
_AUTH_PROVIDER_SECONDS = 30
_MAX_BYTES = 4 << 20  # An operator's own file can hold the certificates of hundreds of clusters.
_SECTIONS = {"clusters": "cluster", "contexts": "context", "users": "user"}
_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@dataclass(frozen=True)
class KubeCredentials:
    """The API server's address, and all that is needed to trust it and to log in."""

    server: str
    server_name: str | None  # The name that the server's certificate must hold, if not that in the URL.
    tls: ssl.SSLContext
    proxy: str | None = field(repr=False)
    authorization: str | None = field(repr=False)
    expires: float  # Unix time.
    files: Sequence[str]  # The files that the credentials came from.
    stamps: Sequence[object]  # Of those files when they were read, to notice a change.
    local_port: int | None = None  # From LOCAL_PORT_VARIABLE.

    def are_outdated(self) -> bool:
        """Whether the credentials have expired, or a file that they came from has changed. Blocking."""
        return time.time() >= self.expires or _stamps(self.files) != self.stamps


async def load_credentials(kubeconfig: Path | None, plugin_timeout: float) -> KubeCredentials:
    """Read the credentials from a kubeconfig, or else from the pod's service account. Raises `UsageError`."""
    try:
        if kubeconfig:
            return await _from_kubeconfig(kubeconfig, plugin_timeout)
        return await asyncio.to_thread(_from_service_account)
    except Exception as error:
        # The parser's text can quote the file, and so its keys.
        safe = isinstance(error, OSError | config.ConfigException | TooComplexError | CoordinatorError)
        reason = describe(error) if safe else "it is not a valid kubeconfig"
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            reason += f", since its YAML is broken at line {line_of(error)}"
        elif isinstance(error, ssl.SSLError):
            reason = f"its certificate-authority, client-certificate or client-key is unusable: {reason}"
        source = kubeconfig or "the pod's service account"
        raise UsageError(
            f"kubeconfig: cannot use {source}: {reason}", "fix it, or set catalog to off"
        ) from None


async def _from_kubeconfig(path: Path, plugin_timeout: float) -> KubeCredentials:
    # Each file is stamped before it is read, so that a change in between is not missed.
    files = str(path).split(os.pathsep)
    stamps = await asyncio.to_thread(_stamps, files)
    document = await asyncio.to_thread(_read_kubeconfig, path)
    cluster, user = _current_entry(document, "cluster"), _current_entry(document, "user")
    named = [entry[key] for entry in (cluster, user) for key in _FILE_KEYS if entry.get(key)]
    files += named
    stamps += await asyncio.to_thread(_stamps, named)
    expires = math.inf
    if plugin := user.pop("exec", None):
        issued, expires = await _run_plugin(plugin, plugin_timeout)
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
    """Read a user's tokenFile. As in client-go, a token in the kubeconfig itself is only the fallback."""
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
    """Return the inode, modification time and size of each file that exists."""
    stamps: list[object] = []
    for file in files:
        with contextlib.suppress(OSError):
            status = os.stat(os.path.expanduser(file))
            stamps.append((status.st_ino, status.st_mtime_ns, status.st_size))
    return stamps


def _read_kubeconfig(paths: Path) -> dict[str, Any]:
    """Read a kubeconfig, and make the paths in it absolute. Blocking.

    Several files may be joined by colons, as in $KUBECONFIG. The first entry of each name counts.
    """
    files = [Path(part).expanduser() for part in str(paths).split(os.pathsep) if part]
    merged: dict[str, Any] = {}
    entries: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for file in [file for file in files if file.exists()] or [paths]:
        document = load_yaml(read_small_file(file, _MAX_BYTES))
        merged |= document
        for section, kind in _SECTIONS.items():
            for entry in document.get(section) or []:
                details = entry.get(kind) or {}
                named = {key: str(file.parent / details[key]) for key in _FILE_KEYS if details.get(key)}
                if "/" in (plugin := details.get("exec") or {}).get("command", ""):
                    plugin["command"] = str(file.absolute().parent / plugin["command"])
                entries[section].setdefault(entry["name"], entry | {kind: details | named})
    merged |= {section: list(named.values()) for section, named in entries.items()}
    for kind in ("cluster", "user"):
        _require_small_files(_current_entry(merged, kind))
    return merged


def _current_entry(document: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the "context", "cluster" or "user" that is in use, or an empty one."""
    name = (
        document.get("current-context")
        if kind == "context"
        else _current_entry(document, "context").get(kind)
    )
    return next((entry[kind] for entry in document[f"{kind}s"] if entry["name"] == name), {})


def _require_small_files(details: dict[str, Any]) -> None:
    for key in _FILE_KEYS:
        try:
            if details.get(key):
                require_small_file(Path(details[key]))
        except OSError as error:
            raise OSError(errno.EINVAL, f"its {key} is {details[key]}, and {error.strerror}") from None


async def _run_plugin(plugin: dict[str, Any], seconds: float) -> tuple[dict[str, str], float]:
    """Run a credential plugin. Returns the fields of a kubeconfig's user, and their expiry (Unix time)."""
    name = f"its exec plugin {plugin['command']}"
    interactive = bool(sys.stdin and sys.stdin.isatty()) and plugin.get("interactiveMode") != "Never"
    request = {
        "apiVersion": plugin["apiVersion"],
        "kind": "ExecCredential",
        "spec": {"interactive": interactive},
    }
    variables = {item["name"]: str(item["value"]) for item in plugin.get("env") or []}
    inherited = {key: value for key, value in os.environ.items() if key != "COORDINATOR_NOTIFY_URL"}
    try:
        process = await asyncio.create_subprocess_exec(
            plugin["command"],
            *map(str, plugin.get("args") or []),
            env={**inherited, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if interactive else asyncio.subprocess.PIPE,
        )
    except OSError as error:
        raise PermanentError(f"{name} cannot be started: {describe(error)}") from error
    try:
        output, errors = await asyncio.wait_for(process.communicate(), seconds)
    except TimeoutError:
        raise PermanentError(f"{name} did not end in {seconds:g} s") from None
    finally:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            process.kill()
            await asyncio.wait_for(process.wait(), 1)  # Its children may keep the pipes open.
    if process.returncode:
        last_line = (errors or b"").decode(errors="replace").strip().rpartition("\n")[2][:200]
        raise PermanentError(f"{name} exited with {process.returncode}: {last_line}".rstrip(": "))
    try:
        return _credentials_in(json.loads(output)["status"])
    except (ValueError, TypeError, KeyError, AttributeError):
        raise PermanentError(f"{name} printed no ExecCredential with a token or a certificate") from None


def _credentials_in(status: dict[str, Any]) -> tuple[dict[str, str], float]:
    user = {"token": status["token"].strip()} if status.get("token") else {}
    if status.get("clientCertificateData") or not user:
        for theirs, ours in (("clientCertificateData", "certificate"), ("clientKeyData", "key")):
            user[f"client-{ours}-data"] = base64.b64encode(status[theirs].encode()).decode()
    expiry = status.get("expirationTimestamp")
    return user, datetime.fromisoformat(expiry).timestamp() if expiry else math.inf
