"""The cluster's own settings, under our names. They lie below all that we were told ourselves."""

import contextlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coordinator.config.files import read_small_file
from coordinator.config.given import S3_KEYS, Given
from coordinator.config.host import DataDirectory, Installation, data_directory
from coordinator.config.server_config import REDACTED, S3_OPTIONS, read_config, with_flags
from coordinator.config.settings import Settings, in_cluster
from coordinator.config.values import as_switch
from coordinator.model import names
from coordinator.model.durations import parse_duration
from coordinator.model.errors import UsageError

PREFIX_BESIDE_K3S = "coordinator"
_SECRET = "etcd-s3-config-secret"


@dataclass(frozen=True)
class NodeArgs:
    """The flags that the server was started with, as its Node shows them."""

    node: str
    flags: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class ClusterSettings:
    distribution: names.Distribution
    snapshots_enabled: bool
    # What the server itself is set to, as written. S3 keys are here only while its etcd-s3 is true.
    values: Mapping[str, Any] = field(repr=False)
    member_name: str = ""
    no_etcd: str = ""  # Why there is nothing to save.
    warnings: tuple[str, ...] = ()


def read_cluster(
    found: Installation, own: Mapping[str, Given], environment: Mapping[str, str], node_args: NodeArgs | None
) -> tuple[ClusterSettings, dict[str, Given]]:
    """What the server is set to, and the layer of our settings that follows from it."""
    kind = found.distribution
    flags = node_args.flags if node_args else {}
    path = Path(flags["config"]) if "config" in flags and "cluster-config" not in own else found.config
    variables = {key: f"{kind}_{key}".upper().replace("-", "_") for key in ("node-name", "data-dir")}
    theirs = {key: Given(environment[v], f"${v}") for key, v in variables.items() if environment.get(v)}
    theirs |= read_config(path)
    if node_args:
        theirs = with_flags(theirs, flags, f"node-args of Node {node_args.node}")
    data = data_directory(kind, own.get("data-dir"), theirs.get("data-dir"))
    if (folder := theirs.get("etcd-snapshot-dir")) and isinstance(folder.value, str):
        theirs["etcd-snapshot-dir"] = Given(str(data.server / folder.value.strip()), folder.origin)
    snapshots_enabled, their_s3 = not _is_on(theirs, "etcd-disable-snapshots"), _is_on(theirs, "etcd-s3")
    hidden = [key for key in S3_OPTIONS if flags.get(key) == REDACTED and key not in theirs]
    warnings = []
    if _SECRET in theirs and (beside := [key for key in S3_OPTIONS if _differs(theirs, key)] + hidden):
        warnings.append(f"{kind} ignores its {_SECRET}, since {beside[0]} is set too; so does this program")
        del theirs[_SECRET]
    without_s3 = {key: item for key, item in theirs.items() if not key.startswith("etcd-s3")}
    values = {key: item.value for key, item in (theirs if their_s3 else without_s3).items()}

    layer = dict(theirs if their_s3 or _is_on(own, "etcd-s3") else without_s3)
    if _SECRET in own or _SECRET in layer:
        layer = {key: item for key, item in layer.items() if key not in S3_OPTIONS}
    elif their_s3:
        unknown = [key for key in hidden if key not in own and f"{key}-file" not in own]
        if unknown and not (set(unknown) <= set(S3_KEYS) and environment.get("AWS_ACCESS_KEY_ID")):
            warnings.append(f"{kind} got {unknown[0]} as a flag, and hides it; give it to this program too")
    if _is_on(theirs, "with-node-id"):  # The Node's name then has a suffix, as the member's has.
        layer.pop("node-name", None)
    for key in ("etcd-disable-snapshots", "with-node-id", "token", "token-file"):
        layer.pop(key, None)
    if snapshots_enabled:
        layer["etcd-snapshot-name"] = Given(PREFIX_BESIDE_K3S, f"default while {kind} takes snapshots too")
    if node_args and ("node-name" not in layer or layer["node-name"].value != node_args.node):
        layer["node-name"] = Given(node_args.node, f"Node {node_args.node}")
    layer = _from_data_directory(found, data, own) | _token(theirs, data) | layer
    no_etcd = ""
    if data.has_only_sqlite and "etcd-endpoints" not in own:
        no_etcd = (
            f"this {kind} keeps its data in SQLite ({data.server}/db/state.db), "
            "so it has no etcd to back up; "
            "restart it with 'cluster-init: true' to move to etcd, or back up that directory instead"
        )
    return ClusterSettings(kind, snapshots_enabled, values, data.member_name, no_etcd, tuple(warnings)), layer


def _from_data_directory(
    found: Installation, data: DataDirectory, own: Mapping[str, Given]
) -> dict[str, Given]:
    kind = found.distribution
    usual = f"{kind}'s layout"
    layer = {
        "distribution": Given(kind, "detected"),
        "cluster-config": Given(str(found.config), "detected"),
        "data-dir": Given(str(data.path), usual),
    }
    urls = data.client_urls()
    layer["etcd-endpoints"] = Given(
        urls or "https://127.0.0.1:2379", str(data.etcd / "config") if urls else usual
    )
    tls = data.server / "tls" / "etcd"
    for key, name in (
        ("etcd-cacert", "server-ca.crt"),
        ("etcd-cert", "client.crt"),
        ("etcd-key", "client.key"),
    ):
        # For the server's own etcd a missing file is an error, which a save then names.
        if "etcd-endpoints" not in own or os.path.exists(tls / name):
            layer[key] = Given(str(tls / name), usual)
    if member := data.member_name:
        layer["node-name"] = Given(names.node_of_member(member), str(data.etcd / "name"))
    kubeconfigs = (data.server / "cred" / "admin.kubeconfig", found.config.with_name(f"{kind}.yaml"))
    readable = [path for path in kubeconfigs if path != found.config and os.access(path, os.R_OK)]
    if readable and not in_cluster():
        layer["kubeconfig"] = Given(str(readable[0]), usual)
    return layer


def _token(theirs: Mapping[str, Given], data: DataDirectory) -> dict[str, Given]:
    """A file that is gone or damaged gives no token: that must stop neither a save nor a restore."""
    if "token" in theirs:
        return {"token": theirs["token"]}
    for item in (theirs.get("token-file"), Given(str(data.server / "token"), "the data directory")):
        with contextlib.suppress(OSError, ValueError):
            token = read_small_file(Path(str(item.value).strip())).decode("utf-8-sig").strip() if item else ""
            if item and token and token.isprintable():
                return {"token-file": item}
    return {}


def _is_on(given: Mapping[str, Given], key: str) -> bool:
    try:
        return key in given and as_switch(given[key].value)
    except UsageError as error:
        raise UsageError(f"{given[key].origin}: {key}: {error}") from None


def _differs(theirs: Mapping[str, Given], key: str) -> bool:
    """From the default, which is the server's test for whether an option is in use."""
    if key not in theirs:
        return False
    default, text = Settings.model_fields[key.replace("-", "_")].default, str(theirs[key].value).strip()
    if isinstance(default, bool):
        return _is_on(theirs, key)
    return bool(default != (parse_duration(text) if key == "etcd-s3-timeout" else text))
