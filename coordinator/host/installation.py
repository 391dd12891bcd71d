"""Reads the facts about this host that change a restore: its systemd unit, Rancher and kubeadm."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from coordinator.config.files import MAX_FILE_BYTES, read_small_file
from coordinator.config.server import discovery
from coordinator.config.server.unit import UnitFiles, may_hold_a_secret, systemd_services
from coordinator.config.settings import Settings

KUBEADM_MANIFESTS = Path("/etc/kubernetes/manifests")
_RANCHER_DROP_IN = "50-rancher.yaml"


@dataclass(frozen=True)
class ServerService:
    """The systemd unit that starts k3s or RKE2 on this host."""

    name: str
    command: tuple[str, ...] = ()  # Empty if it is not known, or must not be printed.
    environment_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class KubeadmMember:
    """This host's etcd member, as its static pod describes it. The defaults are kubeadm's."""

    name: str = ""
    peer_urls: str = ""
    data_directory: Path = Path("/var/lib/etcd")
    metrics_url: str = "http://127.0.0.1:2381"


def server_config(settings: Settings) -> Path:
    """Return the path of the config.yaml of k3s or RKE2. On a new host it need not exist."""
    named = Path(settings.cluster_config)
    if named.is_absolute():
        return named / "config.yaml" if os.path.isdir(named) else named
    return Path("/etc/rancher", settings.distribution, "config.yaml")


def server_service(settings: Settings) -> ServerService | None:
    """Read the systemd unit that starts k3s or RKE2 on this host, or return None if there is none. Blocking.

    The result's command is meant to be printed. It is empty if any argument might be a secret or is not
    printable, or if the unit does not run the server's binary directly by an absolute path.
    """
    found = discovery.find_installation(settings.sources.own, settings.sources.environment)
    if not (found and found.unit):
        return None
    for service in systemd_services(UnitFiles(discovery.ROOT), found.distribution):
        if service.path == found.unit.path:
            words = service.command
            direct = os.path.basename(words[0]) == found.distribution and words[0].startswith("/")
            printable = all(word.isprintable() and not may_hold_a_secret(word) for word in words)
            # The server refuses two spellings of one flag, and the steps add --server.
            command = tuple(re.sub("^-s(?==|$)", "--server", word) for word in words)
            shown = command if direct and printable else ()
            return ServerService(service.name, shown, service.environment_files)
    return None


def rancher_manages_host(settings: Settings) -> bool:
    """Whether Rancher has written this server's configuration. Blocking."""
    reads_host = settings.cluster_config.lower() not in ("", "off", "false")
    return reads_host and os.path.exists(f"{server_config(settings)}.d/{_RANCHER_DROP_IN}")


def kubeadm_member() -> KubeadmMember | None:
    """Describe this host's etcd member from kubeadm's static pod manifest, `etcd.yaml`. Blocking.

    Return None if the manifest is missing or cannot be read or parsed.
    """
    path = discovery.ROOT / KUBEADM_MANIFESTS.relative_to("/") / "etcd.yaml"
    try:
        pod = yaml.safe_load(read_small_file(path, MAX_FILE_BYTES))["spec"]
        container = pod["containers"][0]
        words = [*container.get("command", []), *container.get("args", [])]
        flags = dict(word.partition("=")[::2] for word in words)
        volumes = {
            volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod.get("volumes", [])
        }
        return KubeadmMember(
            flags.get("--name", ""),
            flags.get("--initial-advertise-peer-urls", ""),
            Path(volumes.get("etcd-data") or flags["--data-dir"]),
            flags.get("--listen-metrics-urls", KubeadmMember.metrics_url).split(",")[0],
        )
    except (OSError, yaml.YAMLError, LookupError, TypeError, AttributeError, ValueError, RecursionError):
        return None
