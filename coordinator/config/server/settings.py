"""Translates a k3s or RKE2 server's configuration into this program's settings.

The result is the lowest layer: this program's own settings override all of it. Start at `read_cluster`.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coordinator.config.fields import SETTING_NAMES, Fields
from coordinator.config.files import read_small_file
from coordinator.config.layers import S3_KEYS, Layer, RawValue, Unreadable
from coordinator.config.problems import SettingProblem
from coordinator.config.server import config_yaml, discovery, sqlite
from coordinator.config.server.config_yaml import S3_OPTIONS
from coordinator.config.server.discovery import DataDirectory, Installation
from coordinator.config.server.s3 import S3Variables
from coordinator.config.server.unit import variable_of
from coordinator.config.values import as_switch
from coordinator.core import names
from coordinator.core.durations import parse_duration
from coordinator.core.errors import UsageError, WarningText
from coordinator.core.names import Distribution

PREFIX_BESIDE_K3S = "coordinator"
_SECRET = "etcd-s3-config-secret"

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
    "nats": "NATS",
    "jetstream": "NATS",
}
# The server works in <data-dir>/server.
_RELATIVE_TO_SERVER = ("etcd-snapshot-dir", "encryption-config", *TLS_FILES)


@dataclass(frozen=True)
class NodeArgs:
    """The flags that the running server was started with, from its Node's `node-args` annotation."""

    node: str
    flags: dict[str, Any] = field(repr=False)


@dataclass(frozen=True)
class ClusterSettings:
    """What is known about the server's own configuration, for the checks and the status."""

    distribution: names.Distribution
    snapshots_enabled: bool
    # What the server itself is set to, as written. S3 keys are here only while its etcd-s3 is true.
    values: Mapping[str, Any] = field(repr=False)
    member_name: str = ""
    no_etcd: str = ""  # Why there is nothing to save.
    warnings: tuple[str, ...] = ()
    problems: tuple[SettingProblem, ...] = ()  # `Settings.problems` has these and all others.
    external_datastore: bool = False  # Then the server neither takes snapshots nor restores them.
    s3_variables: S3Variables | None = None


@dataclass(frozen=True)
class ServerDatastore:
    """Where the server keeps its data: in its embedded etcd, an external one, SQLite or another database."""

    settings: dict[str, RawValue]  # etcd's endpoints and certificates, or SQLite's file, under our names.
    is_external: bool = False
    no_etcd: str = ""  # Why there is nothing to save.


