"""What the procedures of all kinds of cluster need: health probes, and putting a kit's files back."""

import asyncio
import contextlib
import hashlib
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path, PurePosixPath

from coordinator.core.errors import CoordinatorError
from coordinator.core.threads import in_thread
from coordinator.core.timeouts import TIMEOUTS
from coordinator.datastores.etcd.members import MemberProbe
from coordinator.host.kit import Kit, KitEntry
from coordinator.kube.api import open_api
from coordinator.recover.plan import Plan
from coordinator.recover.procedure import Job

OWN_NAME = "etcd-snapshot-coordinator"  # Of the systemd unit and of the Helm chart.
# A probe is repeated, so it gives up early.
PROBE_SECONDS = 3
API_TIMEOUTS = replace(TIMEOUTS, kube_request=5.0)


async def listens(address: str, port: int) -> bool:
    """Whether something accepts connections at a port."""
    try:
        async with asyncio.timeout(PROBE_SECONDS):
            _, writer = await asyncio.open_connection(address, port)
    except OSError:  # A timeout too: that host is down.
        return False
    writer.close()
    return True


def is_recovered(plan: Plan, member: MemberProbe | None) -> bool:
    """Whether a member runs on restored data: that of this plan, or of a later one."""
    return member is not None and member.revision >= plan.start_revision


def planned_cluster_id(plan: Plan) -> str:
    """Return the id that etcd derives from the plan's members and cluster token, in hexadecimal."""

    def short_hash(content: bytes) -> bytes:
        return hashlib.sha1(content, usedforsecurity=False).digest()[:8]

    members = (
        short_hash((host.peer_url + plan.cluster_token).encode()) for host in plan.hosts if host.member
    )
    return f"{int.from_bytes(short_hash(b''.join(sorted(members)))):x}"


async def api_is_ready(kubeconfig: Path) -> bool:
    """Whether the kubeconfig's API server answers /readyz with success. A missing kubeconfig gives False."""
    with contextlib.suppress(CoordinatorError):
        async with open_api(kubeconfig, API_TIMEOUTS) as api:
            return await api.is_ready()
    return False


def is_below(path: str, tops: Collection[str | Path]) -> bool:
    """Whether a path is one of `tops`, or lies in one of them."""
    return any(PurePosixPath(path).is_relative_to(top) for top in tops)


def own_files(kit: Kit) -> dict[str, KitEntry]:
    """Return the files that the kit holds only for the coordinator, and their directories, parents first."""
    files = set(kit.manifest.coordinator_files)
    parents = {str(parent) for path in files for parent in PurePosixPath(path).parents}
    return {path: kit.entries[path] for path in sorted(kit.entries) if path in files or path in parents}


def cluster_files(kit: Kit, skip: Collection[str | Path] = ()) -> dict[str, KitEntry]:
    """Return the kit's entries, parents first, but the coordinator's own and those at or below `skip`."""
    own = own_files(kit).keys()
    shared = {str(parent) for path in kit.entries.keys() - own for parent in PurePosixPath(path).parents}
    wanted = sorted(kit.entries.keys() - (own - shared))
    return {path: kit.entries[path] for path in wanted if not is_below(path, skip)}


async def put_files(job: Job, entries: dict[str, KitEntry]) -> None:
    """Put entries at their paths on the host, in a way that `undo` takes back. What was there moves aside."""
    for path in sorted(entries):
        await in_thread(job.progress.put, job.machine.path(path), entries[path])
