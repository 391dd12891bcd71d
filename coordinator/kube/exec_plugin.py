"""Runs a kubeconfig's credential plugin.

The Kubernetes library's own runner has no deadline, and cannot end a plugin that hangs.
"""

import asyncio
import base64
import contextlib
import json
import math
import os
import sys
from datetime import datetime
from typing import Any

from coordinator.core.errors import PermanentError, describe

TIMEOUT_SECONDS = 60.0  # A plugin may wait for a person to log in.


async def run_plugin(plugin: dict[str, Any]) -> tuple[dict[str, str], float]:
    """Return the credentials as a kubeconfig's user would hold them, and the Unix time when they expire."""
    name = f"its exec plugin {plugin['command']}"
    interactive = bool(sys.stdin and sys.stdin.isatty()) and plugin.get("interactiveMode") != "Never"
    request = {
        "apiVersion": plugin["apiVersion"],
        "kind": "ExecCredential",
        "spec": {"interactive": interactive},
    }
    variables = {item["name"]: str(item["value"]) for item in plugin.get("env") or []}
    try:
        process = await asyncio.create_subprocess_exec(
            plugin["command"],
            *map(str, plugin.get("args") or []),
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if interactive else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=None if interactive else asyncio.subprocess.PIPE,
        )
    except OSError as error:
        raise PermanentError(f"{name} cannot be started: {describe(error)}") from None
    try:
        output, errors = await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS)
    except TimeoutError:
        raise PermanentError(f"{name} did not end in {TIMEOUT_SECONDS:g} s") from None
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
