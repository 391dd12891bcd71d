"""The reasons for which `recover apply` refuses a host, other than its peers. Nothing here changes it."""

import contextlib
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from coordinator.core.errors import CoordinatorError, PermanentError, UsageError
from coordinator.core.files import spare_bytes
from coordinator.core.mounts import mount_points
from coordinator.core.names import token_hash
from coordinator.host.installation import rancher_manages_host
from coordinator.host.machine import Machine
from coordinator.recover.common import is_below
from coordinator.recover.host_data import HostData
from coordinator.recover.plan import Plan, PlannedHost
from coordinator.recover.procedure import HostState, Job
from coordinator.recover.records import RECORDS

REPLACE_FLAG = "--replace-other-cluster"
_MIB = 1 << 20
_WAL_BYTES = 128 * _MIB  # etcd allocates two log files of 64 MB when it starts.
_NEVER_WRITTEN = ("/proc", "/sys", "/dev", RECORDS)


def find_host(plan: Plan, node: str, machine: Machine) -> PlannedHost:
    """Return the plan's entry for this host: the one with its name, or else with its address. Blocking."""
    found = [host for host in plan.hosts if host.node == node]
    found = found or [host for host in plan.hosts if machine.has_address(host.address)]
    if len(found) == 1:
        return found[0]
    listed = ", ".join(f"{host.node} at {host.address}" for host in plan.hosts)
    raise UsageError(
        f"the plan is for {listed}; this host is named {node}, and has "
        f"{'several' if found else 'none'} of those addresses",
        "say with --node-name which of them it is, or make a plan with --host NODE=ADDRESS",
    )


def require_root(machine: Machine) -> None:
    """Raise `PermanentError` unless this process may manage the host, and can keep a record. Blocking."""
    if os.geteuid() not in (0, machine.root.stat().st_uid):
        raise PermanentError("a recovery stops services and moves their files", "run this command as root")
    if problem := _unwritable(machine.path(RECORDS)):
        raise problem


def is_foreign(plan: Plan, data: HostData | None) -> bool:
    """Whether the host's database has a UID that the plan's point does not have."""
    return bool(data and data.uid and data.uid != plan.cluster_uid)


def kit_paths(job: Job, state: HostState) -> Sequence[str]:
    """Return the kit's paths that the steps will write."""
    if state.kit_paths is not None:
        return state.kit_paths
    return sorted(job.kit.entries) if job.kit and job.progress.record.empty else []


def host_problems(
    job: Job, state: HostState, data: HostData | None, *, replace_other: bool
) -> list[CoordinatorError]:
    """Return all that stands in the way on this host. Blocking."""
    return [
        *_address(job),
        *_rancher(job),
        *_data(job, state, data, replace_other),
        *_token(job, state),
        *_etcd_version(job.plan, state),
        *_disk(job.plan, state),
        *_kit(job),
        *_mounts(job, state),
        *state.problems,
    ]


def _address(job: Job) -> Iterator[CoordinatorError]:
    host = job.host
    if not job.machine.has_address(host.address):
        yield PermanentError(
            f"the plan has {host.node} at {host.address}, which is not an address of this host",
            f"give the host that address, or make a new plan for all hosts with --host {host.node}=ADDRESS",
        )


def _rancher(job: Job) -> Iterator[CoordinatorError]:
    signs = {
        "the plan": job.plan.under_rancher,
        "the recovery kit": job.kit and job.kit.manifest.under_rancher,
        "this host's configuration": job.plan.kind != "kubeadm" and rancher_manages_host(job.settings),
    }
    if (where := [name for name, sign in signs.items() if sign]) and not job.plan.without_rancher:
        yield PermanentError(
            f"Rancher manages this cluster, as {where[0]} shows, and would work against this recovery",
            "restore it in Rancher, or if Rancher is gone for good, make the plan with --without-rancher",
        )


