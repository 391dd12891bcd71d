"""The steps that recover one control-plane host of a kubeadm cluster, and those that take that back."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import yaml

from coordinator.core.errors import TransientError
from coordinator.core.threads import entered_in_thread, in_thread
from coordinator.core.times import now
from coordinator.datastores.etcd.channels import Credentials
from coordinator.datastores.etcd.members import MemberProbe
from coordinator.datastores.etcd.probe import probe_member
from coordinator.host.kit import KitEntry
from coordinator.recover import common
from coordinator.recover.kubeadm import control_plane, inspection, instructions
from coordinator.recover.kubeadm.addresses import endpoint_of
from coordinator.recover.kubeadm.changes import plan_changes
from coordinator.recover.kubeadm.control_plane import KUBELET
from coordinator.recover.kubeadm.host_files import in_order
from coordinator.recover.kubeadm.layout import ADMIN_KUBECONFIG, Findings, Layout
from coordinator.recover.kubeadm.peer_port import Caller, open_among
from coordinator.recover.kubeadm.pods import API_SERVER, COMPONENTS, ETCD, MANIFESTS, manifest_path
from coordinator.recover.own_service import start_coordinator, stop_coordinator
from coordinator.recover.plan import Plan, PlannedHost, https_url
from coordinator.recover.procedure import HostState, Procedure, Step

# How long a host waits for others that may be running `apply` at the same time, before it goes on alone.
BRIEF_WAIT_SECONDS = 10.0
_FINDINGS, _STOPPED = "kubeadm", "kubeadm-stopped"
_LOOK = "read 'journalctl -u kubelet' and /var/log/pods/kube-system_{}-*"
_SHARED = "whose API server calls every etcd member, to stop"


class KubeadmProcedure(Procedure):
    """Puts restored data under a host's etcd. Every host does the same, so their order does not matter."""

    @classmethod
    def describe(cls, plan: Plan, command: str) -> list[str]:
        return instructions.describe(plan, command)

    @classmethod
    def replacing_steps(cls, plan: Plan, lost: Sequence[PlannedHost]) -> list[str]:
        return instructions.replacing_steps(plan, lost)

    async def inspect(self) -> HostState:
        state, found = await inspection.inspect(self.job)
        self.job.progress.record.facts[_FINDINGS] = found.model_dump_json()
        return state

    def may_join(self, member: MemberProbe) -> bool:
        # A member that has run since the recovery has client URLs. It must not return without its raft log.
        has_run = any(self.job.host.peer_url in m.peer_urls and m.client_urls for m in member.members)
        return int(member.cluster_id, 16) == self._planned_id and not has_run

    def apply_steps(self) -> list[Step]:
        return [
            Step("write-data", "Write the restored data beside etcd's.", self._write_data),
            stop_coordinator(self.job),
            Step("stop", "Stop the kubelet, the API server, the controllers and etcd.", self._stop),
            Step(
                "swap-data", "Move etcd's data aside, and the restored data into its place.", self._swap_data
            ),
            Step(
                "put-files",
                "Put the certificates and settings that this host needs in place.",
                self._put_files,
            ),
            Step("start-etcd", "Start the kubelet and etcd.", self._start_etcd),
            Step("quorum", "Wait for etcd's quorum, if enough hosts have begun.", self._await_others),
            Step("start-rest", "Start the API server and the controllers.", self._start_rest),
            Step("health", "Wait until the API server is ready, if etcd has quorum.", self._wait_for_health),
            self._start_coordinator(self._found.after),
        ]

    def undo_steps(self) -> list[Step]:
        return [
            stop_coordinator(self.job),
            Step("stop", "Stop the kubelet and the control plane.", self._stop_for_undo),
            Step("put-back", "Put the earlier data and files back.", self._put_back),
            Step("start", "Start what ran before.", self._start_as_before),
            Step(
                "health", "Wait until that is healthy, as far as the other hosts allow.", self._wait_as_before
            ),
            self._start_coordinator(self._found.before),
        ]

    async def next_steps(self) -> list[str]:
        job, found = self.job, self._found
        others = inspection.other_hosts(job)
        if job.progress.record.phase in ("undoing", "undone"):
            # An empty host has no certificate left with which to ask, so an open port must do.
            pending = (
                await self._in_cluster(found.before, others, self._planned_id)
                if found.before
                else list(await open_among(others))
            )
            return instructions.after_undo(found, pending, job.command)
        done = await self._in_cluster(found.after, others, self._planned_id)
        if pending := [name for name in others if name not in done]:
            has_quorum = 2 * (len(done) + 1) > len(job.plan.hosts)
            first = next(host for host in job.plan.hosts if host.node == pending[0])
            lines = instructions.on_other_hosts(pending, job.command, has_quorum=has_quorum)
            return lines + instructions.if_done_already(first)
        if own := await self._caller(found.after).ask(job.host.peer_url):  # A host may have joined again.
            found.left_out = {name: url for name, url in found.left_out.items() if name not in own.voters}
        still_running = await open_among(await inspection.outside_plan(job, found))
        return instructions.after_apply(job.plan, found, still_running)

    @property
    def _found(self) -> Findings:
        return Findings.model_validate_json(self.job.progress.record.facts[_FINDINGS])

    @cached_property
    def _planned_id(self) -> int:
        return int(common.planned_cluster_id(self.job.plan), 16)

    @property
    def _member(self) -> Path:
        """Only this part of the data directory moves, since that may be a mount point or hold snapshots."""
        return self.job.machine.path(self._found.after.data_directory) / "member"

    async def _write_data(self) -> None:
        layout = self._found.after
        await self._put({layout.data_directory: KitEntry("directory", 0o700, *layout.etcd_owner)})
        staged = await in_thread(self.job.progress.staging, self._member)
        await self.job.data.to_directory(staged.parent)
        await in_thread(_give_to_owner, staged, self._member.parent)

    async def _stop(self) -> None:
        await in_thread(self.job.progress.remember, _STOPPED, "yes")
        await self._end_processes()
        # Without its manifests the control plane also stays down if the host reboots.
        for component in reversed(COMPONENTS):
            await in_thread(self.job.progress.move_aside, self.job.machine.path(manifest_path(component)))

    async def _end_processes(self) -> None:
        await control_plane.stop(self.job, [self._found.after, *filter(None, [self._found.before])])

    async def _swap_data(self) -> None:
        await self._end_processes()  # Days may have passed since the last step.
        await in_thread(self.job.progress.place, self._member)

    async def _entries(self) -> dict[str, KitEntry]:
        found = self._found
        return (await in_thread(plan_changes, self.job, found.host_name, found.kubelet_active, now())).entries

    async def _put(self, entries: Mapping[str, KitEntry]) -> None:
        for path in in_order(entries):
            await common.put_files(self.job, {path: entries[path]})

    async def _put_files(self) -> None:
        entries = await self._entries()
        await self._put({p: e for p, e in entries.items() if not p.startswith(f"{MANIFESTS}/")})
        await self.job.machine.systemctl("daemon-reload")

    async def _start_etcd(self) -> None:
        job, found = self.job, self._found
        await self._wait_for_left_out_hosts_to_stop()
        if found.after.shares_etcd:
            await self._wait_for_old_members_to_stop()
        later = set(map(manifest_path, COMPONENTS)) - {manifest_path(ETCD)}
        entries = await self._entries()
        # Other static pods come now too: one of them may provide the cluster's virtual IP address.
        manifests = {p: e for p, e in entries.items() if p.startswith(f"{MANIFESTS}/") and p not in later}
        await self._put(manifests)
        if not found.kubelet_enabled and not (found.kubelet_active and found.had_data):
            await job.machine.systemctl("enable", KUBELET)
        await job.machine.systemctl("restart", KUBELET)  # A reboot may have started it on the old settings.

        async def answers() -> bool:
            return bool(await self._in_cluster(found.after, {"": job.host.peer_url}, self._planned_id))

        await job.waits.for_host(
            "etcd to start on the restored data",
            answers,
            f"see that the container runtime runs and has etcd's image, {_LOOK.format(ETCD)}",
        )

    async def _wait_for_left_out_hosts_to_stop(self) -> None:
        """They would go on serving the old data, and with a majority they would take writes too."""
        caller, old = self._caller(self._found.after), await inspection.outside_plan(self.job, self._found)

        async def running() -> list[str]:
            answers = await caller.ask_each(old)
            return [name for name, answer in answers.items() if answer.cluster_id != self._planned_id]

        why = "which the plan leaves out, to stop serving the old data"
        await self._wait_while(running, why, instructions.STOP_CONTROL_PLANE)

    async def _wait_for_old_members_to_stop(self) -> None:
        """An API server that calls every member must never reach the old cluster and the new one in turn."""
        job, layout = self.job, self._found.after
        port, others = endpoint_of(layout.api_url)[1], inspection.other_hosts(job)
        apis = {h.node: https_url(h.address, port) for h in job.plan.hosts if h.node in others}

        async def running() -> list[str]:
            # An API server outlives its own member, so both ports count.
            listening = await open_among(apis) | await open_among(others)
            recovered = await self._in_cluster(layout, others, self._planned_id)
            return sorted(listening.keys() - recovered)

        await self._wait_while(running, _SHARED, job.command)

    async def _wait_while(self, running: Callable[[], Awaitable[list[str]]], why: str, command: str) -> None:
        """Wait until `running` names no host. `command` stops one."""

        async def stopped() -> bool:
            return not await running()

        if names := ", ".join(await running()):
            await self.job.waits.for_others(f"{names}, {why}", stopped, f"run '{command}' on {names} now")

    async def _await_others(self) -> None:
        await self._wait_for_quorum(BRIEF_WAIT_SECONDS)

    async def _wait_for_quorum(self, seconds: float) -> bool:
        """Wait until the restored etcd serves. Return False if too few hosts have begun within `seconds`."""
        job, layout = self.job, self._found.after
        await job.machine.systemctl("start", KUBELET)
        voters = {host.node: host.peer_url for host in job.plan.hosts}
        deadline = time.monotonic() + seconds
        while not await self._can_have_quorum(layout, voters, self._planned_id):
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.5)

        async def serves() -> bool:
            member = await self._ask_own_member(layout)
            return bool(
                member
                and member.quorum
                and int(member.cluster_id, 16) == self._planned_id
                and common.is_recovered(job.plan, member)
            )

        await job.waits.for_host(
            "etcd to have quorum",
            serves,
            f"see that the hosts reach each other's peer port, {_LOOK.format(ETCD)}",
        )
        return True

    async def _start_rest(self) -> None:
        entries = await self._entries()
        await self._put({path: entries[path] for path in map(manifest_path, COMPONENTS)})
        await self.job.machine.systemctl("restart", KUBELET)

    async def _wait_for_health(self) -> None:
        if await self._wait_for_quorum(0):
            await self._wait_for_api(self._found.after)

    async def _wait_for_api(self, layout: Layout) -> None:
        async with self._kubeconfig(layout) as kubeconfig:

            async def ready() -> bool:
                return kubeconfig is not None and await common.api_is_ready(kubeconfig)

            await self.job.waits.for_host("the API server to be ready", ready, _LOOK.format(API_SERVER))

    async def _stop_for_undo(self) -> None:
        if _STOPPED in self.job.progress.record.facts:  # Otherwise the old cluster was never disturbed.
            await self._end_processes()

    async def _put_back(self) -> None:
        job, found = self.job, self._found
        await self._stop_for_undo()  # A reboot since the last step would have started the kubelet.
        if found.before and found.before.shares_etcd and _STOPPED in job.progress.record.facts:
            # The API servers of both clusters would reach both.
            recovered = partial(self._in_cluster, found.after, inspection.other_hosts(job), self._planned_id)
            await self._wait_while(recovered, _SHARED, job.command)
        if not found.kubelet_enabled and await job.machine.unit_is("enabled", KUBELET):
            await job.machine.systemctl("disable", KUBELET)
        await in_thread(job.progress.undo)
        await job.machine.systemctl("daemon-reload")

    async def _start_as_before(self) -> None:
        found = self._found
        # If the kubelet was dead while its pods ran, it takes the kubelet to start them again.
        if (
            _STOPPED in self.job.progress.record.facts
            and found.before
            and (found.kubelet_active or found.kubelet_restarting or found.ran)
        ):
            await self.job.machine.systemctl("start", KUBELET)

    async def _wait_as_before(self) -> None:
        found = self._found
        if _STOPPED not in self.job.progress.record.facts:
            return
        await self._start_as_before()
        try:
            if found.before and ETCD in found.ran:
                await self._wait_for_old_cluster(found.before)
        except TransientError as error:
            # It may have been broken before. An undo that could not end would bar every later plan.
            self.job.progress.warn(f"the earlier data and files are back, but are not healthy: {error}")

    async def _wait_for_old_cluster(self, layout: Layout) -> None:
        job, old = self.job, None

        async def answers() -> bool:
            nonlocal old
            old = await self._caller(layout).ask(layout.peer_url)
            return old is not None and old.cluster_id != self._planned_id

        async def serves() -> bool:
            member = await self._ask_own_member(layout)
            return bool(member and member.quorum)

        remedy = _LOOK.format(ETCD)
        await job.waits.for_host("etcd to start on its earlier data", answers, remedy)
        if old and await self._can_have_quorum(layout, old.voters, old.cluster_id):
            await job.waits.for_host("etcd to have quorum", serves, remedy)
            if API_SERVER in self._found.ran:
                await self._wait_for_api(layout)

    def _start_coordinator(self, layout: Layout | None) -> Step:
        async def run() -> None:
            async with self._kubeconfig(layout) as kubeconfig:
                await start_coordinator(self.job, kubeconfig).run()

        step = start_coordinator(self.job, None)
        return Step(step.name, step.text, run)

    async def _in_cluster(self, own: Layout, peers: Mapping[str, str], cluster_id: int) -> list[str]:
        """Return the names of the peers whose etcd answers as a member of the given cluster."""
        answers = await self._caller(own).ask_each(peers)
        return [name for name, answer in answers.items() if answer.cluster_id == cluster_id]

    def _caller(self, own: Layout) -> Caller:
        return Caller(own, lambda path: self.job.machine.path(path).read_bytes())

    async def _can_have_quorum(self, own: Layout, voters: Mapping[str, str], cluster_id: int) -> bool:
        """Whether enough members run. This host's always counts, so that its failure is reported."""
        others = {name: url for name, url in voters.items() if url != own.peer_url}
        return 2 * (len(await self._in_cluster(own, others, cluster_id)) + 1) > len(voters)

    async def _ask_own_member(self, layout: Layout) -> MemberProbe | None:
        paths = map(self.job.machine.path, (layout.etcd_ca, *layout.client_certificate))
        access = Credentials(*[await in_thread(path.read_bytes) for path in paths])
        return await probe_member(layout.client_url, access)

    @contextlib.asynccontextmanager
    async def _kubeconfig(self, layout: Layout | None) -> AsyncIterator[Path | None]:
        """Yield a copy of admin.conf that leads to this host's API server, whatever the endpoint is."""
        admin = self.job.machine.path(ADMIN_KUBECONFIG)
        if layout is None or not await in_thread(admin.exists):
            yield None
            return
        content = await in_thread(_with_server, admin, layout.api_url)
        # The copy holds a key. It has no name, so it ends with this process, however that ends.
        async with entered_in_thread(lambda: tempfile.TemporaryFile(buffering=0)) as file:
            await in_thread(file.write, content)
            yield Path(f"/proc/self/fd/{file.fileno()}")


def _with_server(kubeconfig: Path, server: str) -> bytes:
    document = yaml.safe_load(kubeconfig.read_bytes())
    clusters = [entry["cluster"] for entry in document["clusters"]]
    for cluster in clusters:
        cluster.pop("proxy-url", None)
        cluster["server"] = server
    for part in (*clusters, *(entry["user"] for entry in document["users"])):
        for key in part.keys() & {"certificate-authority", "client-certificate", "client-key"}:
            part[key] = str(kubeconfig.parent / part[key])
    return yaml.safe_dump(document).encode()


def _give_to_owner(staged: Path, directory: Path) -> None:
    """Give the restored data to the owner of the data directory, since a hardened etcd is not root."""
    owner = directory.stat()
    if os.geteuid() == 0 and (owner.st_uid or owner.st_gid):
        for path in (staged, *staged.rglob("*")):
            os.chown(path, owner.st_uid, owner.st_gid)
