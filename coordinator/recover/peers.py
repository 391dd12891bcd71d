"""Asks the etcd members at a plan's addresses, and judges whether this host may go on."""

import contextlib
from collections.abc import Sequence
from urllib.parse import urlsplit

from coordinator.core.errors import CoordinatorError, PermanentError, UsageError
from coordinator.core.threads import in_thread
from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.etcd.members import MemberProbe
from coordinator.recover.common import is_recovered
from coordinator.recover.live import ask_members, etcd_accesses
from coordinator.recover.plan import PlannedHost, address_in, https_url, with_address
from coordinator.recover.procedure import Job, Procedure, WaitingError
from coordinator.recover.quorum import LiveCluster, lost_members


class NoRestoreNeededError(PermanentError):
    """The cluster runs with quorum. `steps` are the shell lines that replace its lost members, if any."""

    def __init__(self, cause: str, remedy: str, steps: Sequence[str] = ()) -> None:
        super().__init__(cause, remedy)
        self.steps = steps


def own_url(job: Job) -> str:
    """Return the client URL of this host's member."""
    return _client_url(job, job.host)


def _client_url(job: Job, host: PlannedHost) -> str:
    return host.client_url or https_url(host.address, job.progress.record.etcd_port)


async def ask_peers(job: Job, access: Credentials | None) -> list[MemberProbe]:
    """Ask at the planned and the old addresses, and then at those of the members that the answers list."""
    accesses = await in_thread(etcd_accesses, job.settings, filter(None, [job.kit]))
    if access:
        accesses = list(dict.fromkeys([access, *accesses]))
    return await ask_members(_known_urls(job), accesses)


def _known_urls(job: Job) -> set[str]:
    hosts = [host for host in job.plan.hosts if host.member]
    urls = {with_address(_client_url(job, h), a) for h in hosts for a in (h.address, h.old_address) if a}
    planned = {address for host in hosts for address in (host.address, host.old_address)}
    for member in job.kit.manifest.members if job.kit else ():
        with contextlib.suppress(UsageError, IndexError):
            if (address := address_in(member.peer_urls[0])) not in planned:
                urls.add(with_address(_client_url(job, hosts[0]), address))
    return urls


def objection(procedure: Procedure, answers: Sequence[MemberProbe]) -> CoordinatorError | None:
    """Return why this host must not go on, given the members that answer, or None if it may."""
    job = procedure.job
    plan, record = job.plan, job.progress.record
    recovered = [a for a in answers if is_recovered(plan, a) and a.uid in (plan.cluster_uid, "", None)]
    if recovered:
        return _late(procedure, max(recovered, key=lambda answer: (answer.quorum, bool(answer.members))))
    old = LiveCluster.among(answers, plan.cluster_uid)
    point = plan.point
    if record.stopped or not (old and old.quorum):
        return None
    if not old.is_of(plan.cluster_uid, point.etcd_cluster_id) or old.revision < point.revision:
        return None
    lost, where = lost_members(plan, old), urlsplit(old.best.url).hostname
    if not point.chosen:
        to_roll_back = "make a plan that names a snapshot, --at-time or --at-revision"
        cause = (
            f"no restore is needed: etcd has quorum at {where}, with all data up to revision {old.revision}"
        )
        if not lost:
            return NoRestoreNeededError(cause, f"to roll the cluster back all the same, {to_roll_back}")
        remedy = f"replace {_names(lost)} with the steps above, or to roll back, {to_roll_back}"
        return NoRestoreNeededError(cause, remedy, procedure.replacing_steps(plan, lost))
    if record.empty:
        answering = {urlsplit(answer.url).hostname for answer in old.answers}
        running = [h for h in plan.hosts if h != job.host and answering & {h.address, h.old_address}]
        first = f"first run '{job.command}' on {_names(running)}" if running else "first stop its members"
        return WaitingError(
            f"the cluster that this plan rolls back still has quorum at {where}, and this host has no data",
            f"{first}, and then run it here again",
        )
    return None


def _late(procedure: Procedure, member: MemberProbe) -> CoordinatorError | None:
    """Judge a host that finds the cluster recovered, by this plan or by a later one."""
    job = procedure.job
    is_listed = any(job.host.peer_url in one.peer_urls for one in member.members)
    # A run that resumes may find the cluster that it has started itself.
    if (job.progress.record.stopped and (is_listed or not member.members)) or procedure.may_join(member):
        return None
    cause = (
        f"the cluster has been recovered since this plan was made, and runs at revision {member.revision} on "
        f"{urlsplit(member.url).hostname}; the plan's steps would not make this host a member of it"
    )
    if not member.quorum:
        return PermanentError(cause, "start its other members, or make a new plan for all hosts")
    steps = procedure.replacing_steps(job.plan, [job.host])
    return NoRestoreNeededError(cause, "no restore is needed, so add this host with the steps above", steps)


def _names(hosts: Sequence[PlannedHost]) -> str:
    return " and ".join(host.node for host in hosts)
