"""Collects the part of a recovery kit that is particular to a kubeadm host."""

import posixpath
import shlex
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from coordinator.core.errors import TransientError
from coordinator.host.kit import KitManifest, Role, plain_path
from coordinator.host.kit_reader import HostReader
from coordinator.host.kit_references import (
    ENCRYPTION_FLAG,
    Setting,
    flags_in,
    is_system_path,
    last_value,
    take_encryption_config,
    take_named_files,
    through_mounts,
)
from coordinator.host.kit_units import find_service, take_unit

_KUBERNETES, _KUBELET = "/etc/kubernetes", "/var/lib/kubelet"
_MANIFESTS = f"{_KUBERNETES}/manifests"
_STOPPED = f"{_KUBERNETES}/manifests.stopped"  # Where the runbook's steps put the manifests.
_CONTROL_PLANE = ("kube-apiserver.yaml", "etcd.yaml", "kube-controller-manager.yaml", "kube-scheduler.yaml")
# A worker has /etc/kubernetes too, but none of these.
_SIGNS = ("manifests/kube-apiserver.yaml", "manifests/etcd.yaml", "pki/sa.key", "pki/etcd/ca.crt")


@dataclass(frozen=True)
class _Container:
    """A container of a static pod."""

    flags: list[Setting]
    mounts: dict[str, str]  # The host's path, by mount point.

    def file_of(self, flag: str) -> str | None:
        """Return the host's path of the file that a flag names."""
        value = last_value(self.flags, flag)
        return through_mounts(self.mounts, value) if value.startswith("/") else None


def is_kubeadm_host(reader: HostReader) -> bool:
    """Whether this is a control-plane host of kubeadm."""
    return any(reader.exists(f"{_KUBERNETES}/{sign}") for sign in _SIGNS)


def collect_kubeadm(reader: HostReader, node: str) -> KitManifest:
    """Take the host's files, and return what they say of it. Raises `TransientError` during a recovery."""
    _require_manifests_in_place(reader)
    for name in _CONTROL_PLANE:
        reader.take(f"{_MANIFESTS}/{name}")
    others = [name for name in reader.names_in(_MANIFESTS) if name.endswith((".yaml", ".yml", ".json"))]
    pods = {
        name: _take_static_pod(reader, f"{_MANIFESTS}/{name}")
        for name in dict.fromkeys((*_CONTROL_PLANE, *others))
        if not name.startswith(".")  # The kubelet skips these.
    }
    api_server, etcd = (next(iter(pods[name]), _Container([], {})) for name in _CONTROL_PLANE[:2])
    paths: dict[Role, str] = {}
    if encryption := api_server.file_of(ENCRYPTION_FLAG):
        paths["encryption-config"] = reader.on_host(encryption)
        take_encryption_config(reader, paths["encryption-config"])
    reader.take(f"{_KUBERNETES}/admin.conf")
    reader.take_tree(f"{_KUBERNETES}/pki")
    reader.take_tree(_MANIFESTS)
    paths["kubelet-config"] = _take_kubelet(reader)

    # kubeadm keeps copies of etcd's data and of old manifests in tmp.
    unwanted = {f"{_KUBERNETES}/tmp", _STOPPED, etcd.file_of("data-dir")}
    reader.take(f"{_KUBERNETES}/super-admin.conf", needed=False, optional=True)
    reader.take_extras(_KUBERNETES, skip=unwanted.__contains__)
    peer_url = last_value(etcd.flags, "initial-advertise-peer-urls")
    address = host_of(peer_url) or last_value(api_server.flags, "advertise-address")
    return KitManifest(kind="kubeadm", node=node, address=address, paths=paths)


def host_of(urls: str) -> str:
    """Return the host of the first of some comma-separated URLs, or an empty string."""
    try:
        return urlsplit(urls.split(",", maxsplit=1)[0]).hostname or ""
    except ValueError:
        return ""


