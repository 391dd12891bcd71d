"""Works out the versions that go into sidecars and kits, and remembers them for when Kubernetes is down."""

import asyncio
import contextlib
import re
from pathlib import Path

import structlog
from pydantic import BaseModel, ConfigDict

from coordinator.core.disks import disk_at
from coordinator.core.errors import describe
from coordinator.core.files import write_file
from coordinator.core.names import ClusterKind
from coordinator.host.installation import kubeadm_member
from coordinator.kube.facts import Facts

log = structlog.get_logger()

_VERSION = re.compile(r"(v(\d{1,4})\.(\d{1,4})\.(\d{1,4})(?:-[\w.-]{1,60})?)(?:\+([\w.-]{1,60}))?", re.ASCII)
_KINDS_IN_VERSIONS: tuple[ClusterKind, ...] = ("k3s", "rke2")


class ClusterVersions(BaseModel):
    """What the cluster runs. Empty values are not known."""

    model_config = ConfigDict(frozen=True)

    version: int = 1  # Of the file in the state directory.
    kubernetes: str = ""  # Such as v1.31.4.
    distribution: str = ""  # What to install, such as v1.31.4+k3s1. It is known only together with `kind`.
    kind: ClusterKind | None = None


def versions_in(facts: Facts, *, kubeadm_host: bool = False) -> ClusterVersions:
    """Return the highest version that the API server or an etcd node reports.

    During an upgrade they differ, and only the highest is sure to read all that is in etcd.
    """
    reported = filter(None, map(_VERSION.fullmatch, sorted({facts.server_version, *facts.node_versions})))
    highest = max(
        reported,
        key=lambda one: (*map(int, one.group(2, 3, 4)), "-" not in one[1], one[5] or ""),
        default=None,
    )
    if not highest:
        return ClusterVersions()
    kind = next((kind for kind in _KINDS_IN_VERSIONS if (highest[5] or "").startswith(kind)), None)
    kind = kind or ("kubeadm" if facts.kubeadm_nodes or kubeadm_host else None)
    return ClusterVersions(kubernetes=highest[1], distribution=highest[0] if kind else "", kind=kind)


class KnownVersions:
    """Keeps the cluster's versions in `versions.json`, since a process may start while Kubernetes is down."""

    def __init__(self, state_directory: Path) -> None:
        self._path, self._disk = state_directory / "versions.json", disk_at(state_directory)
        self._known: ClusterVersions | None = None
        self._kubeadm_host = False

    async def load(self) -> None:
        """Read the file and look for kubeadm's manifest, once. A round does this while it asks Kubernetes."""
        if self._known is None:
            stored = ClusterVersions()
            with contextlib.suppress(OSError, ValueError):
                stored = ClusterVersions.model_validate_json(
                    await self._disk.run_briefly(self._path.read_bytes)
                )
            self._kubeadm_host = await asyncio.to_thread(kubeadm_member) is not None
            self._known = self._known or stored

    async def given(self, facts: Facts) -> ClusterVersions:
        """Return the versions in `facts`, or else those last seen. Never raises."""
        await self.load()
        found = versions_in(facts, kubeadm_host=self._kubeadm_host)
        if found.kubernetes and found != self._known:
            self._known = found
            try:
                content = found.model_dump_json().encode()
                await self._disk.run_briefly(write_file, self._path, content, durable=False)
            except OSError as error:
                log.warning("cannot use the state directory", path=str(self._path), error=describe(error))
        return self._known or found
