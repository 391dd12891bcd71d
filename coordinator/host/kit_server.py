"""Collects the part of a recovery kit that is particular to a k3s or RKE2 server."""

import csv
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from coordinator.config.server import discovery
from coordinator.config.server.config_yaml import REDACTED
from coordinator.config.server.discovery import Installation
from coordinator.config.server.settings import read_cluster
from coordinator.config.server.unit import UNKNOWN, UnitFiles, openrc_services, systemd_services
from coordinator.config.settings import Sources
from coordinator.config.values import TRUE_WORDS
from coordinator.core.errors import TransientError
from coordinator.host.kit import KitManifest, Role, plain_path
from coordinator.host.kit_reader import HostReader
from coordinator.host.kit_references import (
    ENCRYPTION_FLAG,
    Setting,
    flags_in,
    last_value,
    resolved,
    settings_in,
    take_encryption_config,
    take_named_files,
    through_mounts,
)
from coordinator.host.kit_units import take_unit

_SHORT_FLAGS = {"t": "token", "c": "config", "d": "data-dir", "s": "server"}
_RANCHER_DROP_IN = "50-rancher.yaml"
# The temporary drop-ins of the runbook's steps, and of `recover apply`.
_RESTORE_DROP_IN, _RECOVERY_DROP_IN = "zz-restore.yaml", "zzz-recovery-in-progress.yaml"
# The server writes these anew by itself. The second is a marker from `certificate rotate` for its next start.
_VOLATILE_TLS = (
    *("dynamic-cert.json", "dynamic-cert-regenerate"),
    *("temporary-certs", "kube-controller-manager", "kube-scheduler"),
)
_K3S_MANIFESTS = re.compile(
    r"(ccm|coredns|local-storage|rolebindings|runtimes|traefik|gateway-api-crd)\.yaml|metrics-server"
)
_RKE2_CHARTS = ("rke2-", "rancher-vsphere-", "harvester-")
_OWN_PODS = re.compile(r"(etcd|kube-(apiserver|scheduler|proxy)|(kube|cloud)-controller-manager)\.yaml")


@dataclass(frozen=True)
class Server:
    """A k3s or RKE2 installation, and its data directory as this process sees it."""

    installation: Installation
    data: Path

    @property
    def root(self) -> Path:
        """Where the host's root directory is. A path like /host/etc/rancher/k3s/config.yaml shows that."""
        config = self.installation.config.absolute()
        return config.parents[3] if config.parts[-4:-2] == ("etc", "rancher") else discovery.ROOT


def find_server(sources: Sources) -> Server | None:
    """Find the k3s or RKE2 installation on this host. Blocking. It may be an agent's."""
    found = discovery.find_installation(sources.own, sources.environment)
    if found is None:
        return None
    _, inherited = read_cluster(found, sources.own, sources.environment, sources.node_args)
    data = discovery.data_directory(found.distribution, sources.own.get("data-dir"), inherited["data-dir"])
    return Server(found, data.path)


def has_run_as_server(reader: HostReader, server: Server) -> bool:
    """Whether the installation is a server's, and has been started."""
    data = reader.on_host(server.data)
    return any(reader.exists(f"{data}/server/{part}") for part in ("token", "tls", "cred"))


