"""Looks at a kubeadm host before a recovery changes it, and says what stands in the way."""

import re
import socket

from coordinator.core.errors import CoordinatorError, NotFoundError, PermanentError
from coordinator.core.threads import in_thread
from coordinator.core.times import now
from coordinator.datastores.etcd.channels import Credentials
from coordinator.recover.common import planned_cluster_id
from coordinator.recover.kubeadm import control_plane, instructions
from coordinator.recover.kubeadm.addresses import endpoint_of, host_of
from coordinator.recover.kubeadm.changes import Changes, is_planned, plan_changes
from coordinator.recover.kubeadm.control_plane import KUBELET
from coordinator.recover.kubeadm.layout import Findings
from coordinator.recover.kubeadm.peer_port import Caller, open_among
from coordinator.recover.kubeadm.pods import API_SERVER, ETCD, version_in
from coordinator.recover.plan import with_address
from coordinator.recover.procedure import HostState, Job

_KUBELET_SKEW = 3  # The minor versions by which a kubelet may be older than the API server.


async def inspect(job: Job) -> tuple[HostState, Findings]:
    """Return the host's state, and what the steps must remember. Raises `PermanentError` if it is unfit."""
    machine = job.machine
    kubelet = (await machine.run(["systemctl", "is-active", KUBELET], timeout=60)).output.split()
    active = "active" in kubelet
    host_name = socket.gethostname().lower()
    changes = await in_thread(plan_changes, job, host_name, active, now())
    before, after = changes.before, changes.after
    caller, members = Caller(after, changes.files.read), changes.old_members
    if before and (running := await caller.ask(before.peer_url)):
        members = members | running.voters
    layouts = [after, *filter(None, [before])]
    # Asked before and after the look at the processes, since etcd may be restarting.
    listens = await control_plane.etcd_listens(machine, layouts)
    found = Findings(
        before=before,
        after=after,
        had_data=changes.database is not None,
        ran=sorted(set((await in_thread(control_plane.processes, machine, layouts)).values())),
        kubelet_active=active,
        kubelet_restarting="activating" in kubelet,
        kubelet_enabled=await machine.unit_is("enabled", KUBELET),
        host_name=host_name,
        endpoint=changes.endpoint,
        new_endpoint=changes.new_endpoint,
        left_out={name: url for name, url in members.items() if not is_planned(job, name)},
    )
    warnings = changes.warnings + _version_warnings(job, changes)
    still_running = await open_among(await outside_plan(job, found))
    warnings += [instructions.left_out_warning(*pair) for pair in still_running.items()]
    problems = await _earlier_attempt(job, caller)
    if listens and ETCD not in found.ran and await control_plane.etcd_listens(machine, layouts):
        problems.append(
            PermanentError(
                f"something listens at {after.peer_url}, but no process here is the etcd of etcd.yaml",
                "stop it, or if this is a container, run the command on the host itself",
            )
        )
    if not (active and changes.is_complete):
        try:
            warnings += await _check_kubelet(job, changes)
        except PermanentError as error:
            problems.append(error)
    pem = [await in_thread(changes.files.read, p) for p in (after.etcd_ca, *after.client_certificate)]
    state = HostState(
        database=changes.database,
        disk=machine.path(after.data_directory),
        etcd_version=changes.pods[ETCD].version,
        etcd_access=Credentials(*(part or b"" for part in pem)),
        problems=problems,
        warnings=warnings,
        etcd_port=endpoint_of(after.client_url)[1],
        moves=[machine.path(p) for p, entry in changes.entries.items() if entry.type != "directory"],
        kit_paths=None if before is None else sorted(changes.from_kit),
    )
    return state, found


def other_hosts(job: Job) -> dict[str, str]:
    """Return the peer URLs of the plan's other hosts, by name."""
    return {host.node: host.peer_url for host in job.plan.hosts if host != job.host}


async def outside_plan(job: Job, found: Findings) -> dict[str, str]:
    """Return the peer URLs, by name, of the old hosts that the plan leaves out or replaces with new ones."""
    hosts = job.plan.hosts
    old = {f"the old {h.node}": with_address(h.peer_url, h.old_address) for h in hosts if h.old_address}
    taken = {host.address for host in hosts}
    return {
        name: url
        for name, url in (found.left_out | old).items()
        if host_of(url) not in taken and not await in_thread(job.machine.has_address, host_of(url))
    }


async def _earlier_attempt(job: Job, caller: Caller) -> list[CoordinatorError]:
    """Refuse to bring a member back with an empty raft log, to a cluster in which it has voted.

    Each attempt at a plan has the same cluster id, so etcd would not notice two histories.
    """
    planned = int(planned_cluster_id(job.plan), 16)
    answers = await caller.ask_each(other_hosts(job))
    names = [
        n for n, one in answers.items() if one.cluster_id == planned and job.host.peer_url in one.have_run
    ]
    if not names:
        return []
    return [
        PermanentError(
            f"this host has been a member of the cluster that this plan started, which {names[0]} still runs",
            f"make a new plan for all hosts, or first run '{instructions.undo_command(job.command)}' on "
            f"{', '.join(names)}",
        )
    ]


def _version_warnings(job: Job, changes: Changes) -> list[str]:
    own, planned = changes.pods[API_SERVER].version, job.plan.kubernetes_version
    if not (own and version_in(planned)) or version_in(own) == version_in(planned):
        return []
    return [
        f"this host's manifests run Kubernetes v{own}, but the data is from {planned}. They are kept, "
        "and the ConfigMap kubeadm-config will name the data's version. An API server may fail to read the "
        "data of a later minor version, or of a much earlier one"
    ]


async def _check_kubelet(job: Job, changes: Changes) -> list[str]:
    """Raise `PermanentError` unless a kubelet is installed that fits the API server. Return any warnings."""
    wanted = version_in(changes.pods[API_SERVER].version) or version_in(job.plan.kubernetes_version)
    name = "v" + ".".join(map(str, wanted)) if wanted else "the cluster's version"
    remedy = f"install the kubelet of {name} with its systemd unit, and a container runtime"
    unit = await job.machine.run(["systemctl", "cat", KUBELET], timeout=60)
    coming = sorted(path for path in changes.entries if "/kubelet.service" in path)
    if unit.code and not any(path.endswith("/kubelet.service") for path in coming):
        raise NotFoundError("this host has no kubelet.service", remedy)
    # The kit's drop-ins may name another place than the one to which the kubelet was installed here.
    texts = [unit.output, *(changes.entries[path].content.decode(errors="replace") for path in coming)]
    started = re.findall(r"^ExecStart=(/\S*/kubelet)\b", "\n".join(texts), re.MULTILINE)
    try:
        done = await job.machine.run(
            [job.machine.path(started[-1]) if started else KUBELET, "--version"], timeout=60
        )
    except NotFoundError as error:
        raise NotFoundError(error.cause, remedy) from None
    if done.code or not (version := version_in(done.output)):
        raise PermanentError(f"'kubelet --version' failed: {done.output.strip()[:200]}", remedy)
    if not wanted or version[:2] == wanted[:2]:
        return []
    difference = f"the kubelet is v{'.'.join(map(str, version))}, and the API server {name}"
    if version > wanted or version[:2] < (wanted[0], wanted[1] - _KUBELET_SKEW):
        raise PermanentError(f"{difference}, which Kubernetes does not support", remedy)
    return [f"{difference}. An older kubelet may refuse the flags and settings of a newer one"]
