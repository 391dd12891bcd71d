"""Where the server keeps its data: in its embedded etcd, in an external etcd, or in something else."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.config.given import Given
from coordinator.config.host import DataDirectory
from coordinator.core.names import Distribution

TLS_FILES = {
    "datastore-cafile": "etcd-cacert",
    "datastore-certfile": "etcd-cert",
    "datastore-keyfile": "etcd-key",
}
_EMBEDDED_TLS_FILES = {"etcd-cacert": "server-ca.crt", "etcd-cert": "client.crt", "etcd-key": "client.key"}
_OTHER_STORES = {
    "mysql": "MySQL",
    "postgres": "PostgreSQL",
    "postgresql": "PostgreSQL",
    "sqlite": "SQLite",
    "litestream": "SQLite",
    "nats": "NATS",
    "jetstream": "NATS",
}


@dataclass(frozen=True)
class Datastore:
    settings: dict[str, Given]  # etcd's endpoints and certificates, under our names.
    is_external: bool = False
    no_etcd: str = ""  # Why there is nothing to save.


def read_datastore(
    kind: Distribution, theirs: Mapping[str, Given], data: DataDirectory, own: Mapping[str, Given]
) -> Datastore:
    """Blocking. No message repeats datastore-endpoint, which often holds a password."""
    endpoint, is_given = theirs.get("datastore-endpoint"), "etcd-endpoints" in own
    # A server that finds its embedded etcd on disk ignores datastore-endpoint.
    if endpoint is None or data.has_etcd:
        no_etcd = (
            f"this {kind} keeps its data in SQLite ({data.server}/db/state.db), "
            "so it has no etcd to back up; "
            "restart it with 'cluster-init: true' to move to etcd, or back up that directory instead"
        )
        lacks_etcd = data.has_only_sqlite and not is_given
        return Datastore(_embedded(kind, data, is_given), no_etcd=no_etcd if lacks_etcd else "")
    files = {ours: theirs[key] for key, ours in TLS_FILES.items() if key in theirs}
    if is_given:
        # A pod does not see db/etcd, so the setting may be left over from before a move to embedded etcd.
        files = {name: item for name, item in files.items() if os.path.exists(str(item.value))}
        return Datastore(files or _embedded(kind, data, is_given), is_external=bool(files))
    scheme = re.match(r"\s*(\w+)://", endpoint.value) if isinstance(endpoint.value, str) else None
    if store := _OTHER_STORES.get(scheme[1].lower() if scheme else ""):
        no_etcd = (
            f"this {kind} keeps its data in {store} (datastore-endpoint in {endpoint.origin}), so it has no "
            f"etcd to back up; back it up with the tools of {store}, together with {data.server}/token"
        )
        return Datastore(_embedded(kind, data, is_given), is_external=True, no_etcd=no_etcd)
    endpoints = Given(endpoint.value, f"{endpoint.origin} (as datastore-endpoint)")
    return Datastore(files | {"etcd-endpoints": endpoints}, is_external=True)


def _embedded(kind: Distribution, data: DataDirectory, endpoints_are_given: bool) -> dict[str, Given]:
    usual, urls = f"{kind}'s layout", data.client_urls()
    layer = {
        "etcd-endpoints": Given(
            urls or "https://127.0.0.1:2379", str(data.etcd / "config") if urls else usual
        )
    }
    for key, name in _EMBEDDED_TLS_FILES.items():
        path = data.server / "tls" / "etcd" / name
        # For the server's own etcd a missing file is an error, which a save then names.
        if not endpoints_are_given or os.path.exists(path):
            layer[key] = Given(str(path), usual)
    return layer