def collect_server(
    reader: HostReader, server: Server, node: str, node_arguments: Sequence[str] | None
) -> KitManifest:
    """Take the server's files, and return what they say of it. Raises `TransientError` during a recovery."""
    kind, data = server.installation.distribution, reader.on_host(server.data)
    home = f"{data}/server"
    for name in ("token", "tls/server-ca.crt", "tls/server-ca.key", "cred/passwd"):
        reader.take(f"{home}/{name}")
    reader.take_tree(f"{home}/cred")
    reader.take_tree(f"{home}/tls", skip=lambda path: posixpath.basename(path) in _VOLATILE_TLS)
    for name in ("agent-token", "node-token"):
        reader.take(f"{home}/{name}", optional=True)

    unit, arguments, variables = _take_service(reader, server.installation)
    source: Literal["unit", "node", ""] = "" if arguments is None else "unit"
    config = reader.on_host(server.installation.config)
    if arguments is None and node_arguments:
        moved = last_value(_long(flags_in(node_arguments)), "config")
        config = reader.on_host(moved) if moved.startswith("/") else config
    in_files = _take_config(reader, config, f"/etc/rancher/{kind}")
    if arguments is None and node_arguments:
        source, arguments = "node", _from_annotation(reader, node_arguments, in_files, home)
    elif arguments is None:
        reader.lacks(
            f"the flags of {kind}", "neither its unit nor its Node's node-args annotation gives them"
        )
    settings = [*variables, *in_files, *_long(flags_in(arguments or []))]

    paths: dict[Role, str] = {"token": f"{home}/token", "server-config": config, "server-data": data}
    if unit:
        paths["server-unit"] = unit
    if encryption := _take_inputs(reader, settings, home, f"/etc/rancher/{kind}/registries.yaml"):
        paths["encryption-config"] = encryption
    has_no_agent = dict(settings).get("disable-agent", "false").lower() in ("", *TRUE_WORDS)
    reader.take("/etc/rancher/node/password", optional=has_no_agent)
    reader.take("/etc/rancher/node/id", optional=True)  # The suffix of with-node-id.
    _take_additions(reader, data, kind)
    return KitManifest(
        kind=kind,
        node=node,
        address=last_value(settings, "node-ip").split(",")[0].strip(),
        paths=paths,
        server_arguments=[word.encode(errors="replace").decode() for word in arguments or []],
        arguments_from=source,
        under_rancher=reader.exists(f"{config}.d/{_RANCHER_DROP_IN}"),
    )


def _long(flags: list[Setting]) -> list[Setting]:
    return [(_SHORT_FLAGS.get(name, name), value) for name, value in flags]


def _take_service(reader: HostReader, found: Installation) -> tuple[str, list[str] | None, list[Setting]]:
    """Take the server's unit or OpenRC script.

    Return its path, the flags after `server` if they are known, and its variables under the names of flags.
    """
    kind, files = found.distribution, UnitFiles(reader.root)
    services = (*systemd_services(files, kind), *openrc_services(files, kind))
    service = next((one for one in services if found.unit and one.path == found.unit.path), None)
    if service is None:
        return take_unit(reader, "k3s" if kind == "k3s" else "rke2-server"), None, []
    if service.path.parent.name == "init.d":
        script = reader.on_host(service.path)
        for path in (script, f"/etc/conf.d/{service.name}"):
            reader.take(path, optional=True)
        unit = script if reader.has_file(script) else ""
    else:
        unit = take_unit(reader, service.name)
    # OpenRC's script sends the output to a log.
    words = list(itertools.takewhile(lambda word: not word.startswith((">", "2>")), service.command))
    is_known = "server" in words and not any(UNKNOWN in word for word in words)
    prefix = f"{kind.upper()}_"
    variables = [
        (name.removeprefix(prefix).lower().replace("_", "-"), str(item.value))
        for name, item in service.variables.items()
        if name.startswith((prefix, "AWS_")) and name != f"{prefix}CONFIG_FILE"
    ]
    return unit, words[words.index("server") + 1 :] if is_known else None, variables


def _take_config(reader: HostReader, config: str, directory: str) -> list[Setting]:
    """Take config.yaml, its drop-ins and all else in the usual `directory`. Return the merged settings."""
    kubeconfig = f"{directory}/{posixpath.basename(directory)}.yaml"  # The server writes it at each start.

    def is_unwanted(path: str) -> bool:
        return path == kubeconfig or posixpath.basename(path) == _RESTORE_DROP_IN

    if reader.exists(temporary := f"{config}.d/{_RECOVERY_DROP_IN}"):
        raise TransientError(
            f"no recovery kit is made during a recovery, and {temporary} shows one",
            "finish it with 'coordinator recover apply', or take it back with 'coordinator recover undo'",
        )
    reader.take(config, optional=reader.exists(posixpath.dirname(config)))
    reader.take_tree(f"{config}.d", optional=True, skip=is_unwanted)
    for name in ("registries.yaml", *(name for name in reader.names_in(directory) if name.endswith(".env"))):
        reader.take(f"{directory}/{name}", optional=True)
    reader.take_extras(directory, skip=is_unwanted)

    drop_ins = (f"{config}.d/{name}" for name in reader.names_in(f"{config}.d"))
    merged: dict[str, list[str]] = {}
    for path in (config, *(path for path in drop_ins if path.lower().endswith((".yaml", ".yml")))):
        document = None if is_unwanted(path) else reader.document(path)
        for written, value in document.items() if isinstance(document, dict) else ():
            name = _SHORT_FLAGS.get(key := str(written).removesuffix("+"), key)
            earlier = merged.get(name, []) if key != written else []
            merged[name] = [*earlier, *(text for _, text in settings_in(value))]
    return [(name, value) for name, values in merged.items() for value in values]