def _data(
    job: Job, state: HostState, data: HostData | None, replace_other: bool
) -> Iterator[CoordinatorError]:
    plan = job.plan
    if data and is_foreign(plan, data):
        if not replace_other:
            yield PermanentError(
                f"this host holds another cluster's data: kube-system has the UID {data.uid} here, and "
                f"{plan.cluster_uid or 'none that can be read'} in the plan",
                "check that this is the right host and plan; if that cluster is newly installed, or began "
                f"empty after the data was lost, add {REPLACE_FLAG} to move it aside",
            )
    elif data and data.revision >= plan.start_revision:
        yield PermanentError(
            f"this host's data is at revision {data.revision}, and the plan would start it at "
            f"{plan.start_revision}, so the cluster has been restored since the plan was made",
            "make a new plan for all hosts; or if only this host has applied another plan, run 'coordinator "
            "recover undo' here alone, and then this command again",
        )
    if not (state.database or job.host.kit or state.etcd_access or state.token_hash or state.problems):
        yield PermanentError(
            f"this host has neither the cluster's data nor its keys, and the plan has no recovery kit for "
            f"{job.host.node}",
            "put its keys and settings back from another backup, or make a new plan whose --host options "
            "leave it out, and join it to the cluster afterwards",
        )


def _token(job: Job, state: HostState) -> Iterator[CoordinatorError]:
    wanted, given = job.plan.token_hashes, ""
    if {"token", "token-file"} & job.settings.sources.own.keys():
        with contextlib.suppress(UsageError):  # On an empty host, the file is yet to come from the kit.
            given = job.settings.secret("token")
    found = {"the given token": given and token_hash(given), "this host's token": state.token_hash}
    if wanted and (wrong := [name for name, value in found.items() if value and value not in wanted]):
        yield PermanentError(
            f"{wrong[0]} does not open the cluster's keys in the snapshot: its fingerprint is "
            f"{found[wrong[0]]}, and the snapshot needs {' or '.join(wanted)}",
            "give the token that the cluster had at that time, with --token-file",
        )


def _etcd_version(plan: Plan, state: HostState) -> Iterator[CoordinatorError]:
    has, needs = _minor(state.etcd_version), _minor(plan.etcd_version)
    if has and needs and has < needs:
        version = plan.distribution_version or plan.kubernetes_version
        yield PermanentError(
            f"this host would run etcd {state.etcd_version}, and the data needs {plan.etcd_version} or newer",
            f"install {plan.kind} {version}" if version else f"install a newer {plan.kind}",
        )


def _minor(version: str) -> tuple[int, ...]:
    found = re.match(r"v?(\d+)\.(\d+)", version)
    return tuple(map(int, found.groups())) if found else ()


def _disk(plan: Plan, state: HostState) -> Iterator[CoordinatorError]:
    if problem := _unwritable(state.disk):
        yield problem
        return
    needed, spare = 2 * plan.point.size + _WAL_BYTES, spare_bytes(_existing(state.disk))
    if spare < needed:
        yield PermanentError(
            f"the disk of {state.disk} has {max(spare, 0) // _MIB} MiB free above its reserve, and the "
            f"download and the restored data need {-(-needed // _MIB)} MiB",
            "free some space there; the present data is moved aside, and so frees none",
        )


def _existing(path: Path) -> Path:
    return next(one for one in (path, *path.parents) if os.path.exists(one))


def _unwritable(path: Path) -> CoordinatorError | None:
    place = _existing(path)
    if os.access(place, os.W_OK) and place.is_dir():
        return None
    return PermanentError(
        f"cannot write in {place}", "check that it is a directory on a writable file system"
    )


def _kit(job: Job) -> Iterator[CoordinatorError]:
    if job.kit is None:
        return
    manifest, plan, name = job.kit.manifest, job.plan, f"the recovery kit {job.host.kit}"
    if manifest.kind != plan.kind or len({manifest.cluster_uid, plan.cluster_uid} - {""}) > 1:
        yield PermanentError(f"{name} is of another cluster than the plan", "make a new plan")
    for path in job.kit.entries:
        is_normal = path == posixpath.normpath(f"/{path.lstrip('/')}") and path != "/" and "\0" not in path
        if not is_normal or is_below(path, _NEVER_WRITTEN):
            yield PermanentError(
                f"{name} holds the path {path[:200]!r}, which no host's kit has",
                "find out who can write to the store, and make a plan with --as-of a time before that kit",
            )
            return


def _mounts(job: Job, state: HostState) -> Iterator[CoordinatorError]:
    entries = job.kit.entries if job.kit else {}
    files = (
        path for path in kit_paths(job, state) if path not in entries or entries[path].type != "directory"
    )
    member = [state.database.parents[1]] if state.database else []
    points = mount_points()
    for path in sorted({*member, *state.moves, *map(job.machine.path, files)}):
        if Path(os.path.realpath(path.parent), path.name) in points:
            yield PermanentError(
                f"{path} is a mount point or a bind-mounted file, so it cannot be moved aside",
                "unmount it, or mount the directory above it instead",
            )
