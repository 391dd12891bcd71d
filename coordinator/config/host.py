"""Finding k3s or RKE2 on this host, and what its data directory tells."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from coordinator.config.files import read_small_file
from coordinator.config.given import Given
from coordinator.config.server_config import config_files, read_config
from coordinator.config.yamlfile import read_pairs
from coordinator.model.errors import UsageError
from coordinator.model.names import Distribution
from coordinator.runtime.files import absolute

ROOT = Path("/")
_DISTRIBUTIONS: tuple[Distribution, ...] = ("k3s", "rke2")


@dataclass(frozen=True)
class Installation:
    distribution: Distribution
    config: Path  # It need not exist.


class DataDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.server = path / "server"
        self.etcd = self.server / "db" / "etcd"

    @property
    def is_a_servers(self) -> bool:
        return any(os.path.exists(self.server / part) for part in ("tls", "cred", "db/etcd", "db/state.db"))

    @property
    def has_etcd(self) -> bool:
        return any(os.path.exists(self.etcd / part) for part in ("member", "config"))

    @property
    def has_only_sqlite(self) -> bool:
        return os.path.exists(self.server / "db" / "state.db") and not self.has_etcd

    @property
    def member_name(self) -> str:
        try:
            return read_small_file(self.etcd / "name").decode().strip()
        except (OSError, UnicodeError):
            return ""

    def client_urls(self) -> list[str]:
        """From the file that the server writes for its etcd. Damage to it must not stop a restore."""
        try:
            config = {key: value for key, value, _ in read_pairs(self.etcd / "config")}
        except UsageError:
            return []
        for key in ("listen-client-urls", "advertise-client-urls"):
            urls = [url.strip() for url in str(config.get(key) or "").split(",")]
            if usable := [
                u for u in urls if u.startswith("http") and "//0.0.0.0" not in u and "[::]" not in u
            ]:
                return usable
        return []


def data_directory(distribution: Distribution, *choices: Given | None) -> DataDirectory:
    chosen = next((item.value for item in choices if item and isinstance(item.value, str | Path)), None)
    path = str(chosen).strip() if chosen else ROOT / "var/lib/rancher" / distribution
    if "\0" in str(path):
        raise UsageError("data-dir: a path cannot hold a NUL character; remove it")
    return DataDirectory(absolute(path))


def find_installation(own: Mapping[str, Given], environment: Mapping[str, str]) -> Installation | None:
    named = str(own["cluster-config"].value).strip() if "cluster-config" in own else ""
    if named.lower() in ("off", "false"):
        return None
    wanted = str(own["distribution"].value).strip().lower() if "distribution" in own else ""
    kinds = [kind for kind in _DISTRIBUTIONS if kind == wanted] or list(_DISTRIBUTIONS)

    def data(found: Installation) -> DataDirectory:
        return data_directory(
            found.distribution, own.get("data-dir") or read_config(found.config).get("data-dir")
        )

    def likeliest(found: list[Installation]) -> Installation:
        """Among readings of the same files."""
        if len(found) > 1:
            directory = data(found[0])
            hints = [part.lower() for path in (directory.path, found[0].config) for part in path.parts[-2:]]
            if os.path.exists(directory.path / "agent/pod-manifests/etcd.yaml") or "rke2" in hints:
                return found[-1]
            if not directory.is_a_servers and data(found[-1]).is_a_servers:
                return found[-1]
        return found[0]

    if named:
        path = absolute(named)
        path = path / "config.yaml" if os.path.isdir(path) else path
        chosen = likeliest([Installation(kind, path) for kind in kinds])
        if not config_files(path) and not data(chosen).is_a_servers:
            raise UsageError(f"there is no {path}, nor a server's data in {data(chosen).path}; fix the path")
        return chosen
    moved = {kind: environment.get(f"{kind.upper()}_CONFIG_FILE") for kind in kinds}
    candidates = [
        Installation(kind, Path(moved[kind] or ROOT / "etc/rancher" / kind / "config.yaml"))
        for kind in [kind for kind in kinds if moved[kind]] or kinds
    ]
    present = [
        found
        for found in candidates
        if config_files(found.config) or os.path.exists(found.config.with_name(f"{found.distribution}.yaml"))
    ]
    with_data = [found for found in candidates if data(found).is_a_servers]
    if "data-dir" in own and with_data:
        return present[0] if len(present) == 1 else likeliest(with_data)
    best = [found for found in with_data if data(found).has_etcd] or with_data or present
    if len(best) > 1:
        raise UsageError("this host has files of both k3s and RKE2; set distribution to the one that runs")
    return best[0] if best else None
