"""The flags and variables with which systemd or OpenRC starts the server."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coordinator.config import openrc, systemd
from coordinator.config.given import Given, Unreadable
from coordinator.config.server_config import read_flags, with_flags
from coordinator.config.unit_files import UNKNOWN, Service, UnitFiles
from coordinator.core.names import Distribution

# The settings that also have a K3S_ or RKE2_ variable.
_FROM_VARIABLES = (
    *("data-dir", "node-name", "token", "token-file"),
    *("datastore-endpoint", "datastore-cafile", "datastore-certfile", "datastore-keyfile"),
)


@dataclass(frozen=True)
class ServerUnit:
    distribution: Distribution
    path: Path
    flags: Mapping[str, Any] = field(repr=False)
    variables: Mapping[str, Given]
    warnings: tuple[str, ...] = ()

    @property
    def config(self) -> str:
        """The path or URL of config.yaml, or empty for the usual one. The variable beats the flag."""
        variable = self.variables.get(variable_of(self.distribution, "config-file"))
        named = str(variable.value if variable else self.flags.get("config", ""))
        return "" if UNKNOWN in named else named

    def applied_to(self, config: Mapping[str, Given]) -> dict[str, Given]:
        """Add the unit to the settings in the server's files. Variables rank below those, and flags above."""
        names = {key: variable_of(self.distribution, key) for key in _FROM_VARIABLES}
        merged = {key: self.variables[name] for key, name in names.items() if name in self.variables}
        merged |= config
        if "etcd-s3-session-token" in self.flags:
            merged.pop("etcd-s3-session-token", None)
        unknown = Unreadable("it is known only when the server starts, or is in a file that cannot be read")
        flags = {
            key: unknown if isinstance(value, str) and UNKNOWN in value else value
            for key, value in self.flags.items()
        }
        return with_flags(merged, flags, str(self.path))


def variable_of(kind: Distribution, key: str) -> str:
    return f"{kind}_{key}".upper().replace("-", "_")


def read_unit(kind: Distribution, root: Path) -> ServerUnit | None:
    """Read the server's unit on the host at `root`. Blocking. A pod sees none, so absence is no error."""
    files = UnitFiles(root)
    service = _server_among(systemd.services(files, kind), kind) or _server_among(
        openrc.services(files, kind), kind
    )
    if service is None:
        return ServerUnit(kind, root, {}, {}, tuple(files.warnings)) if files.warnings else None
    arguments = _arguments(service, kind) or []
    variables = {
        name: item
        for name, item in service.variables.items()
        if item.value.strip() and UNKNOWN not in item.value
    }
    # Without its first word, since only a running server's flags include those from its files.
    flags = read_flags(arguments[1:] if arguments[:1] == ["server"] else arguments)
    return ServerUnit(kind, service.path, flags, variables, tuple(files.warnings))


def _server_among(services: list[Service], kind: Distribution) -> Service | None:
    """Prefer the usual name. The installer's INSTALL_K3S_NAME gives others, which count if there is one."""
    for service in services:
        if service.name in (kind, f"{kind}-server"):
            arguments = _arguments(service, kind)
            if arguments is None or "server" in arguments:  # A wrapper script still passes on the variables.
                return service
    servers = [service for service in services if "server" in (_arguments(service, kind) or [])]
    return servers[0] if len(servers) == 1 else None


def _arguments(service: Service, kind: Distribution) -> list[str] | None:
    """Return the words after the server's program, or None if the command does not name it."""
    for index, word in enumerate(service.command):
        if os.path.basename(word.lstrip("-@+!:")).startswith(kind) and not word.endswith(".sh"):
            return service.command[index + 1 :]
    return None