def read_cluster(
    found: Installation, own: Layer, environment: Mapping[str, str], node_args: NodeArgs | None
) -> tuple[ClusterSettings, dict[str, RawValue]]:
    """Read the configuration of the k3s or RKE2 server that was `found`. Blocking.

    Return a summary for the checks and the status, and the settings that this program inherits from the
    server. `own` holds the settings given to this program directly, and `environment` this process's
    variables. `node_args` holds the running server's flags, if they are known.
    """
    kind = found.distribution
    written, warnings = _read_server(found, own, environment, node_args)
    aliases = config_yaml.from_aliases(written, own)
    server = {key: item for key, item in written.items() if key in config_yaml.KEYS} | aliases
    if data_dir := discovery.resolve_data_dir(server.get("data-dir")):
        server["data-dir"] = data_dir
    data = discovery.data_directory(kind, own.get("data-dir"), data_dir)
    if encryption := config_yaml.encryption_config(server):
        server["encryption-config"] = encryption
    for key in _RELATIVE_TO_SERVER:
        if (path := server.get(key)) and isinstance(path.value, str):
            server[key] = RawValue(str(data.server / path.value.strip()), path.origin)

    snapshots_enabled = not _is_on(server, "etcd-disable-snapshots")
    server_s3 = _is_on(server, "etcd-s3", if_unreadable=True)  # So that the bad switch is reported.
    if _SECRET in server and (beside := [key for key in S3_OPTIONS if _differs_from_default(server, key)]):
        warnings.append(
            WarningText(f"{kind} ignores its {_SECRET}, since {beside[0]} is set too", "so does this program")
        )
        del server[_SECRET]
    hidden_keys = [key for key in S3_KEYS if key in server and isinstance(server[key].value, Unreadable)]
    server = {key: item for key, item in server.items() if key not in hidden_keys}
    without_s3 = {key: item for key, item in server.items() if not key.startswith("etcd-s3")}
    values = {
        key: item.value
        for key, item in (server if server_s3 and "etcd-s3" not in aliases else without_s3).items()
        if key not in aliases and not isinstance(item.value, Unreadable)
    }

    takes_server_s3 = server_s3 or _is_on(own, "etcd-s3")
    layer = dict(server if takes_server_s3 else without_s3)
    variables = S3Variables.of(found.unit, server) if found.unit and server_s3 else None
    if _SECRET in own or _SECRET in layer:
        layer = {key: item for key, item in layer.items() if key not in S3_OPTIONS}
        if _SECRET in layer and variables and (key_id := variables.given.get("AWS_ACCESS_KEY_ID")):
            warnings.append(
                WarningText(
                    f"{kind} ignores its {_SECRET}, since {key_id.origin} is set too, but this program "
                    "uses the Secret",
                    "remove the AWS keys from that file",
                )
            )
    elif server_s3:
        unknown = [key for key in hidden_keys if key not in own and f"{key}-file" not in own]
        if unknown and not environment.get("AWS_ACCESS_KEY_ID"):
            warnings.append(
                WarningText(f"{kind} got {unknown[0]} as a flag, and hides it", "give it to this program too")
            )
    datastore = read_datastore(kind, server, data, own)
    on_sqlite = "sqlite-file" in {*datastore.settings, *own}
    detected = _from_data_directory(found, data)
    if on_sqlite:
        detected.pop("node-name", None)
        if node := sqlite.node_name(found, server, with_id=_is_on(server, "with-node-id")):
            layer["node-name"] = node
    elif _is_on(server, "with-node-id"):  # The Node's name then has a suffix, as the member's has.
        layer.pop("node-name", None)
    layer = {key: item for key, item in layer.items() if key in SETTING_NAMES and not key.startswith("token")}
    if snapshots_enabled:  # On SQLite it takes none, but the prefix must outlast a move to etcd.
        reason = f"default beside {kind}" if on_sqlite else f"default while {kind} takes snapshots too"
        layer["etcd-snapshot-name"] = RawValue(PREFIX_BESIDE_K3S, reason)
    if node_args and ("node-name" not in layer or layer["node-name"].value != node_args.node):
        layer["node-name"] = RawValue(node_args.node, f"Node {node_args.node}")

    layer = detected | datastore.settings | _token(server, data) | layer
    cluster = ClusterSettings(
        kind,
        snapshots_enabled and not datastore.is_external and not on_sqlite,
        values,
        data.member_name,
        datastore.no_etcd,
        tuple(warnings),
        problems=tuple(_ignored_values(server, own)),
        external_datastore=datastore.is_external,
        s3_variables=variables,
    )
    return cluster, layer


def _read_server(
    found: Installation, own: Layer, environment: Mapping[str, str], node_args: NodeArgs | None
) -> tuple[dict[str, RawValue], list[str]]:
    """Return the server's merged settings, and warnings about its files.

    From lowest to highest precedence, the sources are environment variables, config.yaml with its drop-ins,
    the flags in the service unit, and the running server's flags in `node_args`.
    """
    kind, unit = found.distribution, found.unit
    flags = node_args.flags if node_args else {}
    is_moved = "config" in flags and "cluster-config" not in own and not (unit and unit.config)
    files, warnings = config_yaml.read_config_with_warnings(
        Path(flags["config"]) if is_moved else found.config
    )
    variables = {key: variable_of(kind, key) for key in ("node-name", "data-dir")}
    server = {key: RawValue(environment[v], f"${v}") for key, v in variables.items() if environment.get(v)}
    server |= files
    if unit:
        server = unit.applied_to(server)
        warnings += unit.warnings
        if "://" in unit.config and not node_args:
            unknown = RawValue(Unreadable("the server fetches its settings from a URL"), str(unit.path))
            server = {"etcd-snapshot-retention": unknown} | server
    if node_args:
        origin = f"node-args of Node {node_args.node}"
        hidden = RawValue(Unreadable(f"{kind} got it as a flag, and hides it"), origin)
        server = {key: hidden for key, value in flags.items() if value == config_yaml.REDACTED} | server
        server = config_yaml.with_flags(server, flags, origin)
    return server, warnings


def _ignored_values(server: Layer, own: Layer) -> Iterator[SettingProblem]:
    """Yield a problem for each invalid value of the server's etcd-disable-snapshots, with-node-id or token.

    These values are not passed on to this program's settings, so the usual validation never sees them.
    """
    for key in ("etcd-disable-snapshots", "with-node-id"):
        if _is_on(server, key) != _is_on(server, key, if_unreadable=True):
            cause, effect = "expected true or false", "it counts as false"
            yield SettingProblem(key, server[key].origin, cause, effect, "correct it there")
    token = server.get("token")
    if token and not (_is_token(token.value) or isinstance(token.value, Unreadable) or "token" in own):
        cause, effect = "expected the token alone, on one line", "the server's token file counts"
        yield SettingProblem("token", token.origin, cause, effect, "correct it there")


