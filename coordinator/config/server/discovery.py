"""Finds the k3s or RKE2 server on this host, and inspects its data directory."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from coordinator.config.files import read_small_file
from coordinator.config.layers import Layer, RawValue
from coordinator.config.server.config_yaml import config_files, read_config
from coordinator.config.server.unit import ServerUnit, read_unit
from coordinator.config.yamlfile import read_pairs
from coordinator.core.errors import UsageError
from coordinator.core.files import absolute
from coordinator.core.names import Distribution

ROOT = Path("/")
_SERVICE_ACCOUNT_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")
_DISTRIBUTIONS: tuple[Distribution, ...] = ("k3s", "rke2")


@dataclass(frozen=True)
class Installation:
    """A k3s or RKE2 server that was found: its distribution, its config.yaml and its service unit."""

    distribution: Distribution
    config: Path  # It need not exist.
    unit: ServerUnit | None = None

    @property
    def root(self) -> Path:
        """Where the host's root directory is, as in /host for /host/etc/rancher/k3s/config.yaml."""
        config = absolute(self.config)
        return config.parents[3] if config.parts[-4:-2] == ("etc", "rancher") else ROOT


class DataDirectory:
    """A server's data directory, such as /var/lib/rancher/k3s. Its properties read the disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.server = path / "server"
        self.etcd = self.server / "db" / "etcd"
        self.sqlite = self.server / "db" / "state.db"

    @property
    def has_server_data(self) -> bool:
        """Whether a server, and not only an agent, has run with this directory."""
        return any(os.path.exists(self.server / part) for part in ("tls", "cred", "db/etcd", "db/state.db"))

    @property
    def has_etcd(self) -> bool:
        return any(os.path.exists(self.etcd / part) for part in ("member", "config"))

    @property
    def has_only_sqlite(self) -> bool:
        return os.path.exists(self.sqlite) and not self.has_etcd

    @property
    def is_forbidden(self) -> bool:
        """Whether this user may not look into `db`, so that what seems to be missing may be there."""
        try:
            os.stat(self.etcd / "member")
        except OSError as error:
            return isinstance(error, PermissionError)
        return False

    @property
    def member_name(self) -> str:
        try:
            return read_small_file(self.etcd / "name").decode().strip()
        except (OSError, UnicodeError):
            return ""

    def client_urls(self) -> list[str]:
        """Return the embedded etcd's client URLs, from the config file that the server writes for it.

        A damaged file gives an empty list, since it must not stop a restore.
        """
        try:
            config = {key: value for key, value, _ in read_pairs(self.etcd / "config")}
        except UsageError:
            return []
        for key in ("listen-client-urls", "advertise-client-urls"):
            urls = [url.strip() for url in str(config.get(key) or "").split(",")]
            usable = [u for u in urls if u.startswith("http") and "//0.0.0.0" not in u and "[::]" not in u]
            if usable:
                return usable
        return []


def in_cluster() -> bool:
    """Return whether this process runs in a pod that has a service account's token."""
    return "KUBERNETES_SERVICE_HOST" in os.environ and _SERVICE_ACCOUNT_TOKEN.exists()


def data_directory(distribution: Distribution, *choices: RawValue | None) -> DataDirectory:
    """Return the server's data directory: the first of `choices` that is a path, or else the default.

    `choices` are the values of data-dir from different sources, in order of precedence.
    """
    chosen = next((item.value for item in choices if item and isinstance(item.value, str | Path)), None)
    path = str(chosen).strip() if chosen else ROOT / "var/lib/rancher" / distribution
    if "\0" in str(path):
        raise UsageError("data-dir: a path cannot hold a NUL character", "remove it")
    return DataDirectory(absolute(path))


def resolve_data_dir(data_dir: RawValue | None) -> RawValue | None:
    """Resolve data-dir as the server does: relative to /, where a service starts, and with $HOME expanded."""
    if data_dir is None or not isinstance(data_dir.value, str):
        return data_dir
    path = re.sub(r"^\$(HOME\b|\{HOME\})", "~", data_dir.value.strip())
    return RawValue(path if path.startswith("~") else str(ROOT / path), data_dir.origin)


def find_installation(own: Layer, environment: Mapping[str, str]) -> Installation | None:
    """Find the server on this host. Return None if there is none, or if cluster-config is off. Blocking.

    `own` holds this program's own settings, of which cluster-config, distribution and data-dir guide the
    search. Raises `UsageError` if both k3s and RKE2 are found and nothing decides between them.
    """
    named = str(own["cluster-config"].value).strip() if "cluster-config" in own else ""
    if named.lower() in ("off", "false"):
        return None
    wanted = str(own["distribution"].value).strip().lower() if "distribution" in own else ""
    kinds = [kind for kind in _DISTRIBUTIONS if kind == wanted] or list(_DISTRIBUTIONS)

    def data(found: Installation) -> DataDirectory:
        if "data-dir" in own:
            return data_directory(found.distribution, own["data-dir"])
        values = read_config(found.config)
        values = found.unit.applied_to(values) if found.unit else values
        return data_directory(found.distribution, resolve_data_dir(values.get("data-dir")))

    def likeliest(found: list[Installation]) -> Installation:
        """Guess the distribution, when the same files could belong to either."""
        if len(found) > 1:
            directory = data(found[0])
            hints = [part.lower() for path in (directory.path, found[0].config) for part in path.parts[-2:]]
            if os.path.exists(directory.path / "agent/pod-manifests/etcd.yaml") or "rke2" in hints:
                return found[-1]
            if not directory.has_server_data and data(found[-1]).has_server_data:
                return found[-1]
        return found[0]

    if named:
        path = absolute(named)
        path = path / "config.yaml" if os.path.isdir(path) else path
        chosen = likeliest([_with_config(kind, path) for kind in kinds])
        if not config_files(path) and not data(chosen).has_server_data:
            raise UsageError(
                f"there is no {path}, nor a server's data in {data(chosen).path}", "fix the path"
            )
        return chosen
    moved = {kind: environment.get(f"{kind.upper()}_CONFIG_FILE") for kind in kinds}
    candidates = [
        _with_config(kind, Path(file)) if (file := moved[kind]) else _as_installed(kind, ROOT)
        for kind in [kind for kind in kinds if moved[kind]] or kinds
    ]
    present = [
        found
        for found in candidates
        if config_files(found.config) or os.path.exists(found.config.with_name(f"{found.distribution}.yaml"))
    ]
    with_data = [found for found in candidates if data(found).has_server_data]
    if "data-dir" in own and with_data:
        return present[0] if len(present) == 1 else likeliest(with_data)
    best = [found for found in with_data if data(found).has_etcd] or with_data or present
    best = best or [found for found in candidates if found.unit and found.unit.applied_to({})]
    if len(best) > 1:
        raise UsageError("this host has files of both k3s and RKE2", "set distribution to the one that runs")
    return best[0] if best else None


def _as_installed(kind: Distribution, root: Path) -> Installation:
    unit = read_unit(kind, root)
    config = unit.config if unit and unit.config and "://" not in unit.config else None
    return Installation(kind, root / (config or f"etc/rancher/{kind}/config.yaml").lstrip("/"), unit)


def _with_config(kind: Distribution, config: Path) -> Installation:
    """Describe the server whose config.yaml is at `config`.

    The path may show that the host's root is mounted elsewhere, as in /host/etc/rancher/k3s/config.yaml. The
    server's service unit is then looked up under that root. It is included only if it starts the server with
    this config file.
    """
    installed = _as_installed(kind, Installation(kind, config).root)
    return Installation(kind, config, installed.unit if installed.config == absolute(config) else None)