def _require_manifests_in_place(reader: HostReader) -> None:
    """Refuse to describe a host whose control plane is stopped for a restore."""
    places = [_STOPPED] + [
        f"{directory}/{name}{below}"
        for directory in (_KUBERNETES, _MANIFESTS)
        for name in reader.names_in(directory)
        if name.startswith((".recovery-", ".before-recovery-"))
        for below in ("", "/manifests")
    ]
    for name in _CONTROL_PLANE:
        moved = next((place for place in places if name in reader.names_in(place)), None)
        if moved and not reader.exists(f"{_MANIFESTS}/{name}"):
            raise TransientError(
                f"no recovery kit is made while {name} is in {moved}, as it is during a restore",
                f"finish the restore, or move the file back to {_MANIFESTS}",
            )


def _take_static_pod(reader: HostReader, path: str) -> list[_Container]:
    """Take the files that a static pod mounts or names, and return its containers."""
    try:
        pod = reader.document(path)["spec"]
        volumes = {one["name"]: one["hostPath"] for one in pod.get("volumes") or [] if one.get("hostPath")}
        containers = [
            _container(one, volumes) for one in (*pod["containers"], *(pod.get("initContainers") or []))
        ]
        mounted = [(reader.on_host(one["path"]), one.get("type", "")) for one in volumes.values()]
    except (LookupError, TypeError, AttributeError, ValueError):
        is_needed = posixpath.basename(path) in _CONTROL_PLANE
        if reader.has_file(path) or not is_needed:
            reader.lacks(f"the files that {path} names", "it is not a pod's manifest", needed=is_needed)
        return []
    for log in filter(None, (container.file_of("audit-log-path") for container in containers)):
        reader.exclude_log(log)
    for source, kind in mounted:
        if source.endswith(".log") or is_system_path(source):
            continue
        if kind == "Directory":  # The pod does not start without it.
            reader.take_directory(source)
        elif kind in ("File", "FileOrCreate") or reader.peek(source):
            reader.take(source)
        elif not kind and reader.in_pod and posixpath.splitext(source)[1] and not reader.exists(source):
            reader.take(source)  # Only its name shows that it is a file. This notes it as missing.
    for container in containers:
        take_named_files(reader, container.flags, partial(through_mounts, container.mounts))
    return containers


def _container(container: Any, volumes: dict[str, Any]) -> _Container:
    words = [*(container.get("command") or []), *(container.get("args") or [])]
    if words[1:2] == ["-c"] and posixpath.basename(words[0]) in ("sh", "bash"):
        words = shlex.split(words[2])
    mounts = {
        plain_path(mount["mountPath"]): f"{volumes[mount['name']]['path']}/{mount.get('subPath', '')}"
        for mount in container.get("volumeMounts") or []
        if mount["name"] in volumes
    }
    return _Container(flags_in(words), mounts)


def _take_kubelet(reader: HostReader) -> str:
    """Take the kubelet's configuration, flags and certificates. Return the path of its configuration."""
    service = find_service(reader, "kubelet")
    flags_file = f"{_KUBELET}/kubeadm-flags.env"
    if service and not reader.in_pod:  # A pod does not see the drop-ins below /usr.
        flags = flags_in(service.command)
    else:
        reader.take(flags_file)
        text = b" ".join(map(reader.peek, (flags_file, "/etc/default/kubelet", "/etc/sysconfig/kubelet")))
        flags = flags_in(text.decode(errors="replace").replace('="', " ").replace('"', " ").split())
        flags += flags_in(service.command if service else [])
    # kubeadm deletes the file of --bootstrap-kubeconfig once the node has joined.
    flags = [flag for flag in flags if flag[0] != "bootstrap-kubeconfig"]
    usual = {"config": f"{_KUBELET}/config.yaml", "kubeconfig": f"{_KUBERNETES}/kubelet.conf"}
    flags = [*(flag for flag in usual.items() if not last_value(flags, flag[0]).startswith("/")), *flags]
    take_named_files(reader, flags)
    take_unit(reader, "kubelet", packaged=False)
    for path in (flags_file, f"{_KUBELET}/instance-config.yaml"):
        reader.take(path, optional=True)
    for directory in (last_value(flags, "cert-dir") or f"{_KUBELET}/pki", last_value(flags, "config-dir")):
        if directory.startswith("/"):
            reader.take_tree(reader.on_host(directory))
    config = reader.on_host(last_value(flags, "config"))
    if not reader.peek(config):  # The chart's mount makes an empty file where the host has none.
        reader.lacks(config, "it is empty")
    return config