def _from_data_directory(found: Installation, data: DataDirectory) -> dict[str, RawValue]:
    kind = found.distribution
    usual = f"{kind}'s layout"
    layer = {
        "distribution": RawValue(kind, "detected"),
        "cluster-config": RawValue(str(found.config), "detected"),
        "data-dir": RawValue(str(data.path), usual),
    }
    if member := data.member_name:
        layer["node-name"] = RawValue(names.node_of_member(member), str(data.etcd / "name"))
    kubeconfigs = (data.server / "cred" / "admin.kubeconfig", found.config.with_name(f"{kind}.yaml"))
    readable = [path for path in kubeconfigs if path != found.config and os.access(path, os.R_OK)]
    if readable and not discovery.in_cluster():
        layer["kubeconfig"] = RawValue(str(readable[0]), usual)
    return layer


def _token(server: Layer, data: DataDirectory) -> dict[str, RawValue]:
    """Return the setting that gives the server's token, if any.

    A file that is missing or damaged gives none, since that must stop neither a save nor a restore.
    """
    if "token" in server and _is_token(server["token"].value):
        return {"token": server["token"]}
    for item in (server.get("token-file"), RawValue(str(data.server / "token"), "the data directory")):
        with contextlib.suppress(OSError, ValueError):
            token = read_small_file(Path(str(item.value).strip())).decode("utf-8-sig").strip() if item else ""
            if item and _is_token(token):
                return {"token-file": item}
    return {}


def _is_token(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and value.strip().isprintable()


def _is_on(given: Layer, key: str, *, if_unreadable: bool = False) -> bool:
    try:
        return key in given and as_switch(given[key].value)
    except UsageError:
        return if_unreadable


def _differs_from_default(server: Layer, key: str) -> bool:
    """Whether the server's S3 option `key` is set to something other than its default.

    The server ignores its S3 config Secret if any such option is.
    """
    if key not in server:
        return False
    default, text = Fields.model_fields[key.replace("-", "_")].default, str(server[key].value).strip()
    if isinstance(default, bool):
        return _is_on(server, key, if_unreadable=True)
    try:
        return bool(default != (parse_duration(text) if key == "etcd-s3-timeout" else text))
    except UsageError:
        return True


def read_datastore(kind: Distribution, server: Layer, data: DataDirectory, own: Layer) -> ServerDatastore:
    """Work out the server's datastore and how to reach it. Blocking.

    No message repeats datastore-endpoint, which often holds a password.
    """
    endpoint, is_given = server.get("datastore-endpoint"), "etcd-endpoints" in own
    if "sqlite-file" in own:
        return ServerDatastore({})
    if not is_given and (file := sqlite.database_file(kind, server, data)):
        return ServerDatastore({"sqlite-file": file})
    # A server that finds its embedded etcd on disk ignores datastore-endpoint.
    if endpoint is None or data.has_etcd:
        return ServerDatastore(_embedded_etcd(kind, data, is_given))
    files = {ours: server[key] for key, ours in TLS_FILES.items() if key in server}
    if is_given:
        # A pod does not see db/etcd, so the setting may be left over from before a move to embedded etcd.
        files = {name: item for name, item in files.items() if os.path.exists(str(item.value))}
        return ServerDatastore(files or _embedded_etcd(kind, data, is_given), is_external=bool(files))
    scheme = re.match(r"\s*(\w+)://", endpoint.value) if isinstance(endpoint.value, str) else None
    if store := _OTHER_STORES.get(scheme[1].lower() if scheme else ""):
        no_etcd = (
            f"this {kind} keeps its data in {store} (datastore-endpoint in {endpoint.origin}), which is not "
            f"backed up here; back it up with the tools of {store}, together with {data.server}/token"
        )
        return ServerDatastore(_embedded_etcd(kind, data, is_given), is_external=True, no_etcd=no_etcd)
    endpoints = RawValue(endpoint.value, f"{endpoint.origin} (as datastore-endpoint)")
    return ServerDatastore(files | {"etcd-endpoints": endpoints}, is_external=True)


def _embedded_etcd(kind: Distribution, data: DataDirectory, endpoints_are_given: bool) -> dict[str, RawValue]:
    usual, urls = f"{kind}'s layout", data.client_urls()
    origin = str(data.etcd / "config") if urls else usual
    layer = {"etcd-endpoints": RawValue(urls or "https://127.0.0.1:2379", origin)}
    for key, name in _EMBEDDED_TLS_FILES.items():
        path = data.server / "tls" / "etcd" / name
        # For the server's own etcd a missing file is an error, which a save then names.
        if not endpoints_are_given or os.path.exists(path):
            layer[key] = RawValue(str(path), usual)
    return layer