def _from_annotation(
    reader: HostReader, annotation: Sequence[str], in_files: list[Setting], home: str
) -> list[str]:
    """Work out the server's flags from its Node's node-args annotation.

    That starts with the settings of the files, splits `--a=b` in two, and masks secrets.
    """
    from_files, arguments = Counter(name for name, _ in in_files), []
    for name, value in _long(flags_in(annotation)):
        if from_files[name] > 0:
            from_files[name] -= 1
        elif value != REDACTED:
            arguments.append(f"--{name}={value}" if value else f"--{name}")
        elif name == "agent-token" and (password := _agent_password(reader, home)):
            arguments.append(f"--{name}={password}")
        elif name != "token":  # The server finds that in its data directory.
            why = "the server masks it in its Node's annotation, and its unit cannot be read"
            reader.lacks(f"the value of --{name}", why, needed=not name.startswith("etcd-s3-"))
    return arguments


def _agent_password(reader: HostReader, home: str) -> str:
    lines = reader.peek(f"{home}/cred/passwd").decode(errors="replace").splitlines()
    try:
        return next((row[0] for row in csv.reader(lines) if row[1:2] == ["node"]), "")
    except csv.Error:
        return ""


def _take_inputs(reader: HostReader, settings: list[Setting], home: str, registries: str) -> str:
    """Take the files that the server's settings name. Return the path of its EncryptionConfiguration."""
    passed_on = [
        flag for name, value in settings if name.endswith("-arg") for flag in flags_in([f"-{value.strip()}"])
    ]
    extra_mounts = (value.split(":") for name, value in settings if name.endswith("-extra-mount"))
    mounts = {plain_path(parts[1]): parts[0] for parts in extra_mounts if len(parts) > 1}

    def locate(path: str) -> str:
        return through_mounts(mounts, path) or path

    def is_relative_file(value: str) -> bool:
        """Whether a file of this name lies in `home`, where the server works."""
        return not value.startswith("/") and bool(reader.peek(resolved(home, value)))

    if log := last_value(passed_on, "audit-log-path"):
        reader.exclude_log(locate(resolved(home, log)))
    own = f"{home}/cred/encryption-config.json"
    named = last_value(passed_on, ENCRYPTION_FLAG)
    encryption = reader.on_host(locate(resolved(home, named))) if named else own if reader.exists(own) else ""
    if encryption:
        take_encryption_config(reader, encryption)
    inputs = [
        (name, resolved(home, value) if is_relative_file(value) else value)
        for name, value in (*settings, *passed_on)
        if (name, value) not in (("private-registry", registries), ("config", last_value(settings, "config")))
    ]
    take_named_files(reader, [*inputs, *settings_in(reader.document(registries))], locate)
    return encryption


def _take_additions(reader: HostReader, data: str, kind: str) -> None:
    """Take the manifests and templates that the user has put into the data directory."""
    manifests = f"{data}/server/manifests"

    def is_packaged(path: str) -> bool:
        name = posixpath.relpath(path, manifests)
        if kind == "k3s":
            return bool(_K3S_MANIFESTS.fullmatch(name))
        # A user's HelmChartConfig is often named like rke2-canal-config.yaml.
        return name.startswith(_RKE2_CHARTS) and b"chartContent:" in reader.peek(path)

    def is_own_pod(path: str) -> bool:
        return bool(_OWN_PODS.fullmatch(posixpath.basename(path)))

    for name in ("config.toml.tmpl", "config-v3.toml.tmpl"):
        reader.take(f"{data}/agent/etc/containerd/{name}", needed=False, optional=True)
    reader.take_extras(f"{data}/agent/pod-manifests", skip=is_own_pod)
    # What these describe is in etcd too.
    reader.take_extras(manifests, skip=is_packaged)
